"""Warnings, at a launch's start, of what is allowed but is probably not what the user meant."""

import math
import os
import re
from collections.abc import Iterator

from torch import nn

from runner.config.values import step_range
from runner.data.mixture import MixtureSampler
from runner.hf.tasks import Generating
from runner.optim.elementwise import has_modes
from runner.runtime.torch_internals import BatchNorm, Dropout
from runner.setup.build import BuiltRun
from runner.tasks.task import members_of
from runner.trainer.trainer import Trainer

_IN_PLACE_OF_LIGHTNINGS = {
    "training_step": "forward(batch), which returns the loss",
    "validation_step": "forward(batch), with self.training false",
    "test_step": "forward(batch), with self.training false",
    "configure_optimizers": "the config's optimizer and schedule",
}
_CURVES = ("one_cycle", "cosine", "linear", "wsd")
_LESS_IS_BETTER = {"loss", "error", "err", "perplexity", "ppl", "mae", "mse", "rmse", "wer", "cer"}
_MORE_IS_BETTER = {
    *("acc", "accuracy", "f1", "auc", "auroc", "precision", "recall"),
    *("iou", "miou", "dice", "bleu", "chrf", "match"),
}


def likely_mistakes(built: BuiltRun) -> Iterator[str]:
    """Yield a warning for each likely mistake in the task, the config and the data."""
    yield from _in_task(built)
    yield from _in_config(built.trainer)
    sampler = built.trainer.loader.sampler
    if isinstance(sampler, MixtureSampler):
        for name in sampler.resized(built.trainer.state.progress.cursor):
            yield f"The source {name} has another length, so some of its samples will come twice in this pass."


def _in_task(built: BuiltRun) -> Iterator[str]:
    task = built.trainer.state.task
    for method, replacement in _IN_PLACE_OF_LIGHTNINGS.items():
        if hasattr(type(task), method):
            yield (
                f"{type(task).__name__}.{method} is never called. In its place Lockstep uses {replacement}. "
                "runner.tasks.Lightning runs a LightningModule as it is."
            )
    if built.data.micro_batch_size_is_default and any(map(_follows_micro_batches, task.modules())):
        yield (
            "Dropout and BatchNorm follow the micro-batch size, which by default follows the process count. "
            "Set data.micro_batch_size to learn the same weights on any number of processes."
        )
    if built.trainer.config.train.tokens and not members_of(task).weight:
        yield "The task has no weight(batch) that counts its tokens, so train.tokens counts samples."
    if isinstance(task, Generating) and task.generation and not (built.data.val or built.data.test):
        yield "task.generate works in validation, and there is no validation set. Set data.val."


def _in_config(trainer: Trainer) -> Iterator[str]:
    config = trainer.config
    state = trainer.state
    curves = [text for text in state.schedules.descriptions() if text.startswith(_CURVES)]
    schedule_free = [optimizer for optimizer in state.optimizers.by_name.values() if has_modes(optimizer)]
    if curves and schedule_free:
        name = type(schedule_free[0]).__name__
        yield f"{name} seems to need no schedule, and gets {curves[0]}. Set schedule.name=constant."

    monitor = trainer.validation.monitor
    usual_mode = _usual_mode(monitor)
    if usual_mode not in (None, config.eval.mode):
        yield (
            f"eval.mode is {config.eval.mode}, so the best checkpoint will be the one with the "
            f"{'least' if usual_mode == 'max' else 'most'} {monitor}. For the opposite, set eval.mode={usual_mode}."
        )

    total_steps = state.length.total_steps
    last_step = total_steps if total_steps and not config.train.tokens else math.inf
    too_late = [steps for steps in config.train.skip_steps if step_range(steps).start > last_step]
    if too_late:
        yield f"train.skip_steps has {too_late[0]}, and the run ends at step {total_steps}, so that skips nothing."

    if config.train.device == "auto" and trainer.world.device.type == "cpu" and os.environ.get("SLURM_GPUS_ON_NODE"):
        yield (
            "This job has GPUs, but torch sees none, so it trains on the CPU. Check torch's build and the driver, "
            "or set slurm.gpus_per_node=0. With train.device=cuda this would be an error."
        )


def _usual_mode(metric: str) -> str | None:
    """Return the `eval.mode` that a metric's name suggests, if it suggests one."""
    words = set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))
    if words & _LESS_IS_BETTER:
        return "min"
    if words & _MORE_IS_BETTER:
        return "max"
    return None


def _follows_micro_batches(module: nn.Module) -> bool:
    drops = isinstance(module, Dropout) and module.p > 0
    return module.training and (drops or isinstance(module, BatchNorm))
