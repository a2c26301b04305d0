"""Each rank's peak memory, from start-up through a save and a resume, on a model of 151 million parameters."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import runner
from benchmarks.harness import DEVICE, accelerate, print_table
from runner.backends.zero_internals import import_deepspeed

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]


def peak_mb() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(strategy: str, folder: str, leg: str) -> None:
    """The first leg makes two steps and saves. The second resumes, makes one more, and writes the final weights."""
    torch.optim.AdamW([torch.zeros(1)])  # its imports, like DeepSpeed's, belong to the bare interpreter
    if strategy.startswith("zero"):
        import_deepspeed(DEVICE)
    bare, processes = peak_mb(), int(os.environ["WORLD_SIZE"])
    overrides = [
        *(f"run_dir={folder}/run", f"train.strategy={strategy}", "train.steps=3", "log.wandb.mode=disabled"),
        *("task.model={width: 1024, layers: 12, heads: 8}", "task.sample_bytes=0", "data.train.context=8"),
        *(f"data.batch_size={processes}", "data.micro_batch_size=1", "data.val=null", "checkpoint.keep=1"),
    ]
    runner.fit("gpt", overrides=overrides, callbacks=[runner.on("after_step", runner.Run.interrupt, once=2)])
    Path(folder, f"{os.environ['RANK']}-{leg}.json").write_text(json.dumps(peak_mb() - bare))


def main() -> None:
    rows = []
    for processes in (2, 4):
        worst = {}
        for strategy in STRATEGIES:
            with tempfile.TemporaryDirectory() as folder:
                for leg in "12":
                    subprocess.run(
                        accelerate(processes, "-m", "benchmarks.memory", strategy, folder, leg),
                        check=True,
                        stdout=subprocess.DEVNULL,
                    )
                peaks = [
                    max(json.loads(path.read_text()) for path in Path(folder).glob(f"{rank}-*.json"))
                    for rank in range(processes)
                ]
            worst[strategy] = max(peaks)
            rows.append(
                [processes, strategy, ", ".join(f"{peak:.0f}" for peak in peaks), f"{max(peaks) / worst['ddp']:.0%}"]
            )
            print(rows[-1], file=sys.stderr, flush=True)
    print_table("Peak MB above the bare interpreter", ["Processes", "Strategy", "By rank", "Highest, over DDP's"], rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
