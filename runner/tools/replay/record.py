"""What a run's folder says about one of its steps: the launch that made it, and the lines that cover it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint import manifest
from runner.checkpoint.lineage import Launch, Lineage
from runner.config.load import Check, load_config, load_run_config
from runner.config.schema import Config
from runner.runtime.errors import InputError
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
        self.folder = folder
        self.step = step
        self._checkpoints = {saved: folder.checkpoint(saved) for saved in folder.checkpoint_steps()}
        self._head = next(filter(None, map(_lineage_if_whole, reversed(self._checkpoints.values()))), None)
        launches = self._head.launches if self._head else []
        starts: list[Line] = [line for line in read_lines(folder.history) if line.get("event") == "start"]
        self.launch: Line = self._start_line(starts, launches)
        # The launches that changed what is learned, just before the step and just after it.
        changing = [launch for launch in launches if launch.changed]
        self._changed_before = next((launch for launch in reversed(changing) if launch.step < step), None)
        self._changed_after = next((launch for launch in changing if launch.step >= step), None)
        later = starts[starts.index(self.launch) + 1 :] if self.launch else []
        self._launch_end = min((line["step"] for line in later), default=None)

    def _start_line(self, starts: list[Line], launches: list[Launch]) -> Line:
        """Return the history's line of the launch that made the step, in the attempt that the run is now of."""
        launch = next((launch for launch in reversed(launches) if launch.step < self.step), None)
        if launch and self._head and self.step <= self._head.step:
            return next((line for line in starts if line["step"] == launch.step and line["time"] >= launch.time), {})
        return next((line for line in reversed(starts) if line["step"] < self.step), {})

    def config(self, overrides: Sequence[str], check: Check | None) -> Config:
        """Return the config that the step was made with, or a later one that learns the same."""
        before, after = self._changed_before, self._changed_after
        if before:
            overrides = [f"train.allow_changes=[{','.join(before.changed)}]", *overrides]
        windows = [(self.launch["step"], self._launch_end)] if self._launch_end is not None else []
        if after:
            first = before.step if before else 0
            windows = [(max(first, start), min(after.step, end)) for start, end in windows] + [(first, after.step)]
        for first, last in windows:
            for step, path in self._checkpoints.items():
                lineage = _lineage_if_whole(path) if first < step <= last else None
                # The next launch may have saved it again, with its own config.
                if lineage and not any(launch.changed and launch.step == step for launch in lineage.launches):
                    return load_config(lineage.config, overrides, check)
        if after:
            raise self._refusal(after, "with the config of that step")
        return load_run_config(self.folder.config, overrides, check)

    def checkpoint(self) -> Path | None:
        """The newest whole one from before the step. A branch's first may be left only where it came from."""
        paths = dict(self._checkpoints)
        if parent := read_object(self.folder.identity).get("parent"):
            lineage = _lineage_if_whole(Path(parent["checkpoint"]))
            if lineage and (self._head is None or lineage.leads_to(self._head)):  # the parent may have gone back since
                paths.setdefault(parent["step"], Path(parent["checkpoint"]))
        first = self._changed_before.step if self._changed_before else 0
        earlier = (paths[step] for step in sorted(paths, reverse=True) if first <= step < self.step)
        found = next((path for path in earlier if not manifest.fault(path)), None)
        if self._changed_before and not found:
            raise self._refusal(self._changed_before, "between the two")
        return found

    def _refusal(self, launch: Launch, wanted: str) -> InputError:
        return InputError(
            f"Step {self.step} cannot be made again: {self.folder.path} changed {', '.join(launch.changed)} after step "
            f"{launch.step}, and has no checkpoint left {wanted}. Raise checkpoint.keep, or set keep_every_steps."
        )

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


def _lineage_if_whole(checkpoint: Path) -> Lineage | None:
    return None if manifest.fault(checkpoint, manifest.verify_sizes) else Lineage.of(checkpoint)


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
