"""Each rank's peak memory on a model of 151 million parameters, beside the arithmetic of docs/strategies.md."""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import runner
from benchmarks.harness import DEVICE, accelerate, print_table
from runner.distributed.deepspeed_internals import import_deepspeed

WIDTH, LAYERS = 1024, 12
PARAMETERS = 12 * WIDTH**2 * LAYERS
# Bytes for each parameter: those that every process holds, and those that the processes share out.
ARITHMETIC = {"ddp": (16, 0), "zero1": (8, 12), "zero2": (4, 20), "zero3": (0, 16), "fsdp": (0, 16)}


def peak_since_last_call_mb() -> float:
    if DEVICE.type == "cuda":
        peak = torch.cuda.max_memory_allocated() / 2**20
        torch.cuda.reset_peak_memory_stats()
        return peak
    match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    Path("/proc/self/clear_refs").write_text("5")
    return int(match[1]) / 1024


def train(strategy: str, precision: str, folder: str) -> None:
    """Three steps and a save; then a resume, one more step, and the final weights."""
    torch.optim.AdamW([torch.zeros(1)])  # its imports, like DeepSpeed's, belong to the bare interpreter
    if strategy.startswith("zero"):
        import_deepspeed(DEVICE)
    bare, processes, peaks = peak_since_last_call_mb(), int(os.environ["WORLD_SIZE"]), []
    overrides = [
        *(f"run_dir={folder}/run", f"train.strategy={strategy}", f"train.precision={precision}", "train.steps=4"),
        *(f"task.model={{width: {WIDTH}, layers: {LAYERS}, heads: 8}}", "task.sample_bytes=0", "data.train.context=8"),
        *(f"data.batch_size={2 * processes}", "data.micro_batch_size=1", "data.val=null", "log.wandb.mode=disabled"),
        "checkpoint={keep: 1, background: false}",
    ]
    callbacks = [
        runner.on(event, lambda run: peaks.append(peak_since_last_call_mb() - bare), once=3)
        for event in ("before_step", "after_step")
    ]
    for _ in range(2):
        runner.fit(
            "gpt", overrides=overrides, callbacks=[*callbacks, runner.on("after_step", runner.Run.interrupt, once=3)]
        )
        gc.collect()
        gc.collect()  # DeepSpeed ties each parameter into a cycle, which is garbage only after the first
    peaks.append(peak_since_last_call_mb() - bare)
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps([peaks[1], max(peaks)]))


def main() -> None:
    rows = []
    # Else glibc keeps some freed memory, which a GPU's allocator would hand out again.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    for processes in (2, 4):
        for strategy, (own, shared) in ARITHMETIC.items():
            row: list[object] = [processes, strategy, f"{(own + shared / processes) * PARAMETERS / 2**20:.0f}"]
            for precision in ("fp32", "bf16"):
                with tempfile.TemporaryDirectory() as folder:
                    command = accelerate(processes, "-m", "benchmarks.memory", strategy, precision, folder)
                    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
                    by_rank = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
                row += [f"{max(peaks):.0f}" for peaks in zip(*by_rank, strict=True)]
            rows.append(row)
            print(row, file=sys.stderr, flush=True)
    columns = ["Processes", "Strategy", "Arithmetic", "fp32: a step", "fp32: the run", "bf16: a step", "bf16: the run"]
    print_table("The highest rank's peak MB, above the bare interpreter", columns, rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
