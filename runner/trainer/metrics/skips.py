"""Skipped updates: reported, counted, and fatal when too many come in a row."""

import math
from collections.abc import Iterable
from typing import Any

from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.run_folder import RunFolder


class Skips:
    """Counts skipped updates, and raises at `limit` non-finite ones in a row. `scaled` says if the loss is scaled."""

    def __init__(self, limit: int, scaled: bool, folder: RunFolder | None) -> None:
        self._limit = limit
        self._folder = folder  # whose history gets them; on rank zero only
        self._cause = "its gradient is not finite" + ", so the loss scale is halved" * scaled
        self.count = 0
        self._in_a_row = 0
        self._last_bad_step = -1

    def note(self, outcomes: Iterable[tuple[int, bool, float]]) -> None:
        """Take each update's step, whether it was skipped, and its gradient norm."""
        for step, skipped, norm in outcomes:
            if not skipped:
                continue
            self.count += 1
            spike = math.isfinite(norm)
            cause = f"its gradient norm, {norm:.3g}, is far above the recent ones" if spike else self._cause
            console.warn(f"Skipped the update of step {step}: {cause}.")
            if self._folder:
                self._folder.record("skip", step=step, cause="spike" if spike else "non-finite")
            if not spike and step != self._last_bad_step:
                self._in_a_row = self._in_a_row + 1 if step == self._last_bad_step + 1 else 1
                self._last_bad_step = step
            if self._in_a_row >= self._limit:
                raise RunError(
                    f"Steps {step - self._in_a_row + 1} to {step} all had non-finite gradients. None of them changed "
                    "the weights, and the checkpoints are kept. Look for NaN in the data or the loss, lower "
                    "optimizer.lr, or raise guard.max_skipped."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "in_a_row": self._in_a_row, "last_bad_step": self._last_bad_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self._in_a_row, self._last_bad_step = state["count"], state["in_a_row"], state["last_bad_step"]
