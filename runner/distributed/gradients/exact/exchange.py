"""Takes each micro-batch's gradients to their ordered sums, bucket by bucket, while its backward pass goes on."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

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
_LEAST_BYTES, _MOST_BYTES = 2**20, 2**27
_UNDER_WAY = 2


class Bucket:
    """Some parameters' gradients side by side. The processes' count changes only the padding at its end."""

    def __init__(self, parameters: dict[str, Tensor], world: World, keeps_whole: bool) -> None:
        self.parameters, self._places, length = parameters, {}, 0
        for name, parameter in parameters.items():
            self._places[name] = parameter.shape, torch.empty_like(parameter, device="meta").stride(), length
            length += aligned(parameter.numel())
        self.sum = OrderedSum(length, next(iter(parameters.values())).dtype, world, keeps_whole)
        self._kept = None if self.sum.whole is None else self.views(self.sum.whole)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a vector that is laid out as this bucket."""
        return {name: flat.as_strided(*place) for name, place in self._places.items()}

    def totals(self) -> dict[str, Tensor]:
        """The summed gradients. Collective, unless the whole sum is kept and has been gathered."""
        if self._kept is not None:
            return self._kept
        whole, wait = self.sum.gather()
        wait()
        return self.views(whole)

    def take_gradients(self) -> dict[str, Tensor]:
        """Those that there are. The parameters are left with none."""
        taken = {name: each.grad for name, each in self.parameters.items() if each.grad is not None}
        for name in taken:
            self.parameters[name].grad = None
        return taken


def _in_buckets(parameters: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    limit = min(max(sum(each.nbytes for each in parameters.values()) // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    buckets: list[dict[str, Tensor]] = []
    filling: dict[torch.dtype, tuple[dict[str, Tensor], int]] = {}
    for name, parameter in parameters.items():
        bucket, size = filling.pop(parameter.dtype, ({}, 0))
        bucket[name], size = parameter, size + parameter.nbytes
        if size >= limit:
            buckets.append(bucket)
        else:
            filling[parameter.dtype] = bucket, size
    return buckets + [bucket for bucket, _ in filling.values()]


class GradientExchange:
    """In each round, every process sends every bucket once and in order: zeros, where it has no gradient.

    Args:
        parameters: By name, in the order in which their gradients are likely to come.
        world: The processes.
        keeps_whole: Whether every process keeps the whole sums. Else it keeps its slices.
        on_ready: Called in a backward pass when `ready` has grown. It should `send`.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], world: World, keeps_whole: bool, on_ready: Callable[[], None]
    ) -> None:
        self._world, self._keeps_whole, self._on_ready = world, keeps_whole, on_ready
        self.buckets = [Bucket(each, world, keeps_whole) for each in _in_buckets(parameters)]
        self.ready = self.sent = 0  # how many buckets are, in this round
        self.unused: set[str] = set()  # by this process in this update
        self._is_last = False
        self._under_way: deque[tuple[Wait, OrderedSum | None]] = deque()  # with the sum, if that is then complete
        self._gathers: list[Wait] = []
        self._arrived: set[str] | None = None  # in the backward pass that is under way
        self._awaited: list[set[str]] | None = None  # for each bucket
        self._repeated = False
        self._parameters = parameters
        with trainable(parameters.values()):
            self._nodes = {name: torch.autograd.graph.get_gradient_edge(each).node for name, each in parameters.items()}
        self._hooks = [
            self._nodes[name].register_hook(partial(self._arrive, name, index))
            for index, bucket in enumerate(self.buckets)
            for name in bucket.parameters
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_update(self) -> None:
        self.unused = set(self._parameters)
        for bucket in self.buckets:
            bucket.sum.own.zero_()

    def begin_round(self, is_last: bool) -> None:
        self.ready, self.sent, self._is_last = 0, 0, is_last

    @contextmanager
    def watching(self, checkpoints: ReentrantCheckpoints) -> Iterator[None]:
        """Around a backward pass."""
        self._arrived, self._awaited, self._repeated = set(), None, False
        if checkpoints.may_repeat_gradients():  # then no bucket is known to be complete before the end
            self._awaited = [{""} for _ in self.buckets]
        elif checkpoints.count:  # the graph does not show what they will reach
            self._awaited = self._names_where(lambda name: self._parameters[name].requires_grad)
        try:
            yield
        finally:
            self._arrived = None
        checkpoints.end_pass(self._repeated)

    def end_backward(self) -> None:
        """No more gradients will come in this round."""
        self.ready = len(self.buckets)

    def send(self, count: int) -> None:
        """Send those of the first `count` buckets that have not gone in this round. Collective."""
        while self.sent < count:
            bucket, self.sent = self.buckets[self.sent], self.sent + 1
            gradients = bucket.take_gradients()
            self.unused -= gradients.keys()
            if self._world.data.size == 1:
                _for_each(foreach_add_, bucket.totals(), gradients)
                continue
            if len(self._under_way) == _UNDER_WAY:
                self._finish_oldest()
            term = bucket.sum.new_term(zeroed=len(gradients) < len(bucket.parameters))  # the gaps are never read
            _for_each(foreach_copy_, bucket.views(term), gradients)
            self._under_way.append((bucket.sum.add(term), bucket.sum if self._is_last else None))

    def end_update(self) -> None:
        """After it, the buckets have their `totals`. Collective."""
        while self._under_way:
            self._finish_oldest()
        while self._gathers:
            self._gathers.pop()()

    def _finish_oldest(self) -> None:
        wait, complete = self._under_way.popleft()
        wait()
        if complete and self._keeps_whole:
            self._gathers.append(complete.gather()[1])

    def _names_where(self, condition: Callable[[str], bool]) -> list[set[str]]:
        return [set(filter(condition, bucket.parameters)) for bucket in self.buckets]

    def _arrive(self, name: str, index: int, *_: Any) -> None:
        if self._arrived is None:
            return
        if index < self.sent:
            raise InputError(
                f"A part of the gradient of {name} came from a nested backward pass, after the rest had been sent. "
                "Under train.exact, use train.activation_checkpointing, or torch's checkpoint with use_reentrant=False."
            )
        self._repeated |= name in self._arrived
        self._arrived.add(name)
        if self._awaited is None:
            self._awaited = self._names_where(lambda each: will_run(self._nodes[each]))
        self._awaited[index].discard(name)
        before = self.ready
        while self.ready < len(self.buckets) and not self._awaited[self.ready]:
            self.ready += 1
        if self.ready > before:
            self._on_ready()


def _for_each(operation: Callable[..., Any], targets: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    if gradients:
        with torch.no_grad():
            operation([targets[name] for name in gradients], list(gradients.values()))
