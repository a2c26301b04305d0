"""What `fit` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """How a launch ended. The losses are validation losses or, with no validation set, the epochs' training losses.

    Args:
        status: `finished` or `interrupted`.
        step: The steps done, over all launches.
        run_dir: The run folder.
        metrics: The latest value of each logged metric.
        best: The `metric`, `value`, `step` and `epoch` of the best evaluation by `eval.monitor`.
        last_loss: The latest loss.
        best_loss: The least loss.
        best_epoch: The epoch of the least loss, from 0.
        task: The task, with its last weights. Under zero3, fsdp and `train.parallel`, use `load_task` instead.
        fingerprint: A hash of those weights' bits, the same on any layout.
    """

    status: str
    step: int
    run_dir: Path
    metrics: dict[str, float]
    best: dict[str, Any] | None
    last_loss: float | None
    best_loss: float | None
    best_epoch: int | None
    task: Any = field(repr=False)
    fingerprint: str | None = None
