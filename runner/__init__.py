"""Lockstep: the same config gives the same model, wherever it runs and however often it is interrupted.

The names below and those in `runner.tasks`, `runner.datasets` and `runner.hf` are the public interface.
They are imported on first use, so that the `lockstep` command starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import fit, load_task, on
    from runner.config.schema import Config
    from runner.data.shards import Shards
    from runner.errors import InputError, RunError
    from runner.events import Callback, Event
    from runner.optim.schedulers import Schedule
    from runner.result import Result
    from runner.run import Run
    from runner.task import Task
    from runner.trackers.base import Tracker
    from runner.training.update import Step

_HOMES = {
    "Callback": "events",
    "Config": "config.schema",
    "Event": "events",
    "InputError": "errors",
    "Result": "result",
    "Run": "run",
    "RunError": "errors",
    "Schedule": "optim.schedulers",
    "Shards": "data.shards",
    "Step": "training.update",
    "Task": "task",
    "Tracker": "trackers.base",
    "fit": "api",
    "load_task": "api",
    "on": "api",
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
]


def __getattr__(name: str) -> Any:
    if name in ("tasks", "datasets", "hf"):
        return importlib.import_module(f"runner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
