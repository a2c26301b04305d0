"""FSDP under `train.exact`: it gathers the weights, and leaves their gradients to the exchange."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.optim import Optimizer

from runner.checkpoint.shards import fill
from runner.distributed.gradients.exact.strategy import Exact
from runner.distributed.sharding.fsdp import Fsdp
from runner.distributed.sharding.windows import Place, step_shards
from runner.optim.stepping import GradGuard, StepDecision


class ExactFsdp(Exact, Fsdp):
    """Gathers and exchanges share the processes' one queue, so a bucket's turn is part of the itinerary.

    A process cannot stand in for a gradient that it has yet to compute. So at such a turn the processes tell each
    other how many buckets they have ready, and send those that all have.
    """

    _keeps_whole_gradients = False
    _training_pass = "exact"

    def _wrap(self) -> None:
        super()._wrap()
        self._units[-1].set_requires_gradient_sync(False)
        for group in self._groups:
            group.leave_graph_alone()
        self._places: dict[Tensor, Place] = {
            self._shards[name]: Place(self._start(each), each.numel()) for name, each in self._parameters.items()
        }

    def _policy(self, parameters: list[nn.Parameter], halved: set[nn.Parameter]) -> MixedPrecisionPolicy:
        self._root.saves_no_casts = not self._compiler.enabled
        return MixedPrecisionPolicy()

    def _before_reduce(self, index: int) -> None:
        """FSDP reduces nothing."""

    def _send_ready(self) -> None:
        self._itinerary.wait_for(("send", self._exchange.ready))
        self._send_agreed()

    def _stand_in(self, key: tuple[str, int]) -> None:
        if key[0] == "send":
            self._send_agreed()
        else:
            super()._stand_in(key)

    def _send_agreed(self) -> None:
        exchange = self._exchange
        behind = self._world.sum([index >= exchange.ready for index in range(len(exchange.buckets))])
        exchange.send(behind.count(0))

    def _sit_out(self) -> None:
        self._itinerary.begin(self._training_pass)
        super()._sit_out()

    def _end_round(self) -> None:
        self._exchange.end_backward()
        for group in self._groups:
            group.finish_backward()
        self._itinerary.end()
        super()._end_round()

    def _hand_over(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            shard, parameter = self._shards[name], self._parameters[name]
            shard.data = self._local(parameter)
            shard.grad = fill(torch.empty_like(shard), gradient, self._start(parameter))

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        shard: Any = next(self._shards[name] for name, each in self._parameters.items() if each is parameter)
        return None if shard.grad is None else self._whole(shard.grad, parameter)

    def _step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        decision = guard.decide(self._whole_norm)
        for optimizer in optimizers:
            if optimizer in self._whole_steps:
                self._whole_steps[optimizer].step(optimizer, decision)
            else:
                step_shards(optimizer, decision, self._places)
            optimizer.zero_grad()
        return decision
