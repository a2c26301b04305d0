"""Takes each micro-batch's gradients to their ordered sums, bucket by bucket, while its backward pass goes on."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.alignment import aligned
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.freezing import trainable
from runner.distributed.ordered_sum import OrderedSum, Wait
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import foreach_add_, foreach_copy_, will_run

_BUCKETS = 8  # with two under way, each sent and received, they take half the gradients' memory
_UNDER_WAY = 2
# The bounds of the size at which a bucket is full.
_LEAST_BYTES = 2**20
_MOST_BYTES = 2**27


class Bucket:
    """Some parameters' gradients side by side. The processes' count changes only the padding at its end.

    Args:
        parameters: By name. They all have one type.
        world: The processes.
        keeps_whole: Whether this process keeps the whole sum. Else it keeps its slice.
    """

    def __init__(self, parameters: dict[str, Tensor], world: World, keeps_whole: bool) -> None:
        self.parameters = parameters
        self._places: dict[str, tuple[torch.Size, tuple[int, ...], int]] = {}  # each one's shape, strides and offset
        length = 0
        for name, parameter in parameters.items():
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places[name] = (parameter.shape, strides, length)
            length += aligned(parameter.numel())

        dtype = next(iter(parameters.values())).dtype
        self.sum = OrderedSum(length, dtype, world, keeps_whole)
        self._kept_totals: dict[str, Tensor] | None = None
        if self.sum.whole is not None:
            self._kept_totals = self.views(self.sum.whole)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return each parameter's part of a vector that is laid out as this bucket."""
        return {name: flat.as_strided(*place) for name, place in self._places.items()}

    def totals(self) -> dict[str, Tensor]:
        """Return the summed gradients. Collective, unless the whole sum is kept and has been gathered."""
        if self._kept_totals is not None:
            return self._kept_totals
        whole, wait = self.sum.gather()
        wait()
        return self.views(whole)

    def take_gradients(self) -> dict[str, Tensor]:
        """Return the gradients of the parameters that have one, and leave those parameters with none."""
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients[name] = parameter.grad
                parameter.grad = None
        return gradients


