"""SIGKILL at random moments, saves included. Every run must still end with the unbroken run's weights and losses.

The runs are exact, and each restart draws a process count and a strategy. With --strategy, they keep one layout.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import Dataset

from runner.config.writing import dump
from runner.runtime.run_folder import RunFolder, read_lines

_STEPS_PER_KILL = 8
_EXACT_STRATEGIES = ("ddp", "fsdp", "zero1", "zero2")


class Augmented(Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 103

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((64,), index % 10 / 10) + torch.randn(64) * np.random.rand(), index % 10


def model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(0.2), nn.Linear(512, 512), nn.Linear(512, 10)
    )


@dataclass
class Report:
    runs: int = 0
    runs_that_differ: int = 0
    kills: int = 0
    during_a_save: int = 0
    victims: Counter[str] = field(default_factory=Counter)
    strategies: Counter[str] = field(default_factory=Counter)  # of the launches that were killed
    layouts: Counter[tuple[int, str]] = field(default_factory=Counter)  # of the launches


def survive(folder: Path, kills: int, seed: int, strategy: str | None = None, kills_per_run: int = 10) -> Report:
    chance, report, config = random.Random(seed), Report(), folder / "chaos.yaml"
    settings = {
        "task": {"_target_": "runner.tasks.Supervised", "model": {"_target_": "benchmarks.chaos.model"}},
        "data": {
            "train": {"_target_": "benchmarks.chaos.Augmented"},
            "batch_size": 16,
            "micro_batch_size": 4,
            "workers": 1,
        },
        "train": {"steps": _STEPS_PER_KILL * (min(kills, kills_per_run) + 2), "deterministic": True, "device": "cpu"},
        "checkpoint": {"every_steps": 2},
        "log": {"every_steps": 1, "wandb": {"mode": "disabled"}},
        "import_paths": [str(Path(__file__).parents[1])],
    }
    config.write_text(dump(settings))

    def start(run: RunFolder, is_reference: bool = False) -> "subprocess.Popen[bytes]":
        drawn = (1, "ddp") if is_reference else (chance.randint(1, 3), chance.choice(_EXACT_STRATEGIES))
        processes, name = (2, strategy) if strategy else drawn
        report.layouts[processes, name] += not is_reference
        command = [sys.executable, "-m", "runner", "run", str(config), f"run_dir={run.path}", f"train.strategy={name}"]
        command += [f"--processes={processes}", "--max-restarts=1000" if strategy else "train.exact=true"]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    unbroken = RunFolder(folder / "unbroken")
    if start(unbroken, is_reference=True).wait():
        raise RuntimeError(f"the unbroken run of {config} failed")
    while report.kills < kills:
        run, starts = RunFolder(folder / f"run-{report.runs}"), 0
        launcher, goal = start(run), min(kills, report.kills + kills_per_run)
        while report.kills < goal and (starts := _await_progress(run, launcher, starts, chance)):
            if victim := _kill(launcher, whole=report.kills % 3 == 1, chance=chance):
                report.kills += 1
                report.victims[victim] += 1
                report.strategies[_last_layout(run)] += 1
                report.during_a_save += any(run.checkpoints.glob(".partial-*"))
                if victim == "launcher" or not strategy:  # else the launcher restarts its processes
                    launcher.wait()
                    launcher = start(run)
        report.runs += 1
        report.runs_that_differ += bool(launcher.wait()) or _outcome(run) != _outcome(unbroken)
    return report


def _last_layout(run: RunFolder) -> str:
    start = [line for line in read_lines(run.history) if line["event"] == "start"][-1]
    return str(start["strategy"]) if start["processes"] > 1 else "one process"


def _await_progress(run: RunFolder, launcher: "subprocess.Popen[bytes]", starts: int, chance: random.Random) -> int:
    """Wait for a new start, and then for a random while. Return how many starts there were, or 0 at the run's end."""
    goal = None
    while launcher.poll() is None:
        begun = [line for line in read_lines(run.history) if line["event"] == "start"]
        if goal is None and len(begun) > starts:
            goal = begun[-1]["step"] + chance.randrange(_STEPS_PER_KILL)
        if goal is not None and sum(1 for _ in read_lines(run.metrics)) >= goal:
            time.sleep(chance.uniform(0, 0.05))
            return len(begun)
        time.sleep(0.01)
    return 0


def _kill(launcher: "subprocess.Popen[bytes]", whole: bool, chance: random.Random) -> str | None:
    with contextlib.suppress(psutil.Error, IndexError):
        family = psutil.Process(launcher.pid).children(recursive=True)
        if not whole:
            chance.choice(family[0].children()).kill()
            return "rank"
        launcher.kill()
        launcher.wait()
        while any(_lives(process) for process in family):  # nothing that it started may outlive it
            time.sleep(0.05)
        return "launcher"
    return None


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _outcome(run: RunFolder) -> tuple[bytes, list[tuple[int, float]]]:
    losses = [(line["step"], line["train/loss"]) for line in read_lines(run.metrics)]
    return (run.path / "model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--strategy", help="keep this one, on two processes, without train.exact")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = survive(Path(folder), options.kills, seed=0, strategy=options.strategy)
    print("Launches:", ", ".join(f"{count} of {name} on {on}" for (on, name), count in sorted(report.layouts.items())))
    print(f"{report.kills} kills ({dict(report.victims)}), {report.during_a_save} of them during a save")
    print(f"The killed launches were of {dict(report.strategies)}")
    print(f"{report.runs - report.runs_that_differ} of {report.runs} runs ended bit-identical to the unbroken run")
    sys.exit(report.runs_that_differ > 0)


if __name__ == "__main__":
    main()
