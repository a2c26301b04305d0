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

_SLOW_RATIO = 1.5  # a slow rank takes more than so many times the median of the faster half
_LEAST_SHARE = 0.2  # of a step's time that it must lose, so that noise in a small part of the step is not reported
_SLOW_IN_A_ROW = 3  # comparisons that must find it slow before it is reported


class _Pace(NamedTuple):
    """One rank's speed. Times are in seconds per micro-batch, since some ranks get more of them than others."""

    host: str
    micro_batches: int  # in a step
    waiting: float  # for data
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
        self._waited_before = 0.0  # the clock's totals at the last comparison
        self._stepped_before = 0.0
        self._streaks: dict[int, int] = {}  # by rank: how many comparisons in a row have found it slow

    def before_run(self, run: Run) -> None:
        run.on("after_step", self._compare, every=self._every, is_builtin=True)

    def _compare(self, run: Run) -> None:
        """Gather each rank's pace since the last comparison, and let rank zero judge them. Collective."""
        waited = self._clock.waited_for_data
        stepped = self._clock.seconds("steps")
        waiting_per_step = (waited - self._waited_before) / self._every
        step_seconds = (stepped - self._stepped_before) / self._every
        self._waited_before = waited
        self._stepped_before = stepped

        gathered = self._world.gather(self._take_pace(waiting_per_step))
        paces = {rank: pace for rank, pace in enumerate(gathered) if pace is not None}
        if run.is_main and len(paces) > 1:
            self._report_slow_ranks(paces, step_seconds, run.step)

    def _take_pace(self, waiting_per_step: float) -> _Pace | None:
        """Return this rank's pace since the last call, or None if no micro-batch was timed."""
        computing, count = self._timer.take_mean()
        if computing is None:
            return None
        micro_batches = max(1, round(count / self._every))
        return _Pace(socket.gethostname(), micro_batches, waiting_per_step / micro_batches, computing)

    def _report_slow_ranks(self, paces: dict[int, _Pace], step_seconds: float, step: int) -> None:
        fastest_first = sorted(paces.values(), key=lambda pace: pace.seconds)
        faster_half = fastest_first[: (len(paces) + 1) // 2]
        usual_waiting = median(pace.waiting for pace in faster_half)
        usual_computing = median(pace.computing for pace in faster_half)
        usual_seconds = usual_waiting + usual_computing

        for rank, pace in paces.items():
            ratio = pace.seconds / usual_seconds
            lost_per_step = (pace.seconds - usual_seconds) * pace.micro_batches
            if ratio > _SLOW_RATIO and lost_per_step > _LEAST_SHARE * step_seconds:
                self._streaks[rank] = self._streaks.get(rank, 0) + 1
            else:
                self._streaks[rank] = 0
            if self._streaks[rank] != _SLOW_IN_A_ROW:
                continue

            if pace.waiting - usual_waiting > pace.computing - usual_computing:
                cause = "waits for data"
            else:
                cause = "computes slowly"
            console.warn(f"Rank {rank} on {pace.host} takes {ratio:.1f} times as long as the others: it {cause}.")
            self._folder.record("slow_rank", step=step, rank=rank, host=pace.host, cause=cause)
