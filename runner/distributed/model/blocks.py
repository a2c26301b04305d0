"""A model's blocks: the layers that are gathered, compiled or recomputed one at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.distributed.model.buffers import Buffers
from runner.runtime.errors import InputError, suggest

Call = Callable[..., Any]


def blocks_of(task: nn.Module) -> list[nn.Module]:
    """The members of the outermost `ModuleList`s and `Sequential`s, except those whose weights are tied to others."""
    uses = Counter(id(parameter) for _, parameter in task.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(child, torch.jit.ScriptModule):  # it takes no hooks
                continue
            own = Counter(id(parameter) for _, parameter in child.named_parameters(remove_duplicate=False))
            is_layer = (
                isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            if is_layer and own and all(uses[key] == count for key, count in own.items()):
                yield child
            else:
                yield from within(child)

    return list(within(task))


class ReplacedForwards:
    """Gives modules another `forward` until it is closed. Unlike a wrapper module, that keeps the parameters' names."""

    def __init__(self) -> None:
        self._earlier: list[tuple[nn.Module, Call | None]] = []

    def wrap(self, module: nn.Module, wrapper: Callable[[Call], Call]) -> None:
        wrapped = functools.wraps(module.forward)(wrapper(module.forward))
        self._earlier.append((module, vars(module).get("forward")))
        module.forward = wrapped

    def close(self) -> None:
        while self._earlier:
            module, own = self._earlier.pop()
            del module.forward
            if own:
                module.forward = own


def checkpoint_activations(task: nn.Module, class_names: list[str], forwards: ReplacedForwards) -> None:
    """Have the modules of these classes compute their activations again in the backward pass."""
    present = {type(module).__name__ for module in task.modules()}
    for name in class_names:
        if name not in present:
            raise InputError(f"train.activation_checkpointing: the task has no {name}. {suggest(name, present)}")
    for module in task.modules():
        if type(module).__name__ in class_names:
            forwards.wrap(module, functools.partial(_recomputed, Buffers(module)))


def _recomputed(buffers: Buffers, forward: Call) -> Call:
    # torch replays the random numbers. BatchNorm would also count the batch twice.
    options = {"context_fn": lambda: (nullcontext(), buffers.preserved())} if buffers.snapshot() is not None else {}

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)  # type: ignore[arg-type]

    return recomputed
