"""What is allowed, but is seldom what the user meant."""

import os
import re
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from runner.assembly.parts import Parts

_LIGHTNING = {
    "training_step": "forward(batch), which returns the loss",
    "validation_step": "forward(batch), with self.training false",
    "test_step": "forward(batch), with self.training false",
    "configure_optimizers": "the config's optimizer and schedule",
}
_LESS_IS_BETTER = {"loss", "error", "err", "perplexity", "ppl", "mae", "mse", "rmse", "wer", "cer"}
_MORE_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice", "bleu"}


def cautions(parts: Parts) -> Iterator[str]:
    config = parts.config
    for theirs, ours in _LIGHTNING.items():
        if hasattr(type(parts.task), theirs):
            yield f"{type(parts.task).__name__}.{theirs} is never called. In its place Lockstep uses {ours}."
    monitor = parts.validation.monitor
    if (usual := _usual_mode(monitor)) not in (None, config.eval.mode):
        yield (
            f"eval.mode is {config.eval.mode}, so the best checkpoint will be the one with the "
            f"{'least' if usual == 'max' else 'most'} {monitor}. For the opposite, set eval.mode={usual}."
        )
    if parts.micro_batch_size_is_default and any(map(_follows_micro_batches, parts.task.modules())):
        yield (
            "Dropout and BatchNorm follow the micro-batch size, which by default follows the process count. "
            "Set data.micro_batch_size to learn the same weights on any number of processes."
        )
    if config.train.device == "auto" and parts.world.device.type == "cpu" and os.environ.get("SLURM_GPUS_ON_NODE"):
        yield (
            "This job has GPUs, but torch sees none, so it trains on the CPU. Check torch's build and the driver, "
            "or set slurm.gpus_per_node=0. With train.device=cuda this would be an error."
        )


def _usual_mode(metric: str) -> str | None:
    words = set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))
    return "min" if words & _LESS_IS_BETTER else "max" if words & _MORE_IS_BETTER else None


def _follows_micro_batches(module: nn.Module) -> bool:
    return module.training and (isinstance(module, _BatchNorm) or (isinstance(module, _DropoutNd) and module.p > 0))
