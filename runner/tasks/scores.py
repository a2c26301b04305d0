"""Whether less or more of a metric is better."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from runner.tasks.task import is_torchmetric, members_of

_LESS_IS_BETTER = (
    "loss error err perplexity ppl nll bpb bpc bpd entropy ce bce kl kld mae mape smape mse rmse rmsle l1 l2 huber "
    "wer cer eer fid kid lpips ece brier crps"
)
_MORE_IS_BETTER = (
    "acc accuracy top1 top5 f1 fbeta auc auroc auprc rocauc ap map precision recall sensitivity specificity iou miou "
    "jaccard dice mcc kappa r2 pearson spearman psnr ssim snr sdr bleu sacrebleu chrf rouge rouge1 rouge2 rougel "
    "meteor match ndcg mrr hits reward"
)
_MAY_REVERSE = "neg negative minus inverse inv gain drop gap diff delta reduction improvement"


def better_direction(metric: str, task: nn.Module) -> str | None:
    """Return `min` or `max` for a logged name such as `val/accuracy`, or None if that is not known.

    One of the task's torchmetrics says so itself. Any other metric is known by the words in its name.
    """
    parts = metric.split("/")
    # A metric's name may be followed by that of one of its values, as in val/f1/0.
    for part in reversed(parts):
        direction = _of_torchmetric(part, task) or _by_words(part)
        if direction or not part.isdigit():
            return direction
    return None


def _of_torchmetric(name: str, task: nn.Module) -> str | None:
    for own_name, metric in _torchmetrics_by_name(task):
        higher_is_better = getattr(metric, "higher_is_better", None)
        if own_name == name and higher_is_better is not None:
            return "max" if higher_is_better else "min"
    return None


def _torchmetrics_by_name(task: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the task's torchmetrics and the members of its collections, each under the last part of its name."""
    for root_name, root in (*members_of(task).metrics.items(), ("", task)):
        for path, module in root.named_modules():
            if is_torchmetric(module):
                yield path.rpartition(".")[2] or root_name, module


def _by_words(name: str) -> str | None:
    with_spaces = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", " ", name)  # as in MeanSquaredError
    words = set(re.split(r"[^a-z0-9]+", with_spaces.lower()))
    words |= {word.rstrip("0123456789") for word in words}  # as in acc1 and map50
    if words.intersection(_MAY_REVERSE.split()):
        return None
    if words.intersection(_LESS_IS_BETTER.split()):
        return "min"
    if words.intersection(_MORE_IS_BETTER.split()):
        return "max"
    return None
