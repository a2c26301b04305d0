"""`guard.rollback`: finds a training loss that has risen and stays high, and has the run pass over its cause."""

import math
import statistics
from collections import deque
from typing import Any

from runner.config.schema import RollbackSection
from runner.runtime.errors import RunError
from runner.runtime.events import Callback
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.going_back import GoBack, GoingBack

_WINDOW = 50  # steps, whose median loss is the earlier one
_FEWEST_KNOWN = 3  # of those, before any step can count as high


class LossSpikes(Callback):
    """Is told each step's loss whenever the logger reads them. What it finds does not depend on when that is."""

    def __init__(self, settings: RollbackSection, going_back: GoingBack, checkpointer: Checkpointer) -> None:
        self._settings = settings
        self._going_back = going_back
        self._checkpointer = checkpointer
        self._earlier: deque[float] = deque(maxlen=_WINDOW)
        self._high: list[tuple[int, float]] = []  # the latest steps and their losses, if all of them were too high
        checkpointer.logger.on_step_loss = self._note
        checkpointer.may_go_back_to.append(self._last_safe_step)

    def _note(self, step: int, loss: float) -> None:
        settings = self._settings
        median = statistics.median(self._earlier) if len(self._earlier) >= _FEWEST_KNOWN else math.inf
        scale = abs(median)
        if min(self._earlier, default=1) <= 0:  # a loss that lies around zero, as a policy's does, has no such scale
            scale = max(scale, max(self._earlier) - min(self._earlier))
        limit = median + (settings.factor - 1) * scale
        if loss <= limit or math.isinf(limit):
            self._earlier.extend(value for _, value in (*self._high, (step, loss)) if math.isfinite(value))
            self._high = []
            return
        self._high.append((step, loss))
        if len(self._high) < settings.steps:
            return

        first, _ = self._high[0]
        how_far = f"over {settings.factor:g} times" if scale == median else "far over"
        found = f"In steps {first} to {step} the training loss was {how_far} its earlier median of {median:.4g}."
        if len(self._going_back.rolled_back) >= settings.limit:
            times = "once" if settings.limit == 1 else f"{settings.limit} times"
            raise RunError(
                f"{found} The run has already gone back {times}, so the cause is no single batch. "
                "Look at the data and the learning rate, or raise guard.rollback.limit."
            )
        passed_over = range(max(1, first - settings.margin), step + 1)
        self.load_state_dict({"earlier": [], "high": []})  # a checkpoint from before the guard was on has none
        raise GoBack(found, passed_over.start - 1, passed_over)

    def _last_safe_step(self) -> int:
        """Return the step that the run would have to go back to, at worst, for a rise that is not yet complete."""
        first_high = self._high[0][0] if self._high else self._checkpointer.state.progress.step + 1
        return first_high - self._settings.margin - 1

    def state_dict(self) -> dict[str, Any]:
        return {"earlier": list(self._earlier), "high": self._high}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = deque(state["earlier"], _WINDOW)
        self._high = list(state["high"])
