"""CUDA devices and an NCCL for a torch that has neither. README.md, beside this file, says what they show."""

import os

COUNT = int(os.environ.get("SIMULATED_GPUS", "0"))
MEMORY_BYTES = int(os.environ.get("SIMULATED_GPU_BYTES", 2**36))
RACE = "Race on the simulated GPU"  # begins the error, and the line on stderr
