"""Which history a checkpoint belongs to. It needs no torch, so `status` and the mirror can read it.

A run that goes back, or that loses its newest checkpoints, makes the same steps again. So a step does not tell which
attempt a checkpoint is of. Each one lists the launches that led to it, and those tell.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.checkpoint.manifest import VALUES, Damaged
from runner.checkpoint.migrate import CURVE_STATE, read_values


@dataclass(frozen=True)
class Launch:
    """One launch on the way to a checkpoint. The fields' names are part of the checkpoint format."""

    time: float  # at which it began, and by which it is known
    step: int  # from which it went on
    changed: list[str] = field(default_factory=list)  # the keys whose change train.allow_changes let it make
    is_branch: bool = False  # whether it went on from another run's checkpoint


@dataclass(frozen=True)
class Score:
    """One evaluation's value of the monitored metric."""

    value: float
    step: int
    epoch: int


@dataclass(frozen=True)
class CurveMark:
    """How long metrics.jsonl was at a checkpoint, and its checksum if that is known."""

    length: int
    crc32: int | None

    @classmethod
    def of(cls, curve: bytes) -> "CurveMark":
        return cls(len(curve), zlib.crc32(curve))

    def is_in(self, curve: bytes) -> bool:
        """Return whether a curve begins as the marked one did."""
        if len(curve) < self.length:
            return False
        return self.crc32 is None or self.crc32 == zlib.crc32(memoryview(curve)[: self.length])


@dataclass(frozen=True)
class Lineage:
    """What a checkpoint records of the way to it."""

    step: int
    launches: list[Launch]  # oldest first. It is empty if they were not recorded
    ranking: list[Score]  # best first
    curve: CurveMark
    config: dict[str, Any]
    definition: dict[str, Any]  # the keys that decide what is learned

    @classmethod
    def of(cls, checkpoint: Path) -> "Lineage":
        """Read the lineage of a checkpoint, or raise `Damaged`."""
        try:
            return cls.parse((checkpoint / VALUES).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{VALUES} is missing") from None

    @classmethod
    def parse(cls, text: bytes) -> "Lineage":
        """Read a lineage from the text of a checkpoint's values.json, or raise `Damaged`."""
        try:
            values = read_values(text)
            curve = values.get(CURVE_STATE, {"length": 0, "crc32": None})
            return cls(
                step=values["state/progress"]["step"],
                launches=launches_in(values["about"]),
                ranking=[Score(*entry["value"]) for entry in values["state/validation"]["ranking"]],
                curve=CurveMark(curve["length"], curve["crc32"]),
                config=values["about"]["config"],
                definition=values["about"]["definition"],
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(f"{VALUES} is unreadable") from None

    def ranked_steps(self) -> list[int]:
        """Return the steps that were evaluated, best first."""
        return [score.step for score in self.ranking]

    def best_steps(self) -> list[int]:
        """Return the steps that the run kept as its best at this checkpoint."""
        keep_best = self.config["checkpoint"]["keep_best"]
        if not isinstance(keep_best, int):  # it is the name of an environment variable
            keep_best = 1
        return self.ranked_steps()[:keep_best]

    def leads_to(self, later: "Lineage") -> bool:
        """Return whether the run was in this checkpoint's state on its way to `later`."""
        if self.step > later.step or self.launches_before(self.step) != later.launches_before(self.step):
            return False
        if self.launches:
            return True
        # Without launches, only the scores tell two attempts apart.
        scores = {score.step: score for score in self.ranking}
        return all(scores[score.step] == score for score in later.ranking if score.step in scores)

    def launches_before(self, step: int) -> list[Launch]:
        """Return the launches that made the steps up to `step`."""
        return [launch for launch in self.launches if launch.step < step]


def launches_in(about: Mapping[str, Any]) -> list[Launch]:
    """Return the launches that a checkpoint's `about` lists. A new run's `about` is empty, and has none."""
    if not about:
        return []
    return [Launch(**launch) for launch in about["launches"]]
