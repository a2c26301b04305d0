"""Takes each micro-batch's gradients to their sums, bucket by bucket, while its backward pass goes on."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.alignment import aligned
from runner.distributed.gradients.exact.grid import GridSum, Span, Wait, add_terms, prepare_terms
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.freezing import trainable
from runner.distributed.world import Axis
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import foreach_copy_, foreach_norm, will_run

_BUCKETS = 8  # with two under way, each sent and received, they take half the gradients' memory
_UNDER_WAY = 2
UNUSED = -1.0  # in place of the largest element, for a parameter that has had no gradient
# The bounds of the size at which a bucket is full.
_LEAST_BYTES = 2**20
_MOST_BYTES = 2**27


class Bucket:
    """Some parameters' gradients side by side. The processes' count changes only the padding at its end.

    Args:
        parameters: By name. They all have one type.
        axis: The processes that add up their gradients.
        device: This one's.
        keeps_whole: Whether this process keeps the whole sum. Else it keeps its slice.

    Attributes:
        largest: For each parameter, the largest magnitude in any of this process's gradients of this update.
    """

    def __init__(self, parameters: dict[str, Tensor], axis: Axis, device: torch.device, keeps_whole: bool) -> None:
        self.parameters = parameters
        self._is_alone = axis.size == 1
        self._keeps_whole = keeps_whole
        self._places: dict[str, tuple[torch.Size, tuple[int, ...], int]] = {}  # each one's shape, strides and offset
        length = 0
        for name, parameter in parameters.items():
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places[name] = (parameter.shape, strides, length)
            length += aligned(parameter.numel())

        dtype = next(iter(parameters.values())).dtype
        self.sum = GridSum(length, dtype, axis, device, keeps_whole)
        self._own_sums = self.views(self.sum.wide) if keeps_whole else {}
        self._kept_totals = None if self.sum.total is None else self.views(self.sum.total)
        self._starts: dict[str, float] = {}
        self._adds_first = False
        self._unused = torch.full((), UNUSED, dtype=dtype.to_real(), device=device)
        self.largest = self._unused.expand(len(parameters))

    def begin_update(self, start_of: Callable[[str], float], rounds: int) -> None:
        """Start the sums of an update of so many rounds."""
        adds_first = self._keeps_whole and (rounds > 1 or self._is_alone)  # this process's own, and sends only that sum
        self._starts = {name: start_of(name) for name in self.parameters}
        self._adds_first = adds_first
        self.largest = self._unused.expand(len(self.parameters))
        spans = [Span(offset, shape.numel(), self._starts[name]) for name, (shape, _, offset) in self._places.items()]
        self.sum.begin(spans, adds_first)

    @torch.no_grad()
    def add_gradients(self, is_last_round: bool) -> Wait | None:
        """Take the parameters' gradients of one round, and return what finishes the collective, if one has begun."""
        gradients = self.take_gradients()
        self._note_largest(gradients)
        terms = list(gradients.values())
        prepare_terms(terms, [self._starts[name] for name in gradients])
        if self._adds_first:
            add_terms([self._own_sums[name] for name in gradients], terms)
            if not is_last_round:
                return None
            self.sum.take_starts_away()
            return self.sum.reduce()

        term = self.sum.new_term(zeroed=len(gradients) < len(self.parameters))  # the gaps are never read
        if gradients:
            views = self.views(term)
            foreach_copy_([views[name] for name in gradients], terms)
        wait = self.sum.send(term)

        def finish() -> None:
            wait()
            if is_last_round:
                self.sum.take_starts_away()

        return finish

    def _note_largest(self, gradients: Mapping[str, Tensor]) -> None:
        with_elements = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
        if not with_elements:
            return
        by_name = dict(zip(with_elements, _largest_magnitudes(list(with_elements.values())), strict=True))
        self.largest = self.largest.maximum(torch.stack([by_name.get(name, self._unused) for name in self.parameters]))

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

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradients of the parameters that have one."""
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def take_gradients(self) -> dict[str, Tensor]:
        """Return the `gradients`, and leave the parameters with none."""
        gradients = self.gradients()
        for name in gradients:
            self.parameters[name].grad = None
        return gradients


def _largest_magnitudes(tensors: list[Tensor]) -> Sequence[Tensor]:
    if not tensors[0].is_cpu or tensors[0].is_complex():
        return foreach_norm(tensors, math.inf)
    extremes = [value for tensor in tensors for value in tensor.aminmax()]  # a CPU's norm is several times slower
    return torch.stack(extremes).abs().view(-1, 2).amax(1).unbind()


def _in_buckets(parameters: Mapping[str, Tensor], axis_of: Callable[[str], Axis]) -> list[dict[str, Tensor]]:
    """Split the parameters into buckets of one type and axis each, in the order in which they fill up."""
    total_bytes = sum(parameter.nbytes for parameter in parameters.values())
    full_bytes = min(max(total_bytes // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    full: list[dict[str, Tensor]] = []
    filling: dict[object, tuple[dict[str, Tensor], int]] = {}  # each kind's open bucket, and its bytes
    for name, parameter in parameters.items():
        kind = (parameter.dtype, id(axis_of(name)))
        bucket, size = filling.pop(kind, ({}, 0))
        bucket[name] = parameter
        size += parameter.nbytes
        if size >= full_bytes:
            full.append(bucket)
        else:
            filling[kind] = (bucket, size)
    return full + [bucket for bucket, _ in filling.values()]


class _SentBucket(NamedTuple):
    """A bucket that has been sent in some round, and is still to be added to its sum."""

    sum: GridSum
    wait: Wait
    is_last_round: bool


class GradientExchange:
    """Has every process hand in every bucket once in each round, in order, whichever gradients it has.

    A process that keeps whole sums adds up its own gradients, and sends only their sum, in the last round. Otherwise,
    and in an update of one round, each round's gradients are sent as they are.

    Args:
        parameters: By name, in the order in which their gradients are likely to come.
        axis_of: Gives the processes that add up a parameter's gradients.
        device: This process's.
        keeps_whole: Whether every process keeps the whole sums. Else it keeps its slices.
        on_ready: Called in a backward pass when `ready` has grown. It should `send`.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        axis_of: Callable[[str], Axis],
        device: torch.device,
        keeps_whole: bool,
        on_ready: Callable[[], None],
    ) -> None:
        self.buckets = [
            Bucket(members, axis_of(next(iter(members))), device, keeps_whole)
            for members in _in_buckets(parameters, axis_of)
        ]
        self.ready = 0  # how many buckets, from the first on, have all their gradients of this round
        self.sent = 0  # how many have been sent in this round
        self.inspect: Callable[[dict[str, Tensor]], None] | None = None  # is shown each bucket's gradients of a round
        self.drops_gradients = False  # whether they are then dropped, and not added
        self._parameters = parameters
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

    def begin_update(self, start_of: Callable[[str], float], rounds: int) -> None:
        """Start each parameter's sum at the value for its name."""
        for bucket in self.buckets:
            bucket.begin_update(start_of, rounds)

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
            if self.inspect:
                self.inspect(bucket.gradients())
            if self.drops_gradients:
                bucket.take_gradients()
                continue
            if len(self._under_way) == _UNDER_WAY:
                self._finish_oldest()
            wait = bucket.add_gradients(self._is_last_round)
            if wait:
                self._under_way.append(_SentBucket(bucket.sum, wait, self._is_last_round))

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
