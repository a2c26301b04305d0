"""A model's blocks: the layers that are gathered, compiled or recomputed one at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.distributed.model.buffers import Buffers
from runner.runtime.errors import InputError, suggest

Call = Callable[..., Any]


def blocks_of(task: nn.Module) -> list[nn.Module]:
    """Return the layers in the task's outermost `ModuleList`s and `Sequential`s.

    A layer is no block if it has no weights, or if one of them is tied to a weight outside it.
    """
    return list(_blocks_within(task, _count_uses(task)))


def _blocks_within(module: nn.Module, uses_in_task: Counter[int]) -> Iterator[nn.Module]:
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule):  # it takes no hooks
            continue
        has_forward = type(child).forward is not nn.Module.forward
        uses_in_child = _count_uses(child)
        is_tied = any(uses_in_task[identity] != count for identity, count in uses_in_child.items())
        if is_container and has_forward and uses_in_child and not is_tied:
            yield child
        else:
            yield from _blocks_within(child, uses_in_task)


def _count_uses(module: nn.Module) -> Counter[int]:
    """Return how many names each parameter has within a module, by the parameter's `id`."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


class ReplacedForwards:
    """Gives modules another `forward` until it is closed. Unlike a wrapper module, that keeps the parameters' names."""

    def __init__(self) -> None:
        # Each wrapped module, with the `forward` that was set on the instance before, if there was one.
        self._earlier: list[tuple[nn.Module, Call | None]] = []

    def wrap(self, module: nn.Module, wrapper: Callable[[Call], Call]) -> None:
        """Replace the module's `forward` with `wrapper(forward)`."""
        wrapped = functools.wraps(module.forward)(wrapper(module.forward))
        self._earlier.append((module, vars(module).get("forward")))
        module.forward = wrapped

    def close(self) -> None:
        """Give each module back the `forward` that it had."""
        while self._earlier:
            module, earlier_forward = self._earlier.pop()
            del module.forward
            if earlier_forward:
                module.forward = earlier_forward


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
    """Return `forward` under an activation checkpoint, whose second call leaves the module's buffers alone."""

    def contexts_of_both_calls() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        return nullcontext(), buffers.preserved()

    # torch replays the random numbers. BatchNorm would also count the batch twice.
    options: dict[str, Any] = {}
    if buffers.snapshot() is not None:
        options["context_fn"] = contexts_of_both_calls

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return recomputed
