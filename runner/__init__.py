"""Lockstep: the same config gives the same model, wherever it runs and however often it is interrupted.

The names below and those in `runner.tasks`, `runner.datasets`, `runner.hf` and `runner.parallel` are public.
They are imported on first use, so that the `lockstep` command starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import fit, load_task, on, predict
    from runner.callbacks.trackers.tracker import Tracker
    from runner.config.schema import Config
    from runner.data.shards import Shards
    from runner.optim.schedules import Schedule
    from runner.runtime.errors import InputError, RunError
    from runner.runtime.events import Callback, Event
    from runner.tasks.task import Task
    from runner.trainer.result import Result
    from runner.trainer.run import Run
    from runner.trainer.step import Step

_HOMES = {
    "Callback": "runtime.events",
    "Config": "config.schema",
    "Event": "runtime.events",
    "InputError": "runtime.errors",
    "Result": "trainer.result",
    "Run": "trainer.run",
    "RunError": "runtime.errors",
    "Schedule": "optim.schedules",
    "Shards": "data.shards",
    "Step": "trainer.step",
    "Task": "tasks.task",
    "Tracker": "callbacks.trackers.tracker",
    "fit": "api",
    "load_task": "api",
    "on": "api",
    "predict": "api",
}
__all__ = [
    "Callback",
    "Config",
    "Event",
    "InputError",
    "Result",
    "Run",
    "RunError",
    "Schedule",
    "Shards",
    "Step",
    "Task",
    "Tracker",
    "fit",
    "load_task",
    "on",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name in ("tasks", "datasets", "hf", "parallel"):
        return importlib.import_module(f"runner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
