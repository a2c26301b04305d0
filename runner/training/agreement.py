"""The one small collective of a step: the batch's total weight, and whatever any process has asked for."""

from enum import Enum, auto

from runner.backends.base import Backend
from runner.data.batch import Batch
from runner.data.nested import copied, moved
from runner.progress import Progress
from runner.stopping import StopRequests


class Request(Enum):
    INTERRUPT = auto()  # save, and end as interrupted
    SIGNAL = auto()  # the same, but not by the wish of the run or its user: a SLURM job is then requeued
    FINISH = auto()  # end as finished, here
    SAVE = auto()
    WRITTEN = auto()  # the background save has ended


class Interrupted(Exception):
    """The processes have agreed to stop. It is raised on all of them, at the same place."""


class Agreement:
    def __init__(self, backend: Backend, progress: Progress, requests: StopRequests) -> None:
        self._backend, self._world, self._progress, self._requests = backend, backend.world, progress, requests
        self._asked: set[Request] = set()
        self._agreed: set[Request] = set()
        self.signalled = False

    def ask(self, request: Request) -> None:
        """Any one process may ask. All of them know by the next batch."""
        self._asked.add(request)

    def take(self, request: Request) -> bool:
        """Whether it was agreed, which only this call will be told."""
        if not self._agreed or request not in self._agreed:
            return False
        self._agreed.remove(request)
        return True

    def forget(self, request: Request) -> None:
        self._asked.discard(request)
        self._agreed.discard(request)

    def reach(self, batch: Batch | None = None) -> None:
        """Agree on the requests so far and, given a batch, on its weight. A stop is raised only before a batch."""
        if reason := self._requests.pending():
            self._asked.add(Request.SIGNAL if reason == "signal" else Request.INTERRUPT)
        own = batch.micro_batches if batch else []
        weight, idle, asked = sum([micro.weight for micro in own]), not own, self._asked.copy()
        self._asked -= asked
        main_is_busy = bool(own) and self._world.is_main
        if self._world.size > 1:
            flags = [idle, main_is_busy, *(request in asked for request in Request)]
            weight, *counts = self._world.sum([weight, *flags])
            idle, main_is_busy = counts[0] > 0, counts[1] > 0
            asked = {request for request, count in zip(Request, counts[2:], strict=True) if count}
        self._agreed |= asked
        if self.take(Request.FINISH):
            self._progress.stopped_early = True
        if batch:
            self.signalled = self.take(Request.SIGNAL)
            if self.signalled or self.take(Request.INTERRUPT):
                raise Interrupted
            batch.weight = weight
            if self._backend.needs_equal_passes and weight:
                self._provide_filler(batch, idle, main_is_busy)

    def _provide_filler(self, batch: Batch, any_idle: bool, main_is_busy: bool) -> None:
        own = batch.micro_batches[0].data if batch.micro_batches else None
        if any_idle:
            donor = 0 if main_is_busy else self._world.gather(bool(batch.micro_batches)).index(True)
            gift = self._world.broadcast(moved(copied(own), "cpu") if self._world.rank == donor else None, donor)
            own = own if batch.micro_batches else gift
        if len(batch.micro_batches) < batch.rounds:
            batch.filler = self._backend.transfer.to_device(copied(own))
