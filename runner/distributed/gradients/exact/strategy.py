"""What all exact strategies share, and the one in which every process holds everything."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.gradients.exact.exchange import GradientExchange
from runner.distributed.gradients.gradient_queue import backward_order
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.exact_buffers import ExactBuffers
from runner.distributed.strategy import Forward, Objective, Strategy
from runner.runtime.collectives import collectives_refused
from runner.runtime.errors import InputError
from runner.runtime.seeds import mix, seed_host_and_device
from runner.runtime.torch_internals import foreach_norm
from runner.tasks.outputs import Term

_AFTER_ALL = 2**40  # in place of a micro-batch's index, for what the optimizer draws


class Exact(Strategy):
    """Each micro-batch is computed as on one process, and only its finished gradient travels.

    The gradients are added in the micro-batches' order. Norms are taken of whole tensors, in one order too.
    """

    _averages_gradients = False
    _rounds_weights_early = False
    _keeps_whole_gradients = True
    _buffers_class = ExactBuffers
    _buffers: ExactBuffers

    def _wrap(self) -> None:
        self._root.caches_casts = False  # else a weight that is used twice has its gradient summed in 16 bits
        self._checkpoints = self._undo.enter_context(closing(ReentrantCheckpoints()))
        self._exchanges: dict[str, GradientExchange] = {}  # by the optimizer's name
        self._undo.callback(self._drop_exchanges)
        self._unused_names: set[str] = set()  # by every process in the latest update
        super()._wrap()

    def _take_in(self, names: list[str]) -> None:
        super()._take_in(names)
        self._drop_exchanges()

    def _drop_exchanges(self) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].close()

    def _exchange_for(self, optimizer: str) -> GradientExchange:
        if optimizer not in self._exchanges:
            names, receivers = {each: name for name, each in self._parameters.items()}, self.receivers()
            order = [names[each] for each in backward_order(self._task, self._in_task_order(self._held[optimizer]))]
            self._exchanges[optimizer] = GradientExchange(
                {name: receivers[name] for name in order}, self._world, self._keeps_whole_gradients, self._send_ready
            )
        return self._exchanges[optimizer]

    def _in_task_order(self, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        wanted = set(parameters)
        return [each for each in self._parameters.values() if each in wanted]

    def _accumulate(
        self, batch: SyncedBatch, objective: Objective, after_each: Callable[[int], None] | None = None
    ) -> list[Term]:
        is_first = objective.optimizer not in self._exchanges
        if is_first and self._world.size > 1 and not self._compiler.enabled:
            objective = objective._replace(function=partial(_without_collectives, objective.function))
        return super()._accumulate(batch, objective, after_each)

    def _turns(self, batch: SyncedBatch, objective: Objective) -> Iterator[tuple[MicroBatch, Any, bool]]:
        own, self._exchange = batch.local, self._exchange_for(objective.optimizer)
        own.micro_batches.sort(key=lambda micro: micro.round)
        by_round = {micro.round: micro for micro in own.micro_batches}
        inputs = own.inputs(self._transfer, self._annotate)
        self._first_round = min(by_round, default=own.rounds)
        self._exchange.begin_update()
        for number in range(own.rounds):
            self._exchange.begin_round(is_last=number + 1 == own.rounds)
            if micro := by_round.get(number):
                self._checkpoints.begin_pass()
                self._buffers.begin_micro_batch(number)
                yield micro, next(inputs), False
                self._buffers.rewind()
            else:
                self._sit_out()
        seed_host_and_device(mix(objective.seed, _AFTER_ALL), self._world.device)

    def _backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        with self._exchange.watching(self._checkpoints):
            Strategy._backward(self, loss, only)
        self._end_round()

    def _reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        exchange, world = self._exchange, self._world
        used_all, main_leads = world.sum([not exchange.unused, world.is_main and not self._first_round])
        self._unused_names = self._unused_everywhere(exchange.unused, bool(used_all))
        first_rounds = [0] if main_leads else world.gather(self._first_round)
        self._buffers.leader = first_rounds.index(min(first_rounds))
        exchange.end_update()
        norms: list[Tensor] = []
        for bucket in exchange.buckets:
            if totals := {name: each for name, each in bucket.totals().items() if name not in self._unused_names}:
                norms += foreach_norm(list(totals.values()))
                self._hand_over(totals)
        self._whole_norm = torch.linalg.vector_norm(
            torch.stack(norms or [torch.zeros((), device=world.device)])
        ).float()

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        return self._whole_norm  # type: ignore[no-any-return]

    def _evaluated(self, function: Forward, data: Any) -> Any:
        with self._buffers.preserved():
            return super()._evaluated(function, data)

    # What a sharded strategy overrides

    def _send_ready(self) -> None:
        """Send the buckets that are complete. The backward pass goes on meanwhile."""
        self._exchange.send(self._exchange.ready)

    def _sit_out(self) -> None:
        """Take part in a round in which this process has no micro-batch."""
        self._end_round()

    def _end_round(self) -> None:
        self._exchange.end_backward()
        self._exchange.send(self._exchange.ready)

    def _hand_over(self, gradients: Mapping[str, Tensor]) -> None:
        """Put what this process needs of these whole gradients where the optimizers find it."""
        for name, gradient in gradients.items():
            self._parameters[name].grad = gradient


class ExactDdp(Exact):
    """For one process too."""

    def _wrap(self) -> None:
        super()._wrap()
        for parameter in self._parameters.values() if self._world.size > 1 else ():
            self._load(parameter, self._world.from_rank_zero(parameter))


def _without_collectives(function: Forward, data: Any) -> Any:
    def error(call: str) -> InputError:
        return InputError(
            f"{call} in a forward call, so its result follows the process count and train.exact cannot hold. "
            "Turn off that layer's syncing, or train.exact."
        )

    with collectives_refused(error):
        return function(data)
