"""What a handler sees of a run, and what it may ask of it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from runner.assembly.parts import Parts
from runner.checkpoint.state import Stateful
from runner.config.schema import Config
from runner.events import Handler
from runner.training.agreement import Request


class Media(Protocol):
    """Where what is not a number is logged."""

    def log_text(self, name: str, text: str, step: int) -> None: ...

    def log_image(self, name: str, image: Any, step: int) -> None: ...


class Run:
    """Handlers run on every process. Unless noted, they see the same values on each."""

    __slots__ = ("_media", "_parts", "exception", "status")

    def __init__(self, parts: Parts, media: Media) -> None:
        self._parts, self._media = parts, media
        self.status = "running"  # during after_run, finished or interrupted
        self.exception: BaseException | None = None  # during on_exception

    @property
    def config(self) -> Config:
        return self._parts.config

    @property
    def run_dir(self) -> Path:
        return self._parts.folder.path

    @property
    def task(self) -> nn.Module:
        return self._parts.task

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        return MappingProxyType(self._parts.optimizers.by_name)

    @property
    def device(self) -> torch.device:
        return self._parts.world.device

    @property
    def rank(self) -> int:
        return self._parts.world.rank

    @property
    def is_main(self) -> bool:
        return self._parts.world.is_main

    @property
    def step(self) -> int:
        """Steps done."""
        return self._parts.progress.step

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._parts.progress.epoch

    @property
    def step_in_epoch(self) -> int:
        """Steps done in this epoch."""
        return self._parts.progress.step_in_epoch

    @property
    def total_steps(self) -> int | None:
        """Unknown only when a stream without a length is trained by epochs."""
        return self._parts.total_steps

    @property
    def steps_per_epoch(self) -> int | None:
        return self._parts.feed.steps_per_epoch

    @property
    def batch(self) -> list[Any]:
        """This process's micro-batches of the current step."""
        batch = self._parts.loop.batch
        if batch is None:
            return []
        batch.keep_on_device(self._parts.backend.transfer)
        return [micro.data for micro in batch.micro_batches]

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The scalars that the task returned for this process's latest training micro-batch, still on the device."""
        return MappingProxyType(self._parts.updater.outputs)

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest logged value of each metric. Those under `perf/` are this process's own."""
        return MappingProxyType(self._parts.journal.latest)

    @property
    def line(self) -> Mapping[str, float]:
        """During on_log, the line that is being logged."""
        return MappingProxyType(self._parts.journal.line)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log numbers at this step. Rank zero's are the ones written."""
        self._parts.journal.log(values)

    def log_text(self, name: str, text: str) -> None:
        self._media.log_text(name, text, self.step)

    def log_image(self, name: str, image: Any) -> None:
        """`image` is a tensor or array of H by W, H by W by C or C by H by W, of bytes or of floats from 0 to 1."""
        self._media.log_image(name, image, self.step)

    def stop(self) -> None:
        """End the run as finished before the next step. Any one process may ask."""
        self._parts.agreement.ask(Request.FINISH)

    def interrupt(self) -> None:
        """Save, and end the run as interrupted, so that it can be continued. Any one process may ask."""
        self._parts.agreement.ask(Request.INTERRUPT)

    def infer(self, function: Callable[[Any], Any], data: Any = None) -> Any:
        """Call `function(data)` as validation calls the task. Under zero3 and fsdp, every process must."""
        with self._parts.ema.applied(), self._parts.evaluator.inference():
            return self._parts.backend.forward(function, data)

    def keep(self, name: str, thing: Stateful) -> None:
        """Put rank zero's `thing.state_dict()` in every checkpoint. After a resume, this call loads it."""
        self._parts.state.keep(f"kept/{name}", thing)

    def on(self, event: str, function: Callable[["Run"], object], **filters: Any) -> Handler:
        """Add a handler, as `runner.on` makes them."""
        return self._parts.events.add(Handler(event, function, **filters))

    def register_events(self, *names: str) -> None:
        self._parts.events.register(*names)

    def fire(self, event: str) -> None:
        self._parts.events.fire(event)

    def suspended(self) -> AbstractContextManager[None]:
        """Within it, events are counted and reach no handler."""
        return self._parts.events.suspended()
