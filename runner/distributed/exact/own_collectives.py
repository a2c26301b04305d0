"""Refuses a task that communicates in its forward call, as some quantisers and contrastive losses do."""

import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from runner.runtime.errors import InputError


def without_collectives(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, which now raises in place of making a collective of its own."""

    def watched(data: Any) -> Any:
        with _Watch():
            return function(data)

    return watched


class _Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == dist.all_reduce.__module__:
            modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
            caller = next(name for name in modules if name != __name__ and not name.startswith("torch."))
            if not caller.startswith(("runner.distributed.", "runner.runtime.")) and not any(
                name.startswith("torch.distributed.fsdp") for name in modules[: modules.index(caller)]
            ):
                raise InputError(
                    f"{caller} calls {func.__name__} in a forward call, so its result follows the process count and "
                    "train.exact cannot hold. Turn off that layer's syncing, or train.exact."
                )
        return func(*args, **(kwargs or {}))
