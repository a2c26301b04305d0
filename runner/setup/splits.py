"""The data that a launch reads, and what it reads it for."""

from dataclasses import dataclass
from typing import Any, Literal

Goal = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True)
class Splits:
    """The training data, and the validation and test sets by name. A single set has the empty name."""

    train: Any  # None unless the goal is to train
    val: dict[str, Any]
    test: dict[str, Any]  # if the goal is to predict, the samples to predict on

    def all_sets(self) -> list[Any]:
        """Return the training data, then the validation sets, then the test sets."""
        return [self.train, *self.val.values(), *self.test.values()]
