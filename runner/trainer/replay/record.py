"""What a run's folder says about one of its steps: the launch that made it, and the lines that cover it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint
from runner.config.load import Check, load_config, load_run_config
from runner.config.schema import Config
from runner.runtime.run_folder import RunFolder, read_lines, read_object

Line = Mapping[str, Any]


class Gap(NamedTuple):
    """How far a replayed value is from the recorded one. Either is None if it is not a finite number."""

    step: int
    name: str
    recorded: float | str | None
    replayed: float | str | None

    @property
    def size(self) -> float:
        """Relative to the recorded value."""
        if self.recorded == self.replayed:
            return 0.0
        if isinstance(self.recorded, int | float) and isinstance(self.replayed, int | float):
            return abs(self.recorded - self.replayed) / max(abs(self.recorded), 1e-8)
        return math.inf


class Record:
    """`step` is numbered as it is logged."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self.step = folder, step
        starts = [line for line in read_lines(folder.history) if line.get("event") == "start"]
        own = max((index for index, line in enumerate(starts) if line["step"] < step), default=None)
        self.launch: Line = {} if own is None else starts[own]
        self._launch_end = None if own is None else min((line["step"] for line in starts[own + 1 :]), default=None)

    def config(self, overrides: Sequence[str], check: Check | None) -> Config:
        """That of the launch which made the step, if one of its checkpoints is left. Else the latest."""
        for step in self.folder.checkpoint_steps() if self._launch_end is not None else ():
            path = self.folder.checkpoint(step)
            if self.launch["step"] < step <= (self._launch_end or 0) and not manifest.fault(
                path, manifest.verify_sizes
            ):
                return load_config(Checkpoint(path)["about"]["config"], overrides, check)
        return load_run_config(self.folder.config, overrides, check)

    def checkpoint(self) -> Path | None:
        """The newest whole one from before the step. A branch's first may be left only where it came from."""
        paths = {step: self.folder.checkpoint(step) for step in self.folder.checkpoint_steps()}
        if parent := read_object(self.folder.identity).get("parent"):
            paths.setdefault(parent["step"], Path(parent["checkpoint"]))
        earlier = (paths[step] for step in sorted(paths, reverse=True) if step < self.step)
        return next((path for path in earlier if path.is_dir() and not manifest.fault(path)), None)

    def lines(self, after: int) -> list[Line]:
        """Those from `after` up to the training line that covers the step."""
        found: list[Line] = []
        last = math.inf
        for line in read_lines(self.folder.metrics):
            if line["step"] > last:
                break
            if line["step"] > after:
                found.append(line)
            if line["step"] >= self.step and is_training(line):
                last = line["step"]
        return found


def is_training(line: Line) -> bool:
    """Whether it is a training line, and not one of a validation or a handler."""
    return "train/grad_norm" in line


def gaps(recorded: Sequence[Line], replayed: Sequence[Line], exact: bool) -> Iterator[Gap]:
    """In order. Without `exact`, only values that round-off moves by little: it can flip a whole prediction."""
    ours = {(line["step"], name): value for line in replayed for name, value in line.items()}
    for line in recorded:
        for name, value in line.items():
            counts = name == "fingerprint" or name.startswith(("train/", "val/"))
            if counts and (exact or name.endswith(("/loss", "/grad_norm", "/lr"))):
                again = ours.get((line["step"], name))
                is_number = not isinstance(again, float) or math.isfinite(again)
                yield Gap(line["step"], name, value, again if is_number else None)
