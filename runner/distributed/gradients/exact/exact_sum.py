"""Gradients under `train.exact`, whose sum has the same bits on any number of processes and under any sharding."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.fingerprint import MODULUS, hash_of
from runner.distributed.gradients.base import GradientSum
from runner.distributed.gradients.exact.exchange import UNUSED, GradientExchange
from runner.distributed.gradients.exact.grid import Grids
from runner.distributed.gradients.gradient_queue import backward_order
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward, Objective
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import Axis, World
from runner.runtime.collectives import without_collectives
from runner.runtime.torch_internals import foreach_norm, is_fake

_NO_COLLECTIVES = (
    "in a forward call, so its result follows the process count and train.exact cannot hold. "
    "Turn off that layer's syncing, or train.exact."
)


class ExactSum(GradientSum):
    """Each micro-batch is computed as on one process, and only its finished gradient travels.

    The gradients are added on a grid, which makes their order irrelevant. If the grid turns out not to have suited
    them, the engine makes the update's passes again. Norms are taken of whole tensors, in one order. The sharding is
    then given the whole gradients, and keeps the part that it steps.

    Args:
        shards_gradients: Whether a process is to hold only its slice of the sums.
    """

    averages = False
    may_repeat = True

    def __init__(
        self, model: PreparedModel, sharding: Sharding, world: World, undo: ExitStack, shards_gradients: bool
    ) -> None:
        super().__init__(model, sharding, world)
        self._keeps_whole = not shards_gradients or world.replicas.size == 1
        self.waits_in_backward = not self._keeps_whole
        self._grids: dict[str, Grids] = {}  # by the optimizer's name
        self._checkpoints = undo.enter_context(closing(ReentrantCheckpoints()))
        self._exchanges: dict[str, GradientExchange] = {}  # by the optimizer's name
        self._hash: int | None = None  # of the gradients since `begin_hashing`
        self._drops_gradients = False
        undo.callback(self._drop_exchanges)

    def begin(
        self, batch: SyncedBatch, objective: Objective, wanted: Sequence[nn.Parameter], with_dummies: bool
    ) -> list[MicroBatch | None]:
        is_first_update = objective.optimizer not in self._exchanges
        if is_first_update:
            self._exchanges[objective.optimizer] = self._new_exchange(wanted)
        self._exchange = self._exchanges[objective.optimizer]
        self._grid = self._grids.setdefault(objective.optimizer, Grids({}))
        self._term_count = batch.micro_batch_count * self._world.context.size
        local = batch.local
        start_of = self._grid.start if self._term_count > 1 else lambda name: 0.0  # a single term needs no grid
        self._exchange.inspect = self._hash_gradients
        self._exchange.drops_gradients = self._drops_gradients
        if not self._drops_gradients:
            self._exchange.begin_update(start_of, local.rounds)
        self._looks_for_collectives = (
            is_first_update and self._world.size > 1 and not (self._model.compiler.enabled or self._world.mesh)
        )

        local.micro_batches.sort(key=lambda micro: micro.round)
        by_round = {micro.round: micro for micro in local.micro_batches}
        self._first_round = min(by_round, default=local.rounds)
        return [by_round.get(number) for number in range(local.rounds)]

    def begin_round(self, is_last: bool, is_idle: bool) -> None:
        self._exchange.begin_round(is_last)

    def forward(self, function: Forward, data: Any) -> Any:
        self._checkpoints.begin_pass()
        if self._looks_for_collectives:
            function = without_collectives(function, _NO_COLLECTIVES)
        return super().forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        with self._exchange.watching(self._checkpoints):
            super().backward(loss, only)
        self._end_round()

    def join_idle_round(self) -> None:
        self._end_round()

    def finish(self) -> None:
        exchange = self._exchange
        largest = self._largest_elements()
        exchange.end_update()
        self.must_repeat = self._term_count > 1 and not self._grid.follow(largest, self._term_count)
        if self.must_repeat:
            return

        norms: dict[str, Tensor] = {}
        for bucket in exchange.buckets:
            gradients = {name: total for name, total in bucket.totals().items() if largest[name] != UNUSED}
            if gradients:
                norms.update(zip(gradients, foreach_norm(list(gradients.values())), strict=True))
                self._sharding.set_gradients(gradients)
        self._norm: Tensor
        if self._model.splits or not norms:
            self._norm = self._norm_of_pieces(norms)
        else:
            self._norm = torch.linalg.vector_norm(torch.stack(list(norms.values()))).float()

    def _largest_elements(self) -> dict[str, float]:
        """Return the largest magnitude in any process's gradients of each parameter. It waits for the device.

        The same collective finds the process that ran the batch's first micro-batch, whose buffers are kept.
        """
        axis = self._world.data
        buckets = self._exchange.buckets
        names = [name for bucket in buckets for name in bucket.parameters]
        own_place = self._first_round * axis.size + axis.rank
        values = [bucket.largest.double() for bucket in buckets]
        values.append(torch.full((1,), -own_place, dtype=torch.float64, device=self._world.device))
        maxima = torch.cat(values).nan_to_num(math.inf, math.inf)
        if is_fake(maxima):  # `lockstep plan` is tracing
            return dict.fromkeys(names, 0.0)
        Axis(self._world.rank, self._world.size).all_reduce(maxima, dist.ReduceOp.MAX)
        *largest, first_place = maxima.tolist()
        self._model.buffers.leader = int(-first_place) % axis.size
        return dict(zip(names, largest, strict=True))

    def begin_hashing(self, adds: bool) -> None:
        """Hash this process's gradients from here on. If it `adds` none, call this before `begin`, and no `finish`."""
        self._hash = 0
        self._drops_gradients = not adds

    def end_hashing(self) -> int:
        """Return the hash of the gradients since `begin_hashing`."""
        assert self._hash is not None
        value = self._hash % MODULUS
        self._hash = None
        self._drops_gradients = False
        return value

    def _hash_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        if self._hash is not None:
            self._hash += hash_of((name, gradient, 0) for name, gradient in gradients.items())

    def state_dict(self) -> dict[str, Any]:
        return {"grids": {name: dict(grids.exponents) for name, grids in self._grids.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._grids = {name: Grids(exponents) for name, exponents in state.get("grids", {}).items()}

    def norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return self._norm

    def add_trainable(self) -> None:
        self._drop_exchanges()

    def _new_exchange(self, wanted: Sequence[nn.Parameter]) -> GradientExchange:
        names = {parameter: name for name, parameter in self._model.parameters.items()}
        is_wanted = set(wanted)
        in_task_order = [parameter for parameter in self._model.parameters.values() if parameter in is_wanted]
        order = [names[parameter] for parameter in backward_order(self._model.task, in_task_order)]
        receivers = self._sharding.gradient_receivers()
        parameters = {name: receivers[name] for name in order}
        return GradientExchange(
            parameters, self._model.replicas_of, self._world.device, self._keeps_whole, self._send_ready
        )

    def _drop_exchanges(self) -> None:
        while self._exchanges:
            _, exchange = self._exchanges.popitem()
            exchange.close()

    def _send_ready(self) -> None:
        """Send the buckets that are complete. The backward pass goes on meanwhile."""
        self._exchange.send(self._exchange.ready)

    def _end_round(self) -> None:
        self._exchange.end_backward()
        self._exchange.send(self._exchange.ready)
