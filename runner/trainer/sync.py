"""The one small collective before each batch: its total weight, a digest of its data, and any process's requests."""

from enum import Enum, auto

from runner.data.agreement import Agreement
from runner.data.batch import Batch, SyncedBatch
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.stopping import StopRequests


class Request(Enum):
    """What one process may ask all of them to do."""

    INTERRUPT = auto()  # save, and end as interrupted
    SIGNAL = auto()  # the same, but not by the wish of the run or its user: a SLURM job is then requeued
    FINISH = auto()  # end as finished, here
    SAVE = auto()
    WRITTEN = auto()  # the background save has ended, so its result can be collected


class Interrupted(Exception):
    """The processes have agreed to stop. It is raised on all of them, at the same place."""


class AgreedError(InputError):
    """A mistake that all processes find at the same place, between two steps. So the run can still be saved."""


class StepSync:
    """Turns one process's request into something that all of them know, and so act on at the same step."""

    def __init__(self, world: World, stop_requests: StopRequests) -> None:
        self._world, self._stop_requests = world, stop_requests
        self._requested: set[Request] = set()
        self._agreed: set[Request] = set()
        self._agreement = Agreement()
        self.signalled = False  # whether a signal interrupted the run

    def request(self, request: Request) -> None:
        """Any one process may call it, from any thread. All of them know after the next sync."""
        self._requested.add(request)

    def consume(self, request: Request) -> bool:
        """Whether a sync has brought this request since it was last consumed."""
        if not self._agreed or request not in self._agreed:
            return False
        self._agreed.remove(request)
        return True

    def cancel(self, request: Request) -> None:
        """Drop a request that has been met another way. Every process must."""
        self._requested.discard(request)
        self._agreed.discard(request)

    def sync(self) -> None:
        """Share the requests so far. Collective."""
        self._sum_with_requests([])

    def sync_batch(self, batch: Batch) -> SyncedBatch:
        """Share the requests so far and what each process has of the batch, and compare their data. Collective."""
        own, reading = batch.micro_batches, batch.reading
        digest = self._agreement.digest(reading) if reading else 0
        # In halves and with their squares, which stay exact. Only equal numbers have no variance, and all see that.
        low, high = digest & 0xFFFF, digest >> 16
        weights = [micro.weight for micro in own]
        weight, may_round, idle, main_is_busy, lows, highs, squares = self._sum_with_requests(
            [
                sum(weights),
                self._world.exact and any(each % 1 for each in weights),
                not own,
                bool(own) and self._world.is_main,
                low,
                high,
                low**2 + high**2,
            ]
        )
        if reading and self._world.size * int(squares) != int(lows) ** 2 + int(highs) ** 2:
            self._agreement.judge(self._world.gather(self._agreement.evidence(reading)))
        if reading and reading.error:
            raise InputError(reading.error)
        return SyncedBatch(batch, self._world.total(weights) if may_round else weight, idle > 0, main_is_busy > 0)

    def raise_if_interrupted(self) -> None:
        """Raise `Interrupted` if the last sync brought a stop request."""
        self.signalled = self.consume(Request.SIGNAL)
        if self.signalled or self.consume(Request.INTERRUPT):
            raise Interrupted

    def _sum_with_requests(self, values: list[float]) -> list[float]:
        if reason := self._stop_requests.pending():
            self._requested.add(Request.SIGNAL if reason == "signal" else Request.INTERRUPT)
        requested = self._requested.copy()
        self._requested -= requested
        if self._world.size > 1:
            totals = self._world.sum([*values, *(request in requested for request in Request)])
            values, counts = totals[: len(values)], totals[len(values) :]
            requested = {request for request, count in zip(Request, counts, strict=True) if count}
        self._agreed |= requested
        return values
