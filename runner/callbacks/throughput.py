"""How fast a run goes, and where its time went."""

import resource
import sys
from typing import Any

import torch

from runner.backends.base import Backend
from runner.clock import Clock
from runner.events import Callback
from runner.loop import Loop
from runner.task import own_update

# Dense TFLOP/s as NVIDIA gives them, for bf16 or fp16, tf32 and fp32. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": (756, 378, 51),
    "H100 NVL": (835, 417, 60),
    "H200 NVL": (835, 417, 60),
    "H100": (989, 494, 67),
    "H200": (989, 494, 67),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "V100": (125, 15.7, 15.7),
}


class TimeAccount:
    """Wall time by phase over all launches. Steps after the last checkpoint of a killed launch count as lost."""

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
        self._kept_before = state["steps"]


class Throughput(Callback):
    def __init__(self, backend: Backend, loop: Loop, account: TimeAccount) -> None:
        self._backend, self._loop, self._account = backend, loop, account
        self._last = self._reading()
        self._peak = peak_flops(backend)
        self._flops_per_weight = 0.0

    def before_run(self, run: Any) -> None:
        if self._peak and not own_update(run.task):
            self._counter = run.on("before_step", self._count_flops)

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
            values["perf/mfu"] = self._flops_per_weight * weight / seconds / self._peak / self._backend.world.size
        values["perf/data_wait"] = waited / seconds
        values["perf/peak_memory_mb"] = peak_memory(self._backend.world.device) / 2**20
        values["perf/goodput"] = self._account.goodput()
        return {name: float(f"{value:.5g}") for name, value in values.items()}

    def _reading(self) -> tuple[float, ...]:
        progress, clock = self._loop.progress, self._account.clock
        return progress.step, progress.samples, progress.weight, clock.waited_for_data, clock.seconds("steps")

    def _count_flops(self, run: Any) -> None:
        """In a pass of its own, since counting changes which kernels run. Backward is taken as twice forward."""
        from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

        backend, batch = self._backend, self._loop.batch
        if not batch or not batch.weight:
            return
        self._counter.remove()
        own = batch.micro_batches[0] if batch.micro_batches else None
        if own or backend.needs_equal_passes:
            on_cpu = {
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(
                    q, k, v
                )
            }
            with (
                FlopCounterMode(display=False, custom_mapping=on_cpu) as counter,
                torch.no_grad(),
                backend.buffers.preserved(),
            ):
                backend.forward(backend.task, own.data if own else batch.filler)
            self._flops_per_weight = 3 * counter.get_total_flops() / own.weight if own else 0.0


def peak_flops(backend: Backend) -> float:
    """One device's peak, or 0 when it is not known."""
    config, device = backend.config, backend.world.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    column = {"tf32": 1, "fp32": 2}.get(config.train.precision, 0)
    return 1e12 * (config.log.peak_tflops or next((row[column] for key, row in _PEAKS.items() if key in name), 0))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
