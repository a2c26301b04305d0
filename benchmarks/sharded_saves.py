"""Saves and resumes of 1.1 GB of state on four processes, beside torch.distributed.checkpoint; then 1,024 ranks.

Both sides save the same weights and optimizer state in turn, in one run, each when the other's write has ended.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

import runner
from benchmarks.harness import accelerate, print_table
from runner.checkpoint import manifest, shards
from runner.checkpoint.format import Checkpoint, Contents
from runner.checkpoint.store import CheckpointStore
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.world import World
from runner.runtime.run_folder import RunFolder
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.state import TrainState

PROCESSES, WIDTH, LAYERS, SAVES = 4, 2048, 23, 6


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds from when all processes begin until all have ended, and the result."""
    dist.barrier()
    start, result = time.perf_counter(), function()
    dist.barrier()
    return time.perf_counter() - start, result


def await_our_write() -> None:
    while any(thread.name == "lockstep-save" for thread in threading.enumerate()):
        time.sleep(0.02)
    dist.barrier()


def _only(kind: type) -> Any:
    return next(each for each in gc.get_objects() if type(each) is kind)


class Stopwatch(runner.Callback):
    """Times Lockstep's stall at every other step, and under fsdp torch's save and both loads just before it."""

    def __init__(self, folder: Path) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._folder, self._began, self._group = folder, 0.0, dist.new_group(backend="gloo")

    def after_step(self, run: Any) -> None:
        if run.step % 2:
            return
        await_our_write()
        if run.config.train.strategy == "fsdp":
            self._torch(run)
        dist.barrier()

    def _torch(self, run: Any) -> None:
        state = dict(run.task.named_parameters())
        for (name, parameter), own in zip(list(state.items()), run.optimizers["main"].state.values(), strict=True):
            like = {"shape": parameter.shape, "stride": parameter.stride()}
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"{name}/{key}"] = DTensor.from_local(
                    own[key], parameter.device_mesh, parameter.placements, **like
                )
        seconds, future = timed(
            lambda: dcp.async_save(state, checkpoint_id=self._folder / "torch", process_group=self._group)
        )
        future.result()
        self.seconds["async_save"].append(seconds)
        if run.step > 2:
            self.seconds["load"].append(timed(lambda: dcp.load(state, checkpoint_id=self._folder / "torch"))[0])
            self._resume(run, _only(TrainState))
            self.seconds["fingerprint"].append(timed(_only(Fingerprints).take)[0])

    def _resume(self, run: Any, state: TrainState) -> None:
        """All that a resume does with a checkpoint's tensors: finding it, its checksums, and loading it."""
        world, store = World(torch.device("cpu"), dist.get_rank(), PROCESSES), CheckpointStore(RunFolder(run.run_dir))
        checking, path = timed(lambda: with_shared_checksums(world, store.newest_whole))
        self.seconds["checksums"].append(checking)
        self.seconds["resume"].append(checking + timed(lambda: state._load_tensors(Checkpoint(path)))[0])

    def before_save(self, run: Any) -> None:
        self._began = time.perf_counter()

    def before_step(self, run: Any) -> None:
        if self._began:
            self.seconds["stall"].append(time.perf_counter() - self._began)
            self._began = 0.0


def measure(strategy: str, folder: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    data = TensorDataset(torch.randn(64, WIDTH), torch.randn(64, WIDTH))
    watch = Stopwatch(folder)
    config = {
        "run_dir": folder / "run",
        "data": {"batch_size": PROCESSES},
        "train": {"steps": 2 * SAVES + 1, "strategy": strategy, "device": "cpu"},
        "checkpoint": {"every_steps": 2, "keep": 1, "keep_best": 0},
        "log": {"wandb": {"mode": "disabled"}},
    }
    with redirect_stdout(sys.stderr):
        runner.fit(config, task=runner.tasks.Supervised(model, "mse"), train=data, callbacks=[watch])
    if dist.get_rank() == 0:
        (folder / "seconds.json").write_text(json.dumps(watch.seconds))


def figures(strategy: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(dir=".", prefix=".checkpoints-") as name:
        folder, written = Path(name).absolute(), Counter[str]()
        command = accelerate(PROCESSES, "-m", "benchmarks.sharded_saves", strategy, str(folder))
        subprocess.run(command, check=True)
        seconds = json.loads((folder / "seconds.json").read_text())
        for path in folder.glob("run/checkpoints/step-*/*"):
            written[path.name[:10] if path.name.startswith("rank-") else "rank-00000"] += path.stat().st_size
    found = {"state": f"{written.total() / 2**20:.0f} MB"}
    found["most written, of a share"] = f"{max(written.values()) * PROCESSES / written.total():.2f}"
    for name in {"stall", "async_save"} & seconds.keys():
        found[f"first {name}"] = f"{seconds[name].pop(0):.2f} s"
    return found | {name: f"{statistics.median(each):.2f} s" for name, each in seconds.items()}


def simulated(ranks: int) -> list[str]:
    """Each rank's real planning for Llama 70B's weights and moments under fsdp, on tensors that have no values."""
    layer = [(8192, 8192)] * 2 + [(1024, 8192)] * 2 + [(28672, 8192)] * 2 + [(8192, 28672)] + [(8192,)] * 2
    entries = []
    for kind in ("model", "exp_avg", "exp_avg_sq"):
        for number, shape in enumerate(map(torch.Size, [(32000, 8192)] * 2 + layer * 80)):
            width = -(-shape[0] // ranks) * shape[1:].numel()
            shard = shards.Shard(torch.empty(width, device="meta"), shape, shards.Cut(width), ranks)
            entries.append((f"{kind}/model.layers.{number}.self_attn.q_proj.weight", shard))
    index = shards.make_index(dict(entries), ranks, 2**28)
    files: dict[str, Any] = {}
    seconds, written = [], []
    for rank in range(ranks):
        start, contents = time.perf_counter(), Contents(entries, rank, ranks, 2**28, True)
        seconds.append(time.perf_counter() - start)
        written.append(sum(each.nbytes for each in contents.tensors.values()))
        for name, tensor in contents.tensors.items():
            entry = files.setdefault(manifest.shard_file(rank, index[name].file), {"sha256": "0" * 64, "bytes": 0})
            entry["bytes"] += tensor.nbytes
    with tempfile.TemporaryDirectory() as folder:
        manifest.write(Path(folder), 1, files)
        size = Path(folder, manifest.MANIFEST).stat().st_size
    checked = [sum(files[name]["bytes"] for name in manifest.share_of(files, rank, ranks)) for rank in range(ranks)]
    return [
        *(f"{ranks:,}", f"{len(files):,}", f"{size / 1024:.0f} KB", f"{len(shards.index_text(index)) / 1024:.0f} KB"),
        *(
            f"{1000 * statistics.median(seconds):.0f} ms",
            f"{max(written) / 2**30:.2f} GiB",
            f"{max(checked) / 2**30:.2f} GiB",
        ),
    ]


def main() -> None:
    found = {each: figures(each) for each in ("fsdp", "zero3", "ddp")}
    rows = [[name, *(each.get(name, "") for each in found.values())] for name in found["fsdp"]]
    print_table(f"On {PROCESSES} processes", ["", *found], rows)
    columns = ["Ranks", "Files", "Manifest", "Index", "A rank's planning", "Most written", "Most checksummed"]
    print_table("70B parameters, simulated", columns, [simulated(ranks) for ranks in (64, 1024)])


if __name__ == "__main__":
    measure(sys.argv[1], Path(sys.argv[2])) if "RANK" in os.environ else main()
