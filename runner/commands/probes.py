"""The callbacks that `verify` and `find-lr` put into their trials."""

import hashlib
import json
import math
from typing import Any

import torch

from runner.data.nested import tensors_in
from runner.events import Callback
from runner.run import Run


class Recorder(Callback):
    """Writes a digest of each micro-batch, and interrupts the run after `steps`, or half of them."""

    def __init__(self, steps: int, halfway: bool) -> None:
        self._steps, self._halfway = steps, halfway

    def before_step(self, run: Run) -> None:
        with (run.run_dir / f"batches-{run.rank}.jsonl").open("a") as file:
            file.write(json.dumps({"step": run.step + 1, "digests": [_digest(data) for data in run.batch]}) + "\n")

    def after_step(self, run: Run) -> None:
        steps = min(self._steps, run.total_steps or self._steps)
        if run.step == (steps // 2 if self._halfway else steps):
            run.interrupt()


def _digest(data: Any) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(data):
        digest.update(tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class StopWhenDiverged(Callback):
    def __init__(self) -> None:
        self._lowest, self._first = math.inf, math.nan

    def after_step(self, run: Run) -> None:
        loss = run.metrics["train/loss"]
        self._lowest, self._first = min(self._lowest, loss), loss if run.step == 1 else self._first
        if run.step > 10 and not loss <= self._first + 3 * max(abs(self._first), self._first - self._lowest):
            run.interrupt()
