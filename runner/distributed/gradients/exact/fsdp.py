"""The exact sum beside FSDP, which then gathers the weights and leaves their gradients alone."""

from contextlib import ExitStack
from typing import Any

from runner.distributed.gradients.exact.exact_sum import ExactSum
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.fsdp import Fsdp
from runner.distributed.world import World


class ExactFsdpSum(ExactSum):
    """Gathers and exchanges share the processes' one queue, so sending a bucket is part of FSDP's itinerary.

    A process cannot stand in for a gradient that it has yet to compute. So when it is time to send, the processes
    tell each other how many buckets they have ready, and send those that all have.
    """

    def __init__(self, model: PreparedModel, fsdp: Fsdp, world: World, undo: ExitStack) -> None:
        super().__init__(model, fsdp, world, undo, shards_gradients=True)
        self._fsdp = fsdp
        fsdp.root_unit.set_requires_gradient_sync(False)
        for group in fsdp.groups:
            group.leave_graph_alone()
        fsdp.stand_ins["send"] = lambda _: self._send_agreed()

    def forward(self, function: Forward, data: Any) -> Any:
        self._fsdp.itinerary.begin("exact")
        return super().forward(function, data)

    def join_idle_round(self) -> None:
        self._fsdp.itinerary.begin("exact")
        super().join_idle_round()

    def _send_ready(self) -> None:
        self._fsdp.itinerary.wait_for(("send", self._exchange.ready))
        self._send_agreed()

    def _send_agreed(self) -> None:
        exchange = self._exchange
        processes_behind = self._world.sum([index >= exchange.ready for index in range(len(exchange.buckets))])
        exchange.send(processes_behind.count(0))

    def _end_round(self) -> None:
        self._exchange.end_backward()
        for group in self._fsdp.groups:
            group.finish_backward()
        self._fsdp.itinerary.end()
        super()._end_round()
