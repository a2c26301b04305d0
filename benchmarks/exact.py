"""What `train.exact` costs: time per step of the bundled GPT on two processes, with it and without."""

import os
import subprocess
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import harness, loops
from benchmarks.harness import DEVICE, compare

ROUNDS = 25


def main() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    pair = {"Usual": loops.lockstep, "Exact": partial(loops.lockstep, exact=True)}
    for count in (1, 4):
        workload = harness.small_gpt(micro_batch_size=16 // count, steps=13)
        compare(f"Micro-batches on each process: {count}", workload, pair, ROUNDS)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    elif torch.cuda.device_count() == 1:
        print("Skipped: it needs two GPUs, or none.")
    else:
        subprocess.run(harness.accelerate(2, "-m", "benchmarks.exact"), check=True)
