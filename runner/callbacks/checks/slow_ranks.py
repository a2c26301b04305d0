"""Names a rank that is steadily slower than the rest."""

import socket
from statistics import median
from typing import NamedTuple

from runner.callbacks.checks.forward_timer import ForwardTimer
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder
from runner.trainer.run import Run

_FACTOR = 1.5  # of the other ranks' median
_LEAST_SHARE = 0.2  # of a step's time, so that noise in a small part of it is not reported
_WINDOWS = 3  # in a row


class _Pace(NamedTuple):
    """One rank's, in seconds per micro-batch, since some ranks get more of them than others."""

    host: str
    micro_batches: int
    waiting: float
    computing: float

    @property
    def seconds(self) -> float:
        return self.waiting + self.computing


class SlowRanks(Callback):
    """Compares the ranks' time for a micro-batch, once in `every` steps."""

    def __init__(self, every: int, engine: Engine, world: World, clock: Clock, folder: RunFolder) -> None:
        self._every = every
        self._world = world
        self._clock = clock
        self._folder = folder
        self._timer = ForwardTimer(world.device, with_backward=not engine.gradients.waits_in_backward)
        engine.observers.append(self._timer)
        self._waited = self._seconds = 0.0
        self._streaks: dict[int, int] = {}

    def before_run(self, run: Run) -> None:
        run.on("after_step", self._compare, every=self._every)

    def _compare(self, run: Run) -> None:
        waited, seconds = self._clock.waited_for_data, self._clock.seconds("steps")
        waiting, step_seconds = (waited - self._waited) / self._every, (seconds - self._seconds) / self._every
        self._waited, self._seconds = waited, seconds
        computing, count = self._timer.take_mean()
        micro_batches = max(1, round(count / self._every))
        own = (
            None
            if computing is None
            else _Pace(socket.gethostname(), micro_batches, waiting / micro_batches, computing)
        )
        busy = {rank: pace for rank, pace in enumerate(self._world.gather(own)) if pace}
        if run.is_main and len(busy) > 1:
            self._judge(busy, step_seconds, run.step)

    def _judge(self, paces: dict[int, _Pace], step_seconds: float, step: int) -> None:
        faster_half = sorted(paces.values(), key=lambda pace: pace.seconds)[: (len(paces) + 1) // 2]
        waiting, computing = (
            median(each.waiting for each in faster_half),
            median(each.computing for each in faster_half),
        )
        for rank, pace in paces.items():
            ratio, excess = (
                pace.seconds / (waiting + computing),
                (pace.seconds - waiting - computing) * pace.micro_batches,
            )
            is_slow = ratio > _FACTOR and excess > _LEAST_SHARE * step_seconds
            self._streaks[rank] = self._streaks.get(rank, 0) + 1 if is_slow else 0
            if self._streaks[rank] == _WINDOWS:
                cause = "waits for data" if pace.waiting - waiting > pace.computing - computing else "computes slowly"
                console.warn(f"Rank {rank} on {pace.host} takes {ratio:.1f} times as long as the others: it {cause}.")
                self._folder.record("slow_rank", step=step, rank=rank, host=pace.host, cause=cause)
