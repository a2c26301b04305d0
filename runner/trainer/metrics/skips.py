"""Skipped updates: reported, counted, and fatal when too many come in a row."""

import math
from collections.abc import Iterable
from typing import Any

from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.run_folder import RunFolder


class Skips:
    """Counts and reports skipped updates, and ends a run whose gradients stay non-finite.

    Args:
        limit: So many steps in a row with a non-finite gradient raise a `RunError`.
        scaled: Whether the loss is scaled, as it is under fp16.
        folder: The run folder whose history gets the skips. Only rank zero has one.
    """

    def __init__(self, limit: int, scaled: bool, folder: RunFolder | None) -> None:
        self.count = 0
        self._limit = limit
        self._scaled = scaled
        self._folder = folder
        self._in_a_row = 0  # steps with a non-finite gradient, up to the last such step
        self._last_bad_step = -1

    def note(self, outcomes: Iterable[tuple[int, bool, float]]) -> None:
        """Take each update's step, whether it was skipped, and its gradient norm."""
        for step, skipped, norm in outcomes:
            if not skipped:
                continue
            self.count += 1
            if math.isfinite(norm):
                self._report(step, "spike", f"its gradient norm, {norm:.3g}, is far above the recent ones")
            else:
                self._note_non_finite(step)
            if self._in_a_row >= self._limit:
                raise RunError(
                    f"Steps {step - self._in_a_row + 1} to {step} all had non-finite gradients. None of them changed "
                    "the weights, and the checkpoints are kept. Look for NaN in the data or the loss, lower "
                    "optimizer.lr, or raise guard.max_skipped."
                )

    def _note_non_finite(self, step: int) -> None:
        explanation = "its gradient is not finite"
        if self._scaled:
            explanation += ", so the loss scale is halved"
        self._report(step, "non-finite", explanation)

        if step == self._last_bad_step + 1:
            self._in_a_row += 1
        elif step != self._last_bad_step:  # a step with several updates counts once
            self._in_a_row = 1
        self._last_bad_step = step

    def _report(self, step: int, cause: str, explanation: str) -> None:
        console.warn(f"Skipped the update of step {step}: {explanation}.")
        if self._folder:
            self._folder.record("skip", step=step, cause=cause)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "in_a_row": self._in_a_row, "last_bad_step": self._last_bad_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self._in_a_row = state["in_a_row"]
        self._last_bad_step = state["last_bad_step"]
