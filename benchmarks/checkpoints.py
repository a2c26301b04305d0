"""How long a save of 1 GB stalls training, against `torch.save` with fsync, and how much more memory it takes."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from benchmarks.harness import DEVICE, print_table

WIDTH, LAYERS, SAVES = 2048, 21, 5


class Stopwatch(runner.Callback):
    """Each round lets the last save end, times `torch.save` of the same state, and then has Lockstep save."""

    def __init__(self) -> None:
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self.before = self.peak = 0
        self._began = 0.0

    def after_step(self, run: Any) -> None:
        if run.step % 2 == 0:
            while any(thread.name == "lockstep-save" for thread in threading.enumerate()):
                time.sleep(0.05)
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            with Path(run.run_dir, "plain.pt").open("wb") as file:
                torch.save([run.task.state_dict(), run.optimizers["main"].state_dict()], file)
                file.flush()
                os.fsync(file.fileno())
            self.theirs.append(time.perf_counter() - start)
            Path(file.name).unlink()

    def before_save(self, run: Any) -> None:
        self.before = self.before or psutil.Process().memory_info().rss
        self._began = time.perf_counter()

    def before_step(self, run: Any) -> None:
        if self._began:
            self.ours.append(time.perf_counter() - self._began)
            self._began = 0.0

    def watch_memory(self) -> None:
        while True:
            if self._began:
                self.peak = max(self.peak, psutil.Process().memory_info().rss)
            time.sleep(0.005)


def measure(background: bool, width: int = WIDTH) -> dict[str, float]:
    """Print the table, and return its figures."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    data, watch = TensorDataset(torch.randn(64, width), torch.randn(64, width)), Stopwatch()
    threading.Thread(target=watch.watch_memory, daemon=True).start()
    with (
        tempfile.TemporaryDirectory(dir=".", prefix=".checkpoints-") as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        config = {
            "run_dir": folder,
            "data": {"batch_size": 2},
            "train": {"steps": 2 * SAVES + 1},
            "checkpoint": {"every_steps": 2, "keep": 1, "keep_best": 0, "background": background},
            "log": {"wandb": {"mode": "disabled"}},
        }
        runner.fit(config, task=runner.tasks.Supervised(model, "mse"), train=data, callbacks=[watch])
    theirs, later = statistics.median(watch.theirs), statistics.median(watch.ours[1:])
    state_mb = 12 * sum(each.numel() for each in model.parameters()) / 2**20
    rows = [
        ["State", f"{state_mb:.0f} MB"],
        ["`torch.save` and fsync", f"{theirs:.2f} s"],
        ["Stall of the first save", f"{watch.ours[0]:.2f} s ({watch.ours[0] / theirs:.2f} of it)"],
        ["Stall of later saves", f"{later:.2f} s ({later / theirs:.2f} of it)"],
        ["Most memory beyond that before the first save", f"{(watch.peak - watch.before) / 2**20:.0f} MB"],
    ]
    print_table(f"checkpoint.background={background}", ["What", "Measured"], rows)
    return {"state_mb": state_mb, "torch_save_seconds": theirs, "first_stall": watch.ours[0], "later_stall": later}


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1] == "true")
    else:
        # Else glibc keeps freed gradients at some saves and not at others, which would count as a save's memory.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
        for setting in ("true", "false"):
            subprocess.run([sys.executable, "-m", "benchmarks.checkpoints", setting], check=True)
