"""Names a rank that is steadily slower than the rest."""

import socket
from collections.abc import Callable
from statistics import median
from typing import Any

from runner import console
from runner.backends.world import World
from runner.clock import Clock
from runner.events import Callback
from runner.metrics.pass_timer import PassTimer

_FACTOR = 1.5  # of the other ranks' median
_LEAST_SHARE = 0.2  # of a step's time, so that noise in a small part of it is not reported
_WINDOWS = 3  # in a row


class SlowRanks(Callback):
    def __init__(self, every: int, world: World, clock: Clock, timer: PassTimer, record: Callable[..., None]) -> None:
        self._every, self._world, self._clock, self._timer, self._record = every, world, clock, timer, record
        self._waited = self._seconds = 0.0
        self._streaks: dict[int, int] = {}

    def before_run(self, run: Any) -> None:
        run.on("after_step", self._compare, every=self._every)

    def _compare(self, run: Any) -> None:
        waited, seconds = self._clock.waited_for_data, self._clock.seconds("steps")
        data, step = (waited - self._waited) / self._every, (seconds - self._seconds) / self._every
        self._waited, self._seconds = waited, seconds
        one_pass = self._timer.take_mean()
        reports = self._world.gather((socket.gethostname(), data, one_pass, max(1, len(run.batch))))
        busy = {rank: report for rank, report in enumerate(reports) if report[2] is not None}
        if not run.is_main or len(busy) < 2:
            return
        # Per pass, since some ranks are dealt more micro-batches than others.
        times = {rank: (data / passes, one_pass or 0.0) for rank, (_, data, one_pass, passes) in busy.items()}
        faster_half = sorted(times.values(), key=sum)[: (len(times) + 1) // 2]
        usual_data, usual_pass = (median(column) for column in zip(*faster_half, strict=True))
        for rank, (own_data, own_pass) in times.items():
            ratio = (own_data + own_pass) / (usual_data + usual_pass)
            excess = (own_data + own_pass - usual_data - usual_pass) * busy[rank][3]
            is_slow = ratio > _FACTOR and excess > _LEAST_SHARE * step
            self._streaks[rank] = self._streaks.get(rank, 0) + 1 if is_slow else 0
            if self._streaks[rank] == _WINDOWS:
                cause = "waits for data" if own_data - usual_data > own_pass - usual_pass else "computes slowly"
                console.warn(
                    f"Rank {rank} on {busy[rank][0]} takes {ratio:.1f} times as long as the others: it {cause}."
                )
                self._record("slow_rank", step=run.step, rank=rank, host=busy[rank][0], cause=cause)
