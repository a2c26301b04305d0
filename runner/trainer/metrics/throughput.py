"""How fast a run goes, and where its time went over all its launches."""

from typing import Any

import torch

from runner.data.batch import SyncedBatch
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.process import peak_memory
from runner.runtime.progress import Progress
from runner.trainer.metrics.flops import count_flops, peak_flops


class TimeAccount:
    """The seconds of each phase, over all launches. Steps after a killed launch's last checkpoint count as lost."""

    def __init__(self, clock: Clock, last_summary: dict[str, Any]) -> None:
        self.clock, self._earlier = clock, last_summary.get("seconds", {})
        self._kept_before = 0.0

    def seconds(self) -> dict[str, float]:
        earlier = self._earlier
        others = {
            phase: earlier.get(phase, 0) + self.clock.seconds(phase) for phase in ("validation", "saving", "startup")
        }
        lost = earlier.get("lost", 0) + max(0, earlier.get("steps", 0) - self._kept_before)
        return {"steps": self._kept_before + self.clock.seconds("steps"), "lost": lost, **others}

    def goodput(self) -> float:
        seconds = self.seconds()
        return seconds["steps"] / sum(seconds.values())

    def state_dict(self) -> dict[str, float]:
        return {"steps": self.seconds()["steps"]}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kept_before = state["steps"] - self.clock.seconds("steps")  # so that going back counts as lost


class Throughput:
    """The `perf/` metrics. `peak_tflops` is one device's peak; by default it is looked up for the `precision`."""

    def __init__(
        self, peak_tflops: float | None, precision: str, world: World, progress: Progress, account: TimeAccount
    ) -> None:
        self._world, self._progress, self.account = world, progress, account
        self._last = self._reading()
        self.peak = peak_flops(world.device, precision) if peak_tflops is None else 1e12 * peak_tflops
        self._flops_per_weight = 0.0

    def count_flops(self, engine: Engine, batch: SyncedBatch) -> None:
        """Learn from this batch what `perf/mfu` needs. Collective."""
        self._flops_per_weight = count_flops(engine, batch)

    def measure(self) -> dict[str, float]:
        """The values for a training line, over the time since the last one."""
        now = self._reading()
        steps, samples, weight, waited, seconds = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        if not steps:
            return {}
        values = {"perf/steps_per_second": steps / seconds, "perf/samples_per_second": samples / seconds}
        if weight != samples:
            values["perf/tokens_per_second"] = weight / seconds
        if self._flops_per_weight:
            values["perf/mfu"] = self._flops_per_weight * weight / seconds / self.peak / self._world.size
        values["perf/data_wait"] = waited / seconds
        device = self._world.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
        values["perf/peak_memory_mb"] = peak / 2**20
        values["perf/goodput"] = self.account.goodput()
        return {name: float(f"{value:.5g}") for name, value in values.items()}

    def _reading(self) -> tuple[float, ...]:
        progress, clock = self._progress, self.account.clock
        return progress.step, progress.samples, progress.weight, clock.waited_for_data, clock.seconds("steps")
