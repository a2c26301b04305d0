"""`lockstep eval`: a checkpoint's metrics on the validation and test sets, and those that its callbacks log."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from runner.config.targets import build
from runner.runtime import console
from runner.runtime.errors import Exit, InputError
from runner.runtime.events import Callback, Event, Events, Handler
from runner.runtime.progress import Progress
from runner.runtime.run_folder import to_json
from runner.runtime.seeds import seed_handlers
from runner.setup.listeners import handlers_of_task, state_name
from runner.setup.objects import GivenObjects
from runner.tools.trained import TrainedRun
from runner.trainer.sync import Interrupted


def evaluate(config_file: str, which: str, overrides: Sequence[str]) -> Exit:
    """Print the metrics of the checkpoint `which`, of the run whose config.yaml is `config_file`."""
    run_dir = Path(config_file).absolute().parent
    with ExitStack() as stack:
        trained = TrainedRun(Path(config_file), which, overrides, GivenObjects(), stack)
        run = EvaluatedRun(trained, run_dir)
        listens = run.events.has_users_handlers(Event.BEFORE_EVAL, Event.AFTER_EVAL)
        has_benchmark = trained.world.broadcast(listens and bool(trained.config.callbacks))
        if not (trained.objects.val or trained.objects.test or has_benchmark):
            raise InputError(f"{config_file} has no validation or test set. Give one, as in data.val._target_=...")
        try:
            with trained.modes.validating():
                run.events.fire(Event.BEFORE_EVAL)
                run.log(trained.evaluator.measure("val", trained.loaders.held_out("val")))
                run.events.fire(Event.AFTER_EVAL)
            run.log(trained.evaluator.measure("test", trained.loaders.held_out("test")))
        except Interrupted:
            return Exit.INTERRUPTED
    console.say(to_json({"checkpoint": str(trained.checkpoint.folder), "step": run.step, **run.metrics}))
    return Exit.DONE


class EvaluatedRun:
    """What the handlers of a validation get in place of a `Run`. It has the members that need no training."""

    status = "finished"

    def __init__(self, trained: TrainedRun, run_dir: Path) -> None:
        progress = Progress()
        progress.load_state_dict(trained.checkpoint["state/progress"])
        self.config = trained.config
        self.run_dir = run_dir
        self.task = trained.task
        self.device = trained.world.device
        self.rank = trained.world.rank
        self.is_main = trained.world.is_main
        self.step = progress.step
        self.epoch = progress.epoch
        self.step_in_epoch = progress.step_in_epoch
        self.total_steps = trained.checkpoint["about"]["total_steps"]
        self.metrics: dict[str, float] = {}
        self._trained = trained

        seed = partial(seed_handlers, seed=self.config.seed, step=self.step, device=self.device)
        self.events = Events(seed, trained.engine.sharding.around_handler)
        self.events.run = self
        self.fire = self.events.fire
        self._attach(build(self.config.callbacks))

    def _attach(self, listeners: Sequence[Any]) -> None:
        """Attach the task and the config's callbacks, each with the state that the checkpoint has of it."""
        for listener in (self.task, *listeners):
            self.events.register(*getattr(type(listener), "events", ()))
        names = Counter[str]()
        for listener in (*handlers_of_task(self.task), *listeners):
            if isinstance(listener, Handler):  # one that waits for every fifth validation is wanted for this one
                self.events.add(replace(listener, every=None))
            elif isinstance(listener, Callback):
                key = f"state/{state_name(type(listener).__name__, names)}" if hasattr(listener, "state_dict") else ""
                if self.is_main or not listener.main_only:
                    self.events.attach(listener, is_builtin=False)
                    if key in self._trained.checkpoint:
                        listener.load_state_dict(self._trained.checkpoint[key])  # type: ignore[attr-defined]

    def log(self, values: Mapping[str, Any]) -> None:
        """Add `values`, which are numbers by name, to those that are printed."""
        self.metrics.update({name: float(value) for name, value in values.items()})

    def log_text(self, name: str, text: str) -> None:
        """Print `text` on the standard error, which keeps it apart from the metrics."""
        if self.is_main:
            print(f"{name}:\n{text}", file=sys.stderr)

    def log_image(self, name: str, image: Any) -> None:
        """Say that the image goes nowhere."""
        console.warn(f"The image {name} is left out, since `lockstep eval` writes nothing.")

    def infer(self, function: Callable[[Any], Any], data: Any = None) -> Any:
        """Call `function(data)` as validation calls the task, and return its result."""
        return self._trained.evaluator.infer(function, data)

    def stop(self) -> None:
        """Do nothing, since no step is to come. The same goes for `interrupt`."""

    interrupt = stop

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"run.{name} is not there in `lockstep eval`. To do without callbacks, add callbacks=[].")
