"""What `runner.fit` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """The losses are validation losses or, with no validation set, the epochs' training losses."""

    status: str  # finished or interrupted
    step: int
    run_dir: Path
    metrics: dict[str, float]  # the latest value of each
    best: dict[str, Any] | None  # the "metric", "value", "step" and "epoch" of eval.monitor's best
    last_loss: float | None
    best_loss: float | None
    best_epoch: int | None  # of best_loss, from 0
    task: Any = field(repr=False)  # with its last weights; under zero3 and fsdp, use `load_task` instead
