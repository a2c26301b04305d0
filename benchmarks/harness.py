"""Workloads, and timing contenders on them in interleaved rounds."""

import contextlib
import gc
import io
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset, default_collate

from runner.data.nested import map_leaves
from runner.recipes import gpt
from runner.runtime import bundled

DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if torch.cuda.is_available() else torch.device("cpu")
)
LOG_EVERY = 10
Tick = Callable[[], None]


@dataclass(frozen=True)
class Workload:
    task: Callable[[], nn.Module]
    data: Any
    batch_size: int
    steps: int
    micro_batch_size: int | None = None
    lr: float = 3e-3
    bf16: bool = False
    compile: bool = False

    @property
    def warmup(self) -> int:
        return max(3, self.steps // 10)


Contender = Callable[[Workload, nn.Module, Tick], None]  # trains the task, and ticks after each step


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])


class PythonDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


def mlp(dataset: Callable[..., Any] = TensorDataset, steps: int = 500) -> Workload:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128 * steps, 64, generator=generator)
    scores = x[:, :10] + 0.3 * torch.randn(len(x), 10, generator=generator)
    return Workload(Mlp, dataset(x, scores.argmax(1)), 128, steps)


def small_gpt(**changes: Any) -> Workload:
    """The bundled `gpt`."""
    settings = {"batch_size": 32, "steps": 16, "micro_batch_size": 16, "lr": 1e-3} | changes
    return Workload(
        lambda: gpt.LanguageModel(gpt.GPT(64, 128, 4, 4), sample_bytes=0), gpt.corpus("train", 64), **settings
    )


def to_device(batch: Any) -> Any:
    if DEVICE.type == "cpu":
        return batch
    return map_leaves(lambda leaf: leaf.pin_memory().to(DEVICE, non_blocking=True) if leaf.is_cpu else leaf, batch)


class _Terminal(io.StringIO):
    """So that every contender draws its progress bar."""

    def isatty(self) -> bool:
        return True


def measure(workload: Workload, contender: Contender) -> tuple[float, float]:
    """Seconds per step after the warm-up, and the trained task's loss."""
    torch.manual_seed(0)
    task, times = workload.task(), []

    def tick() -> None:
        if DEVICE.type == "cuda" and len(times) + 1 in (workload.warmup, workload.steps):
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    gc.collect()
    with contextlib.redirect_stdout(_Terminal()), contextlib.redirect_stderr(_Terminal()):
        contender(workload, task, tick)
    if len(times) != workload.steps:
        raise RuntimeError(f"{contender} took {len(times)} steps, not {workload.steps}")
    count = min(256, 2 * (workload.micro_batch_size or workload.batch_size))
    sample = default_collate([workload.data[8 * index] for index in range(count)])
    with torch.no_grad():
        loss = float(task.to(DEVICE)(to_device(sample)))
    return (times[-1] - times[workload.warmup - 1]) / (workload.steps - workload.warmup), loss


def compare(title: str, workload: Workload, contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Print and return each contender's time over the first's: the median of the ratios within a round."""
    names, results = list(contenders), []
    for number in range(rounds):
        results.append({name: measure(workload, contenders[name]) for name in names[:: -1 if number % 2 else 1]})
    ratios = {name: [each[name][0] / each[names[0]][0] for each in results] for name in names}
    losses = {name: results[-1][name][1] for name in names}
    rows = []
    for name in names:
        low, middle, high = statistics.quantiles(ratios[name], n=4, method="inclusive")
        milliseconds = 1000 * statistics.median(each[name][0] for each in results)
        rows.append([name, f"{milliseconds:.3f}", f"{middle:.3f}", f"{low:.2f} to {high:.2f}", f"{losses[name]:.3f}"])
    if os.environ.get("RANK", "0") == "0":
        print_table(title, ["Contender", "ms per step", "Ratio", "Quartiles", "Loss"], rows)
    if unlike := [name for name in names if abs(losses[name] / losses[names[0]] - 1) > 0.15]:
        raise RuntimeError(f"{', '.join(unlike)} did not learn what {names[0]} learned")
    return {name: statistics.median(ratios[name]) for name in names}


def print_table(title: str, columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    print(f"{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n", flush=True)


def accelerate(processes: int, *arguments: str) -> list[str]:
    flags = [
        f"--config_file={bundled.folder('launch')}/ddp.yaml",
        f"--num_processes={processes}",
        "--main_process_port=0",
    ]
    return [sys.executable, "-m", "accelerate.commands.launch", *flags, *arguments]


def output_of(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
