"""One other trainer on the job of the `gpt` stage. Its figures go to rival.json."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import ConcatDataset

from benchmarks import harness
from benchmarks.gpu_check.stages import GPT, GPUS
from benchmarks.loops import tuned
from benchmarks.peers import PEERS
from runner.config.load import load_config
from runner.config.targets import build
from runner.runtime.process import peak_memory


def main(name: str) -> None:
    config = load_config("gpt-124m", GPT)
    size, steps, data = config.data.batch_size, config.train.steps, build(config.data.train)
    assert size and steps
    workload = harness.Workload(
        lambda: build(config.task),
        ConcatDataset([data] * (1 + size * steps // len(data))),  # so that no epoch ends
        size,
        steps,
        config.data.micro_batch_size,
        config.optimizer.arguments["lr"],
        bf16=True,
        compile=True,
    )
    peaks = []

    def contender(workload: harness.Workload, task: torch.nn.Module, tick: harness.Tick) -> None:
        {"Hand-tuned loop": tuned, **PEERS}[name](workload, task, tick)
        peaks.append(torch.cuda.max_memory_allocated() if GPUS else peak_memory())

    seconds, loss = harness.measure(workload, contender)
    tokens = size * (len(data[0]["input_ids"]) - 1)
    figures = {"tokens_per_second": tokens / seconds, "peak_memory_mb": peaks[0] / 2**20, "loss_afterwards": loss}
    Path("rival.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
