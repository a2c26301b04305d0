"""A run's task, put together again from its config and a checkpoint."""

from pathlib import Path

from torch import nn

from runner.assembly.objects import build_task
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import weights_in
from runner.checkpoint.weights import load_weights
from runner.config.schema import Config
from runner.config.targets import surroundings
from runner.seeds import generators_restored


def trained_task(config: Config, checkpoint: Path, task: nn.Module | None = None) -> nn.Module:
    with surroundings(config), generators_restored():
        task = build_task(config) if task is None else task
    load_weights(task, weights_in(Checkpoint(checkpoint)), checkpoint)
    return task.eval()
