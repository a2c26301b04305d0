"""`python -m benchmarks [NAME ...]`: each benchmark in a process of its own. By default, all but the long ones."""

import os
import subprocess
import sys

QUICK = ["speed", "distributed", "exact", "guards", "startup", "growth", "agreement", "checkpoints"]
LONG = [
    "memory",
    "sharded_saves",
    "plan",
    "parallel",
    "history",
    "chaos",
    "faults",
    "language_data",
    "trainer_parity",
    "trl_parity",
    "post_training",
    "lightning_libraries",
]

for name in sys.argv[1:] or QUICK:
    if name not in QUICK + LONG:
        sys.exit(f"There is no benchmark {name}. Choose from: {', '.join(QUICK + LONG)}.")
    print(f"\n## {name}\n", flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled"}
    if code := subprocess.call([sys.executable, "-m", f"benchmarks.{name}"], env=environment):
        sys.exit(code)
