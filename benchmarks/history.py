"""Room and time for a run with a mirror and many milestones: they must grow in line with its steps."""

import contextlib
import io
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import runner
from benchmarks.harness import print_table
from runner.cli.commands.rewind import rewind

USUAL_STEPS = 300  # each of them an epoch, so logged, validated and kept as a milestone
DATA = TensorDataset(torch.ones(8, 4), torch.zeros(8).long())


def fit(name: str, steps: int, *overrides: str) -> None:
    config = {
        "name": name,
        "data": {"batch_size": 8},
        "train": {"steps": steps},
        "schedule": {"name": "constant"},
        "checkpoint": {"keep_every_steps": 1, "mirror": f"far/{name}"},
        "log": {"every_steps": 1, "peak_tflops": 0, "wandb": {"mode": "disabled"}},
    }
    task = runner.tasks.Supervised(torch.nn.Linear(4, 2))
    runner.fit(config, overrides=overrides, task=task, train=DATA, val=DATA)


def measure(steps: int) -> dict[str, tuple[float, float]]:
    """Return each operation's seconds, and the megabytes that the folder and the mirror then hold."""

    def go_back() -> None:
        rewind(Path("runs/run"), "1")
        fit("run", 2)

    def restore() -> None:
        shutil.rmtree("runs/run")
        fit("run", steps + 2)

    operations: dict[str, Callable[[], None]] = {
        "Train": lambda: fit("run", steps),
        "Branch from the last step": lambda: fit(
            "branch", steps + 1, f"train.resume=runs/run/checkpoints/step-{steps:08}"
        ),
        "Rewind to step 1, and launch": go_back,
        "Undo that": lambda: fit("run", steps + 1, f"train.resume=runs/run/checkpoints/set-aside-step-{steps:08}"),
        "Purge the folder, and launch": restore,
    }
    results = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(io.StringIO()):
        fit("warm-up", 2)
        for name, operation in operations.items():
            start = time.perf_counter()
            operation()
            seconds = time.perf_counter() - start
            results[name] = seconds, sum(path.stat().st_size for path in Path().rglob("*") if path.is_file()) / 1e6
    return results


def main() -> None:
    usual = measure(USUAL_STEPS)
    tenfold = measure(10 * USUAL_STEPS)
    rows = []
    for name, (seconds, size) in usual.items():
        more_seconds, more_size = tenfold[name]
        times = [f"{seconds:.2f} s", f"{more_seconds / seconds:.1f}"]
        rows.append([name, *times, f"{size:.1f} MB", f"{more_size / size:.1f}"])
    print_table("History", ["Operation", "Time", "At ten times the steps", "Room", "At ten times the steps"], rows)


if __name__ == "__main__":
    main()
