"""`lockstep plan`'s peak beside the measured one, on the memory benchmark's model, with short and long samples."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

import runner
from benchmarks.harness import DEVICE, accelerate, print_table
from benchmarks.memory import LAYERS, WIDTH, peak_since_last_call_mb
from runner.config.load import load_config
from runner.tools.plan.planner import Planner

CASES = [(strategy, precision, 8) for strategy in ("ddp", "fsdp") for precision in ("fp32", "bf16")]
# A CPU without bf16 instructions would take hours over the long ones.
CASES += [(strategy, "bf16" if DEVICE.type == "cuda" else "fp32", 1024) for strategy in ("ddp", "fsdp")]


def train(folder: str, *overrides: str) -> None:
    """Write the peak of the third step: CUDA's own, or on a CPU the resident memory above that before the run."""
    small = "task.model={width: 16, layers: 1, heads: 8}", f"run_dir={folder}/warm-up"
    runner.fit("gpt", overrides=[*overrides, *small])  # the libraries' imports, code and caches are no tensors
    peak_since_last_call_mb()
    before, peaks = peak_since_last_call_mb(), []
    callbacks = [
        runner.on(event, lambda run: peaks.append(peak_since_last_call_mb() - before), once=3)
        for event in ("before_step", "after_step")
    ]
    runner.fit("gpt", overrides=[*overrides, f"run_dir={folder}/run"], callbacks=callbacks)
    Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(peaks[1]))


def compare(cases: Sequence[tuple[str, str, int]], width: int = WIDTH) -> Iterator[tuple[str, dict[str, float]]]:
    """Each case's two peaks, in MB."""
    processes = torch.cuda.device_count() or 2
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # else glibc keeps some freed memory
    for strategy, precision, context in cases:
        overrides = [
            f"task={{model: {{width: {width}, layers: {LAYERS}, heads: 8, context: {context}}}, sample_bytes: 0}}",
            f"train={{strategy: {strategy}, precision: {precision}, steps: 3, device: {DEVICE.type}}}",
            f"data={{train: {{context: {context}}}, val: null, batch_size: {2 * processes}, micro_batch_size: 1}}",
            "log.wandb.mode=disabled",
        ]
        with closing(Planner(load_config("gpt", overrides), processes)) as planner:
            planned = planner.estimate({}).memory.total() / 2**20
        with tempfile.TemporaryDirectory() as folder:
            command = accelerate(processes, "-m", "benchmarks.plan", folder, *overrides)
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
            measured = max(json.loads(path.read_text()) for path in Path(folder).glob("*.json"))
        yield f"{strategy}, {precision}, {context} tokens", {"planned_mb": planned, "measured_mb": measured}


def main() -> None:
    rows = []
    for name, each in compare(CASES):
        planned, measured = each["planned_mb"], each["measured_mb"]
        rows.append([name, f"{planned:.0f}", f"{measured:.0f}", f"{planned / measured:.2f}"])
        print(rows[-1], file=sys.stderr, flush=True)
    print_table("The peak of a step, in MB", ["Case", "Planned", "Measured", "Ratio"], rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
