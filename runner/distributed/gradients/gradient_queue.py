"""Hands gradients to ZeRO's stages 1 and 2 in one order. They fill their buckets with whatever comes next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class GradientQueue:
    """Hands on every parameter's gradient once in each backward pass, in order: zeros if there was none.

    A reentrant checkpoint can bring more of a gradient that has been handed on. That is kept for the next round.

    Args:
        parameters: In the order in which their gradients are likely to come. A gradient waits for those before it.
        hand_on: Takes a parameter whose gradient is ready.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], hand_on: Callable[[nn.Parameter], None]) -> None:
        self.late: dict[int, Tensor] = {}  # what is kept for the next round, by the parameter's index
        self._parameters = parameters
        self._hand_on = hand_on
        self._next = 0  # the index of the first parameter that has not been handed on in this round
        self._arrived: set[int] = set()
        # A parameter holds its node weakly, so the hooks last only while the nodes are held here.
        self._accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = []
        for index, node in enumerate(self._accumulators):
            self._hooks.append(node.register_prehook(partial(self._keep_if_late, index)))
            self._hooks.append(node.register_hook(partial(self._on_arrival, index)))

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()

    def flush(self) -> None:
        """End the round, and hand on all parameters that are left."""
        while self._next < len(self._parameters):
            self._hand_on_next()
        self._next = 0
        self._arrived.clear()

    def _keep_if_late(self, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[None] | None:
        """Keep a gradient from reaching `.grad` if its parameter has been handed on in this round."""
        gradient = gradients[0]
        if index >= self._next or gradient is None:
            return None
        if index in self.late:
            self.late[index] = self.late[index] + gradient
        else:
            self.late[index] = gradient.clone()
        return (None,)

    def _on_arrival(self, index: int, *_: Any) -> None:
        """Note that a gradient is in `.grad`, and hand on all parameters up to the first that still waits for one."""
        self._arrived.add(index)
        while self._next < len(self._parameters):
            if self._next not in self._arrived and self._parameters[self._next].requires_grad:
                return
            self._hand_on_next()

    def _hand_on_next(self) -> None:
        parameter = self._parameters[self._next]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if self._next in self.late:
            parameter.grad += self.late.pop(self._next)
        self._next += 1
        self._hand_on(parameter)


def backward_order(task: nn.Module, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    """Return the parameters in the order in which their gradients are likely to come.

    That is from the last to the first, with embeddings at the end, wherever the task registered them.
    """
    tables = {module.weight for module in task.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    embeddings = [parameter for parameter in reversed(parameters) if parameter in tables]
    others = [parameter for parameter in reversed(parameters) if parameter not in tables]
    return others + embeddings
