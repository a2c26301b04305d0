"""What must not grow: memory with the steps, and a process's work with the dataset, the ranks or the step."""

import contextlib
import io
import itertools
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

import runner
from benchmarks.harness import print_table
from runner.data.batch import BatchSplitter
from runner.data.fetch import fetcher_for
from runner.data.samplers import IndexSampler
from runner.runtime.progress import Cursor


class Billion(Dataset[tuple[torch.Tensor, int]]):
    row = torch.ones(4)

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.row, index % 2


def fit(folder: str, data: Any, steps: int, *callbacks: Any) -> None:
    config = {
        "run_dir": folder,
        "data": {"batch_size": 8},
        "train": {"steps": steps},
        "log": {"wandb": {"mode": "disabled"}},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner.fit(config, task=runner.tasks.Supervised(torch.nn.Linear(4, 2)), train=data, callbacks=callbacks)


def memory_over_steps() -> list[list[object]]:
    rows: list[list[object]] = []

    def note(run: runner.Run) -> None:
        rows.append([f"Resident memory at step {run.step:,}", f"{psutil.Process().memory_info().rss / 2**20:.1f} MB"])

    with tempfile.TemporaryDirectory() as folder:
        data = TensorDataset(torch.randn(40_000, 4), torch.randint(2, (40_000,)))
        fit(
            folder,
            data,
            100_000,
            runner.on("after_step", note, when=lambda _, count: count in (20_000, 60_000, 100_000)),
        )
    return rows


def batches(ranks: int, cursor: Cursor) -> Any:
    """What the last of so many ranks does to get its 64 samples of each batch."""
    order = IndexSampler(
        name="data",
        seed=0,
        splitter=BatchSplitter(32, ranks - 1, ranks),
        batch_size=64 * ranks,
        length=10**9,
        shuffle=True,
    )
    return map(fetcher_for(Billion(), 0, default_collate).__getitem__, order.batches(cursor))


def timed(ranks: int, steps: int) -> float:
    start = time.perf_counter()
    for _ in itertools.islice(batches(ranks, Cursor()), steps):
        pass
    return (time.perf_counter() - start) / steps


def seconds_to_resume(step: int) -> float:
    """The run is moved to `step` by setting its counters, since only they differ from step 10's."""

    def jump(run: Any) -> None:
        progress = run._trainer.state.progress
        progress.step, progress.cursor = step, Cursor(0, 8 * step)
        run.interrupt()

    with tempfile.TemporaryDirectory() as folder:
        fit(folder, Billion(), 2_000_000, runner.on("after_step", jump, once=10))
        with Path(folder, "metrics.jsonl").open("a") as file:
            file.write('{"step": 10, "train/loss": 1.0}\n' * (step // 10))
        start, ends = time.perf_counter(), []
        fit(
            folder,
            Billion(),
            2_000_000,
            runner.on("after_step", lambda run: (ends.append(time.perf_counter()), run.interrupt())),
        )
    return ends[0] - start


def main() -> None:
    rows = memory_over_steps()
    rows.append(["First batch of a billion samples", f"{1000 * timed(8, 1):.1f} ms"])
    tracemalloc.start()
    timed(8, 1000)
    rows.append(["Peak memory of shuffling them", f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MB"])
    tracemalloc.stop()
    rounds = [{ranks: timed(ranks, 1024) for ranks in (8, 256, 4096)} for _ in range(7)]
    for ranks in rounds[0]:
        rows.append(
            [
                f"One rank's data time per step, of {ranks:,} ranks",
                f"{1e6 * statistics.median(each[ranks] for each in rounds):.0f} µs",
            ]
        )
    resumes = [{step: seconds_to_resume(step) for step in (10, 1_000_000)} for _ in range(7)]
    for step in resumes[0]:
        rows.append(
            [
                f"From `fit` to the first step after a resume at step {step:,}",
                f"{1000 * statistics.median(each[step] for each in resumes):.0f} ms",
            ]
        )
    print_table("Growth", ["What", "Measured"], rows)


if __name__ == "__main__":
    main()
