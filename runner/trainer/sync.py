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
    REWEIGH = auto()  # add up the batch's weight again after `before_step`


class Interrupted(Exception):
    """The processes have agreed to stop. It is raised on all of them, at the same place."""


class AgreedError(InputError):
    """A mistake that all processes find at the same place, between two steps. So the run can still be saved."""


class StepSync:
    """Turns one process's request into something that all of them know, and so act on at the same step."""

    def __init__(self, world: World, stop_requests: StopRequests) -> None:
        self._world = world
        self._stop_requests = stop_requests
        self._requested: set[Request] = set()  # by this process, since the last sync
        self._agreed: set[Request] = set()  # by any process, and not yet consumed
        self._agreement = Agreement()
        self.signalled = False  # whether a signal interrupted the run

    def request(self, request: Request) -> None:
        """Ask for something, from any one process and any thread. All processes know of it after the next sync."""
        self._requested.add(request)

    def consume(self, request: Request) -> bool:
        """Return whether a sync has brought this request since it was last consumed."""
        if not self._agreed or request not in self._agreed:  # the first test spares the hash of an enum
            return False
        self._agreed.remove(request)
        return True

    def is_pending(self, request: Request) -> bool:
        """Return whether this process knows of such a request, of its own or brought by a sync."""
        return bool(self._requested or self._agreed) and (request in self._requested or request in self._agreed)

    def cancel(self, request: Request) -> None:
        """Drop a request that has been met another way. Every process must do so."""
        self._requested.discard(request)
        self._agreed.discard(request)

    def raise_if_interrupted(self) -> None:
        """Raise `Interrupted` if the last sync brought a stop request."""
        self.signalled = self.consume(Request.SIGNAL)
        if self.signalled or self.consume(Request.INTERRUPT):
            raise Interrupted

    def sync(self) -> None:
        """Share the requests so far. Collective."""
        self._sum_with_requests([])

    def sync_batch(self, batch: Batch) -> SyncedBatch:
        """Share the requests so far and each process's weight, and compare what they read of a stream. Collective."""
        reading = batch.reading
        digest = self._agreement.digest(reading) if reading else 0
        # The digests are equal if their variance is zero. Halves keep the sum of their squares exact in a float.
        low = digest & 0xFFFF
        high = digest >> 16
        *weight_sums, lows, highs, squares = self._sum_with_requests(
            [*self._weight_terms(batch), low, high, low**2 + high**2]
        )
        if reading:
            if self._world.size * int(squares) != int(lows) ** 2 + int(highs) ** 2:
                self._agreement.judge(self._world.gather(self._agreement.evidence(reading)))
            if reading.error:
                raise InputError(reading.error)
        return self._synced(batch, weight_sums)

    def sync_weights(self, batch: Batch) -> SyncedBatch:
        """Share only each process's weight, for a batch that has changed since `sync_batch`. Collective."""
        return self._synced(batch, self._world.sum(self._weight_terms(batch)))

    def _weights(self, batch: Batch) -> list[float]:
        """Return the weights of this process's micro-batches, unless another process counts those."""
        return [micro.weight for micro in batch.micro_batches] if self._world.leads_team else []

    def _weight_terms(self, batch: Batch) -> list[float]:
        weights = self._weights(batch)
        order_matters = self._world.exact and any(weight % 1 for weight in weights)  # whole numbers add exactly
        is_idle = not batch.micro_batches
        main_is_busy = self._world.is_main and not is_idle
        return [sum(weights), order_matters, is_idle, main_is_busy, len(weights), bool(batch.trial)]

    def _synced(self, batch: Batch, weight_sums: list[float]) -> SyncedBatch:
        weight, order_matters, idle_processes, main_is_busy, count, trials = weight_sums
        if order_matters:
            weight = self._world.total(self._weights(batch))
        return SyncedBatch(batch, weight, idle_processes > 0, main_is_busy > 0, int(count), trials > 0)

    def _sum_with_requests(self, values: list[float]) -> list[float]:
        """Return the sums of `values` over the processes. The requests travel in the same collective."""
        reason = self._stop_requests.pending()
        if reason:
            self._requested.add(Request.SIGNAL if reason == "signal" else Request.INTERRUPT)
        requested = self._requested.copy()  # another thread may add to them meanwhile
        self._requested -= requested
        if self._world.size == 1:
            self._agreed |= requested
            return values
        totals = self._world.sum([*values, *(request in requested for request in Request)])
        counts = totals[len(values) :]
        self._agreed.update(request for request, count in zip(Request, counts, strict=True) if count)
        return totals[: len(values)]
