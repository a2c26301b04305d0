"""What a handler sees of a run, and what it may ask of it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.schema import Config
from runner.runtime.events import Handler
from runner.trainer.state import Stateful
from runner.trainer.sync import Request
from runner.trainer.trainer import Trainer


class MediaLog(Protocol):
    """Where a run's texts and images go."""

    def log_text(self, name: str, text: str, step: int) -> None: ...

    def log_image(self, name: str, image: Any, step: int) -> None: ...


class Run:
    """What a handler is called with. Handlers run on every process and, unless noted, see the same values on each."""

    __slots__ = ("_media", "_trainer")

    def __init__(self, trainer: Trainer, media: MediaLog) -> None:
        self._trainer = trainer
        self._media = media

    @property
    def status(self) -> str:
        """`running`. In `after_run` it is `finished` or `interrupted`; in `on_exception`, `failed` or `pruned`."""
        return self._trainer.status

    @property
    def exception(self) -> BaseException | None:
        """In `on_exception`, what ended the launch."""
        return self._trainer.exception

    @property
    def config(self) -> Config:
        """The run's config, with its defaults filled in."""
        return self._trainer.config

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._trainer.folder.path

    @property
    def task(self) -> nn.Module:
        """The task that is trained. Under zero3 and fsdp its weights are sharded, so call it through `infer`."""
        return self._trainer.state.task

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """The optimizers by name. A single one is called `main`."""
        return MappingProxyType(self._trainer.state.optimizers.by_name)

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return self._trainer.world.device

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._trainer.world.rank

    @property
    def is_main(self) -> bool:
        """Whether this is rank zero, which writes the run folder."""
        return self._trainer.world.is_main

    @property
    def step(self) -> int:
        """The steps done so far, over all launches."""
        return self._trainer.state.progress.step

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._trainer.state.progress.epoch

    @property
    def step_in_epoch(self) -> int:
        """Steps done in this epoch."""
        return self._trainer.state.progress.step_in_epoch

    @property
    def total_steps(self) -> int | None:
        """The steps of the whole run, or None where they are not known. Under `train.tokens`, an estimate."""
        return self._trainer.state.length.total_steps

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in an epoch, or None for a stream without a length."""
        return self._trainer.loader.steps_per_epoch

    @property
    def batch(self) -> list[Any]:
        """This process's micro-batches of the current step. A `before_step` handler may change them in place."""
        return self._trainer.batch.show()

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The scalars that the task returned for this process's latest training micro-batch, still on the device."""
        return MappingProxyType(self._trainer.state.engine.outputs)

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest logged value of each metric. Those under `perf/` are this process's own."""
        return MappingProxyType(self._trainer.logger.latest)

    @property
    def line(self) -> Mapping[str, float]:
        """During on_log, the line that is being logged."""
        return MappingProxyType(self._trainer.logger.line)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log `values`, which are numbers by name, at this step. Rank zero's are the ones written."""
        self._trainer.logger.log(values)

    def log_text(self, name: str, text: str) -> None:
        """Send `text` to the run folder and the trackers under `name`, at this step."""
        self._media.log_text(name, text, self.step)

    def log_image(self, name: str, image: Any) -> None:
        """Send `image` to the run folder and the trackers under `name`, at this step.

        It is a tensor or an array of H by W, H by W by C or C by H by W, of bytes or of floats from 0 to 1.
        """
        self._media.log_image(name, image, self.step)

    def stop(self) -> None:
        """End the run as finished before the next step. Any one process may ask."""
        self._trainer.sync.request(Request.FINISH)

    def interrupt(self) -> None:
        """Save, and end the run as interrupted, so that it can be continued. Any one process may ask."""
        self._trainer.sync.request(Request.INTERRUPT)

    def infer(self, function: Callable[[Any], Any], data: Any = None) -> Any:
        """Call `function(data)` as validation calls the task, and return its result.

        That is in eval mode, at the run's precision, without gradients, and with the moving average's weights if
        there is one. Under zero3, fsdp and `train.parallel`, every process must make the same call.
        """
        with self._trainer.state.eval_weights():
            return self._trainer.evaluator.infer(function, data)

    def keep(self, name: str, thing: Stateful) -> None:
        """Put rank zero's `thing.state_dict()` in every checkpoint under `name`. After a resume, this call loads it."""
        self._trainer.state.keep(f"kept/{name}", thing)

    def on(self, event: str, function: Callable[["Run"], object], **filters: Any) -> Handler:
        """Have `function` listen to `event` from now on, and return its handler. `filters` are as for `runner.on`."""
        return self._trainer.events.add(Handler(event, function, **filters))

    def register_events(self, *names: str) -> None:
        """Declare custom events by their `names`, so that handlers can listen to them."""
        self._trainer.events.register(*names)

    def fire(self, event: str) -> None:
        """Call the handlers of a custom `event`, on this process."""
        self._trainer.events.fire(event)

    def suspended(self) -> AbstractContextManager[None]:
        """A context manager within which events are counted and reach no handler."""
        return self._trainer.events.suspended()
