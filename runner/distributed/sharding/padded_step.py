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
    """Where a shard lies in its flattened parameter, in elements."""

    start: int
    parameter_size: int


def step_shards(optimizer: Optimizer, decision: StepDecision, places: Mapping[Tensor, Place]) -> None:
    """Step an optimizer that holds these shards."""
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            for shard in group["params"]:
                if shard.grad is None or not shard.is_cpu or not shard.numel():
                    continue
                padding = _padding(places[shard], shard.numel())
                if any(padding):
                    stack.enter_context(_padded(shard, optimizer.state[shard], padding))
        step_optimizer(optimizer, decision)


def _padding(place: Place, shard_size: int) -> tuple[int, int]:
    """Return how many elements a shard needs before it and after it."""
    end = place.start + shard_size
    padded_end = min(aligned(end), place.parameter_size)
    return place.start % ALIGNMENT, padded_end - end


@contextmanager
def _padded(shard: Tensor, state: dict[str, Any], padding: tuple[int, int]) -> Iterator[None]:
    """Pad a shard, its gradient and its optimizer state for a `with` block. Afterwards the shard has no gradient."""
    data = shard.data
    gradient = shard.grad
    assert gradient is not None
    unpadded_state = {key: value for key, value in state.items() if is_elementwise_state(key, value, data.shape)}
    start, _ = padding

    def cropped(tensor: Tensor) -> Tensor:
        return tensor.detach()[start : start + data.numel()].view(data.shape)

    shard.data = functional.pad(data.flatten(), padding)
    shard.grad = functional.pad(gradient.flatten(), padding)
    for key in unpadded_state:
        state[key] = functional.pad(unpadded_state[key].flatten(), padding)
    try:
        yield
    finally:
        for key, value in state.items():
            if not is_elementwise_state(key, value, shard.shape):
                continue
            if key in unpadded_state:
                state[key] = unpadded_state[key].copy_(cropped(value))
            else:  # this step made it
                state[key] = cropped(value).clone()
        shard.data = data.copy_(cropped(shard))
        shard.grad = None
