"""Steps a shard as a part of its whole parameter would be stepped.

A CPU kernel takes a tensor's elements a vector at a time, and the last few one by one, which rounds differently. So
a shard is padded until its vectors begin and end where the whole parameter's do.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from runner.distributed.alignment import ALIGNMENT, aligned
from runner.optim.elementwise import is_elementwise_state
from runner.optim.stepping import StepDecision, step_optimizer


class Place(NamedTuple):
    """Where a shard lies in its flattened parameter."""

    start: int
    whole: int  # the parameter's elements


def step_shards(optimizer: Optimizer, decision: StepDecision, places: Mapping[Tensor, Place]) -> None:
    """Step an optimizer that holds these shards."""
    with ExitStack() as stack:
        for shard in (each for group in optimizer.param_groups for each in group["params"]):
            if shard.grad is not None and shard.is_cpu and shard.numel():
                start, whole = places[shard]
                end = start + shard.numel()
                if any(padding := (start % ALIGNMENT, min(aligned(end), whole) - end)):
                    stack.enter_context(_padded(shard, optimizer.state[shard], padding))
        step_optimizer(optimizer, decision)


@contextmanager
def _padded(shard: Tensor, state: dict[str, Any], padding: tuple[int, int]) -> Iterator[None]:
    data, gradient = shard.data, shard.grad
    assert gradient is not None
    held = {key: value for key, value in state.items() if is_elementwise_state(key, value, data.shape)}

    def cropped(tensor: Tensor) -> Tensor:
        return tensor.detach()[padding[0] : padding[0] + data.numel()].view(data.shape)

    shard.data = functional.pad(data.flatten(), padding)
    shard.grad = functional.pad(gradient.flatten(), padding)
    state.update({key: functional.pad(value.flatten(), padding) for key, value in held.items()})
    try:
        yield
    finally:
        for key, value in state.items():
            if is_elementwise_state(key, value, shard.shape):
                state[key] = held[key].copy_(cropped(value)) if key in held else cropped(value).clone()
        shard.data, shard.grad = data.copy_(cropped(shard)), None
