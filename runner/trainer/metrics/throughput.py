"""How fast a run goes, and where its time went over all its launches."""

from typing import Any, NamedTuple

import torch

from runner.data.batch import SyncedBatch
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.process import peak_memory
from runner.runtime.progress import Progress
from runner.trainer.metrics.flops import count_flops, peak_flops


class TimeAccount:
    """The seconds of each phase, over all launches. Steps after a killed launch's last checkpoint count as lost.

    Args:
        clock: Times this launch.
        last_summary: The run's summary as the last launch left it, which has the earlier launches' seconds.
    """

    def __init__(self, clock: Clock, last_summary: dict[str, Any]) -> None:
        self.clock = clock
        self._earlier = last_summary.get("seconds", {})
        self._kept_before = 0.0  # what is added to this launch's seconds of steps, to give those behind the weights

    def seconds(self) -> dict[str, float]:
        """Return the seconds of all launches by phase, with those of steps that were done in vain under "lost"."""
        earlier = self._earlier
        newly_lost = max(0, earlier.get("steps", 0) - self._kept_before)
        seconds = {
            "steps": self._kept_before + self.clock.seconds("steps"),
            "lost": earlier.get("lost", 0) + newly_lost,
        }
        for phase in ("validation", "saving", "startup"):
            seconds[phase] = earlier.get(phase, 0) + self.clock.seconds(phase)
        return seconds

    def goodput(self) -> float:
        """Return the share of all that time which went into steps that were kept."""
        seconds = self.seconds()
        return seconds["steps"] / sum(seconds.values())

    def state_dict(self) -> dict[str, float]:
        return {"steps": self.seconds()["steps"]}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kept_before = state["steps"] - self.clock.seconds("steps")  # so that going back counts as lost


class _Counters(NamedTuple):
    """The run's counters at one moment."""

    steps: int
    samples: int
    weight: float
    seconds_waiting: float  # for data
    seconds_in_steps: float


class Throughput:
    """Measures the `perf/` values of the training lines.

    Args:
        peak_tflops: One device's peak. If it is None, it is looked up for the `precision`.
        precision: The config's `train.precision`.
        world: The processes.
        progress: Counts the steps, the samples and their weight.
        account: Has the run's times.
    """

    def __init__(
        self, peak_tflops: float | None, precision: str, world: World, progress: Progress, account: TimeAccount
    ) -> None:
        self.account = account
        self._world = world
        self._progress = progress
        self._last = self._read_counters()
        self._flops_per_weight = 0.0
        if peak_tflops is None:
            self.peak = peak_flops(world.device, precision)
        else:
            self.peak = 1e12 * peak_tflops

    def count_flops(self, engine: Engine, batch: SyncedBatch) -> None:
        """Learn from this batch what `perf/mfu` needs. Collective."""
        self._flops_per_weight = count_flops(engine, batch, self._world)

    def measure(self) -> dict[str, float]:
        """Return the values for a training line, over the time since the last one."""
        last = self._last
        current = self._read_counters()
        self._last = current
        steps = current.steps - last.steps
        if not steps:
            return {}
        samples = current.samples - last.samples
        weight = current.weight - last.weight
        seconds = current.seconds_in_steps - last.seconds_in_steps

        values = {"perf/steps_per_second": steps / seconds, "perf/samples_per_second": samples / seconds}
        if weight != samples:
            values["perf/tokens_per_second"] = weight / seconds
        if self._flops_per_weight:
            flops_per_second = self._flops_per_weight * weight / seconds
            values["perf/mfu"] = flops_per_second / self.peak / self._world.size
        values["perf/data_wait"] = (current.seconds_waiting - last.seconds_waiting) / seconds
        values["perf/peak_memory_mb"] = self._peak_memory_bytes() / 2**20
        values["perf/goodput"] = self.account.goodput()
        return {name: float(f"{value:.5g}") for name, value in values.items()}

    def _read_counters(self) -> _Counters:
        progress = self._progress
        clock = self.account.clock
        return _Counters(
            steps=progress.step,
            samples=progress.samples,
            weight=progress.weight,
            seconds_waiting=clock.waited_for_data,
            seconds_in_steps=clock.seconds("steps"),
        )

    def _peak_memory_bytes(self) -> float:
        device = self._world.device
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        return peak_memory()