def _in_buckets(parameters: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Split the parameters into buckets of one type each, which are returned in the order in which they fill up."""
    total_bytes = sum(parameter.nbytes for parameter in parameters.values())
    full_bytes = min(max(total_bytes // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    full: list[dict[str, Tensor]] = []
    filling: dict[torch.dtype, tuple[dict[str, Tensor], int]] = {}  # each type's open bucket, and its bytes
    for name, parameter in parameters.items():
        bucket, size = filling.pop(parameter.dtype, ({}, 0))
        bucket[name] = parameter
        size += parameter.nbytes
        if size >= full_bytes:
            full.append(bucket)
        else:
            filling[parameter.dtype] = (bucket, size)
    return full + [bucket for bucket, _ in filling.values()]


class _SentBucket(NamedTuple):
    """A bucket that has been sent in some round, and is still to be added to its sum."""

    sum: OrderedSum
    wait: Wait
    is_last_round: bool


class GradientExchange:
    """Has every process send every bucket once in each round, in order: zeros, where it has no gradient.

    Args:
        parameters: By name, in the order in which their gradients are likely to come.
        world: The processes.
        keeps_whole: Whether every process keeps the whole sums. Else it keeps its slices.
        on_ready: Called in a backward pass when `ready` has grown. It should `send`.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], world: World, keeps_whole: bool, on_ready: Callable[[], None]
    ) -> None:
        self.buckets = [Bucket(members, world, keeps_whole) for members in _in_buckets(parameters)]
        self.ready = 0  # how many buckets, from the first on, have all their gradients of this round
        self.sent = 0  # how many have been sent in this round
        self.unused: set[str] = set()  # the parameters that got no gradient on this process in this update
        self._parameters = parameters
        self._world = world
        self._keeps_whole = keeps_whole
        self._on_ready = on_ready
        self._is_last_round = False
        self._under_way: deque[_SentBucket] = deque()
        self._gathers: list[Wait] = []

        # These describe the backward pass that is under way.
        self._arrived: set[str] | None = None  # None between passes
        self._awaited: list[set[str]] | None = None  # for each bucket. None until the graph has been asked
        self._may_repeat = False  # whether a gradient may arrive in several parts
        self._has_repeated = False

        self._nodes = {}
        with trainable(parameters.values()):
            for name, parameter in parameters.items():
                self._nodes[name] = torch.autograd.graph.get_gradient_edge(parameter).node
        self._hooks = []
        for index, bucket in enumerate(self.buckets):
            for name in bucket.parameters:
                self._hooks.append(self._nodes[name].register_hook(partial(self._on_arrival, name, index)))

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()

    def begin_update(self) -> None:
        """Start the sums at zero."""
        self.unused = set(self._parameters)
        for bucket in self.buckets:
            bucket.sum.local.zero_()

    def begin_round(self, is_last: bool) -> None:
        """Begin a round, in which each process has one micro-batch or none."""
        self.ready = 0
        self.sent = 0
        self._is_last_round = is_last

    @contextmanager
    def watching(self, checkpoints: ReentrantCheckpoints) -> Iterator[None]:
        """Count the buckets that become `ready` in a `with` block, which makes one backward pass."""
        self._arrived = set()
        self._awaited = None
        self._may_repeat = checkpoints.may_repeat_gradients()
        self._has_repeated = False
        if checkpoints.count and not self._may_repeat:  # the graph does not show what the checkpoints will reach
            self._awaited = self._names_by_bucket(lambda name: self._parameters[name].requires_grad)
        try:
            yield
        finally:
            self._arrived = None
        checkpoints.end_pass(self._has_repeated)

    def end_backward(self) -> None:
        """Count all buckets as `ready`, since no more gradients will come in this round."""
        self.ready = len(self.buckets)

    def send(self, count: int) -> None:
        """Send those of the first `count` buckets that have not gone in this round. Collective."""
        while self.sent < count:
            bucket = self.buckets[self.sent]
            self.sent += 1
            gradients = bucket.take_gradients()
            self.unused -= gradients.keys()
            if self._world.data.size == 1:
                _apply_by_name(foreach_add_, bucket.totals(), gradients)
                continue
            if len(self._under_way) == _UNDER_WAY:
                self._finish_oldest()
            lacks_some = len(gradients) < len(bucket.parameters)
            term = bucket.sum.new_term(zeroed=lacks_some)  # the gaps between the parameters are never read
            _apply_by_name(foreach_copy_, bucket.views(term), gradients)
            self._under_way.append(_SentBucket(bucket.sum, bucket.sum.add(term), self._is_last_round))

    def end_update(self) -> None:
        """Wait for all that is under way, after which the buckets have their `totals`. Collective."""
        while self._under_way:
            self._finish_oldest()
        while self._gathers:
            wait = self._gathers.pop()
            wait()

    def _finish_oldest(self) -> None:
        """Add the bucket that was sent first to its sum, and begin to gather that sum if it is then complete."""
        oldest = self._under_way.popleft()
        oldest.wait()
        if oldest.is_last_round and self._keeps_whole:
            _, wait = oldest.sum.gather()
            self._gathers.append(wait)

    def _names_by_bucket(self, condition: Callable[[str], bool]) -> list[set[str]]:
        """Return, for each bucket, the names of its parameters for which `condition` holds."""
        return [set(filter(condition, bucket.parameters)) for bucket in self.buckets]

    def _on_arrival(self, name: str, bucket_index: int, *_: Any) -> None:
        """Note that a parameter's gradient has arrived, and call `on_ready` if more buckets can be sent."""
        if self._arrived is None:
            return
        if bucket_index < self.sent:
            raise InputError(
                f"A part of the gradient of {name} came from a nested backward pass, after the rest had been sent. "
                "Under train.exact, use train.activation_checkpointing, or torch's checkpoint with use_reentrant=False."
            )
        if name in self._arrived:
            self._has_repeated = True
        self._arrived.add(name)
        if self._may_repeat:  # then no bucket is known to be complete before the end
            return

        if self._awaited is None:
            self._awaited = self._names_by_bucket(lambda other: will_run(self._nodes[other]))
        self._awaited[bucket_index].discard(name)
        ready_before = self.ready
        while self.ready < len(self.buckets) and not self._awaited[self.ready]:
            self.ready += 1
        if self.ready > ready_before:
            self._on_ready()


def _apply_by_name(
    operation: Callable[..., Any], targets: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
) -> None:
    """Call an in-place `foreach` operation with the gradients and the targets of the same names."""
    if gradients:
        with torch.no_grad():
            operation([targets[name] for name in gradients], list(gradients.values()))
