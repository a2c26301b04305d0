"""Detect that a user's layer or optimizer calls a collective, before any process waits for another.

Nothing of torch is patched. The check is a torch function mode, which holds for one thread and may be nested.
"""

import inspect
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from runner.runtime.errors import InputError

_LOCKSTEP_PACKAGES = ("runner.distributed.", "runner.runtime.")


def collectives_refused(error: Callable[[str], Exception]) -> AbstractContextManager[Any]:
    """Return a context in which a collective raises, unless Lockstep or FSDP calls it.

    Args:
        error: Makes the exception from a text such as "my_model calls all_reduce".
    """
    return _RefuseCollectives(error)


def without_collectives(function: Callable[[Any], Any], why: str) -> Callable[[Any], Any]:
    """Return a `function` of the user's that raises if it calls a collective. `why` goes on from "x calls y"."""

    def call(data: Any) -> Any:
        with collectives_refused(lambda caller: InputError(f"{caller} {why}")):
            return function(data)

    return call


class _RefuseCollectives(TorchFunctionMode):
    def __init__(self, error: Callable[[str], Exception]) -> None:
        super().__init__()
        self._error = error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_collective = getattr(func, "__module__", None) == dist.all_reduce.__module__
        if is_collective:
            caller = _foreign_caller()
            if caller is not None:
                raise self._error(f"{caller} calls {func.__name__}")
        return func(*args, **(kwargs or {}))


def _foreign_caller() -> str | None:
    """Return the name of the module that called into torch, or None if that was Lockstep or the call is FSDP's."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module: str = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return None
        only_hands_on = frame.f_code.co_name == "__torch_function__"  # another mode, such as a watch on the loss
        if only_hands_on or module == __name__ or module.startswith("torch."):
            continue
        if module.startswith(_LOCKSTEP_PACKAGES):
            return None
        return module
    return None
