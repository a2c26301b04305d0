"""Seconds until a command answers, and until the first step has ended."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import accelerate, print_table

ROUNDS = 5
MODEL = """
import torch
def model(): return torch.nn.Linear(64, 10)
def data(): return torch.utils.data.TensorDataset(torch.randn(128, 64), torch.randint(10, (128,)))
"""
BARE = """
import torch, model
from accelerate import Accelerator
accelerator, net = Accelerator(), model.model()
net, optimizer, loader = accelerator.prepare(
    net, torch.optim.AdamW(net.parameters()), torch.utils.data.DataLoader(model.data(), 128)
)
for x, y in loader:
    accelerator.backward(torch.nn.functional.cross_entropy(net(x), y))
    optimizer.step()
print("step 1", flush=True)
"""
CONFIG = """
task: {_target_: runner.tasks.Supervised, model: {_target_: model.model}}
data: {train: {_target_: model.data}, batch_size: 128}
train: {steps: 1}
"""


def seconds_until(marker: str, command: list[str], folder: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        seconds = next(time.perf_counter() - start for line in process.stdout if line.startswith(marker))
        process.stdout.read()
    return seconds


def main() -> None:
    lockstep, times = str(Path(sys.executable).with_name("lockstep")), dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"model.py": MODEL, "bare.py": BARE, "run.yaml": CONFIG}.items():
            Path(folder, name).write_text(content)
        for number in range(ROUNDS):
            commands = {
                "First step of a bare script under `accelerate launch`": ("step 1", accelerate(1, "bare.py")),
                "First step under `accelerate launch -m runner.train`": (
                    "step 1",
                    accelerate(1, "-m", "runner.train", "--config=run.yaml", f"name=a{number}"),
                ),
                "First step under `lockstep run`": (
                    "step 1",
                    [lockstep, "run", "run.yaml", "--processes=1", f"name=b{number}"],
                ),
                "`lockstep --help`": ("Usage", [lockstep, "--help"]),
                "`lockstep status`": ("RUN", [lockstep, "status"]),
            }
            for name, (marker, command) in commands.items():
                times.setdefault(name, []).append(seconds_until(marker, command, folder))
    print_table(
        "Start-up", ["What", "Seconds"], ([name, f"{statistics.median(each):.2f}"] for name, each in times.items())
    )


if __name__ == "__main__":
    main()
