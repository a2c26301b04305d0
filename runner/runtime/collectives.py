"""Finding out that a user's layer or optimizer communicates by itself, before any process waits for another."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode


def collectives_refused(error: Callable[[str], Exception]) -> AbstractContextManager[Any]:
    """Within it, a collective that is neither Lockstep's nor FSDP's raises. `error` is told who called which."""
    return _Watch(error)


class _Watch(TorchFunctionMode):
    def __init__(self, error: Callable[[str], Exception]) -> None:
        super().__init__()
        self._error = error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == dist.all_reduce.__module__:
            modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
            caller = next(name for name in modules if name != __name__ and not name.startswith("torch."))
            if not caller.startswith(("runner.distributed.", "runner.runtime.")) and not any(
                name.startswith("torch.distributed.fsdp") for name in modules[: modules.index(caller)]
            ):
                raise self._error(f"{caller} calls {func.__name__}")
        return func(*args, **(kwargs or {}))
