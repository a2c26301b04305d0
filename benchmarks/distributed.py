"""Time per step of the bundled GPT on two processes with accumulation, against hand-written DDP and DeepSpeed."""

import os
import subprocess
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import harness, loops
from benchmarks.harness import DEVICE, compare

ROUNDS = 31

if __name__ == "__main__" and "RANK" not in os.environ:
    if torch.cuda.device_count() == 1:
        print("Skipped: it needs two GPUs, or none.")
    else:
        subprocess.run(harness.accelerate(2, "-m", "benchmarks.distributed"), check=True)
elif __name__ == "__main__":
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    workload = harness.small_gpt(micro_batch_size=8)
    compare("DDP", workload, {"Hand-tuned loop": loops.tuned, "Lockstep": loops.lockstep}, ROUNDS)
    zero2 = {"Hand-written loop": loops.by_hand_with_deepspeed, "Lockstep": partial(loops.lockstep, strategy="zero2")}
    compare("ZeRO-2", workload, zero2, ROUNDS)
    dist.destroy_process_group()
