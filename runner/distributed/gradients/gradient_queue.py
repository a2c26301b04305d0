"""Hands gradients to ZeRO's stages 1 and 2 in one order. They fill their buckets with whatever comes next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class GradientQueue:
    """In each backward pass, every parameter's gradient is handed on once, in order: zeros if there was none.

    A reentrant checkpoint can bring more of a gradient that has been handed on. That is kept for the next round.

    Args:
        parameters: In the order in which their gradients are likely to come. A gradient waits for those before it.
        hand_on: Takes a parameter whose gradient is ready.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], hand_on: Callable[[nn.Parameter], None]) -> None:
        self._parameters, self._hand_on = parameters, hand_on
        self._next = 0
        self._arrived: set[int] = set()
        self.late: dict[int, Tensor] = {}
        self._accumulators = [torch.autograd.graph.get_gradient_edge(each).node for each in parameters]
        self._hooks = []
        for index, node in enumerate(self._accumulators):
            self._hooks.append(node.register_prehook(partial(self._keep_if_late, index)))
            self._hooks.append(node.register_hook(partial(self._arrive, index)))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def flush(self) -> None:
        """End the round."""
        while self._next < len(self._parameters):
            self._release()
        self._next = 0
        self._arrived.clear()

    def _keep_if_late(self, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[None] | None:
        if index >= self._next or (gradient := gradients[0]) is None:
            return None
        self.late[index] = self.late[index] + gradient if index in self.late else gradient.clone()
        return (None,)

    def _arrive(self, index: int, *_: Any) -> None:
        self._arrived.add(index)
        while self._next < len(self._parameters) and (
            self._next in self._arrived or not self._parameters[self._next].requires_grad
        ):
            self._release()

    def _release(self) -> None:
        parameter = self._parameters[self._next]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if self._next in self.late:
            parameter.grad += self.late.pop(self._next)
        self._next += 1
        self._hand_on(parameter)


def backward_order(task: nn.Module, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    """The last of `parameters` first, and embeddings at the end, wherever the task registered them."""
    tables = {module.weight for module in task.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    return sorted(parameters, key=lambda parameter: parameter not in tables)[::-1]
