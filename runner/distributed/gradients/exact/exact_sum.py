"""Gradients under `train.exact`, whose sum has the same bits on any number of processes and under any sharding."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, MicroBatch
from runner.distributed.gradients.base import GradientSum
from runner.distributed.gradients.exact.exchange import GradientExchange
from runner.distributed.gradients.gradient_queue import backward_order
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward, Objective
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.runtime.collectives import collectives_refused
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import foreach_norm


class ExactSum(GradientSum):
    """Each micro-batch is computed as on one process, and only its finished gradient travels.

    The gradients are added in the micro-batches' order. Norms are taken of whole tensors, in one order too. The
    sharding is then given the whole gradients, and keeps the part that it steps.
    """

    averages = False

    def __init__(self, model: PreparedModel, sharding: Sharding, world: World, undo: ExitStack) -> None:
        super().__init__(model, sharding, world)
        self.waits_in_backward = sharding.shards_optimizer
        self._checkpoints = undo.enter_context(closing(ReentrantCheckpoints()))
        self._exchanges: dict[str, GradientExchange] = {}  # by the optimizer's name
        undo.callback(self._drop_exchanges)

    def begin(
        self, batch: Batch, objective: Objective, wanted: Sequence[nn.Parameter], with_dummies: bool
    ) -> list[MicroBatch | None]:
        is_first_update = objective.optimizer not in self._exchanges
        if is_first_update:
            self._exchanges[objective.optimizer] = self._new_exchange(wanted)
        self._exchange = self._exchanges[objective.optimizer]
        self._exchange.begin_update()
        self._looks_for_collectives = is_first_update and self._world.size > 1 and not self._model.compiler.enabled

        batch.micro_batches.sort(key=lambda micro: micro.round)
        by_round = {micro.round: micro for micro in batch.micro_batches}
        self._first_round = min(by_round, default=batch.rounds)
        return [by_round.get(number) for number in range(batch.rounds)]

    def begin_round(self, is_last: bool, is_idle: bool) -> None:
        self._exchange.begin_round(is_last)

    def forward(self, function: Forward, data: Any) -> Any:
        self._checkpoints.begin_pass()
        if self._looks_for_collectives:
            function = partial(_call_without_collectives, function)
        return super().forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        with self._exchange.watching(self._checkpoints):
            super().backward(loss, only)
        self._end_round()

    def join_idle_round(self) -> None:
        self._end_round()

    def finish(self) -> None:
        world = self._world
        exchange = self._exchange
        any_used_all, main_is_first = world.sum([not exchange.unused, world.is_main and self._first_round == 0])
        unused = self._unused_everywhere(exchange.unused, bool(any_used_all))
        # The buffers that are kept are those of the process that ran the batch's first micro-batch.
        first_rounds = [0] if main_is_first else world.gather(self._first_round)
        self._model.buffers.leader = first_rounds.index(min(first_rounds))

        exchange.end_update()
        norms: list[Tensor] = []
        for bucket in exchange.buckets:
            gradients = {name: total for name, total in bucket.totals().items() if name not in unused}
            if gradients:
                norms += foreach_norm(list(gradients.values()))
                self._sharding.set_gradients(gradients)
        if not norms:
            norms.append(torch.zeros((), device=world.device))
        self._norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)).float()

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
        keeps_whole = not self._sharding.shards_optimizer
        return GradientExchange({name: receivers[name] for name in order}, self._world, keeps_whole, self._send_ready)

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


def _call_without_collectives(function: Forward, data: Any) -> Any:
    def error(call: str) -> InputError:
        return InputError(
            f"{call} in a forward call, so its result follows the process count and train.exact cannot hold. "
            "Turn off that layer's syncing, or train.exact."
        )

    with collectives_refused(error):
        return function(data)
