"""How fast a run goes."""

import torch

from runner.backends.base import Backend
from runner.callbacks.time_account import TimeAccount
from runner.events import Callback
from runner.loop import Loop
from runner.memory import peak_memory
from runner.metrics.flops import count_flops, peak_flops
from runner.run import Run
from runner.task import own_update


class Throughput(Callback):
    def __init__(self, backend: Backend, loop: Loop, account: TimeAccount) -> None:
        self._backend, self._loop, self._account = backend, loop, account
        self._last = self._reading()
        stated, precision = backend.config.log.peak_tflops, backend.config.train.precision
        self._peak = peak_flops(backend.world.device, precision) if stated is None else 1e12 * stated
        self._flops_per_weight = 0.0

    def before_run(self, run: Run) -> None:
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
        device = self._backend.world.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
        values["perf/peak_memory_mb"] = peak / 2**20
        values["perf/goodput"] = self._account.goodput()
        return {name: float(f"{value:.5g}") for name, value in values.items()}

    def _reading(self) -> tuple[float, ...]:
        progress, clock = self._loop.progress, self._account.clock
        return progress.step, progress.samples, progress.weight, clock.waited_for_data, clock.seconds("steps")

    def _count_flops(self, run: Run) -> None:
        batch = self._loop.batch
        if not batch or not batch.weight:
            return
        self._counter.remove()
        if batch.micro_batches:
            micro = batch.micro_batches[0]
            data = self._backend.transfer.to_device(micro.data)
            self._flops_per_weight = count_flops(self._backend, data) / micro.weight
        elif self._backend.needs_equal_passes:
            count_flops(self._backend, batch.filler)
