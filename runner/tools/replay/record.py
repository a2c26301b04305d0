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
        """The difference, relative to the recorded value."""
        if self.recorded == self.replayed:
            return 0.0
        if isinstance(self.recorded, int | float) and isinstance(self.replayed, int | float):
            return abs(self.recorded - self.replayed) / max(abs(self.recorded), 1e-8)
        return math.inf


class RecordedStep:
    """One step of a run, as its folder has recorded it.

    Args:
        step: Its number, as it is logged.

    Attributes:
        launch: The history's start line of the launch that made the step. It is empty if there is none.
    """

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder = folder
        self.step = step
        self._checkpoints = {saved: folder.checkpoint(saved) for saved in folder.checkpoint_steps()}
        self._head = self._newest_lineage()
        launches = self._head.launches if self._head else []

        starts: list[Line] = [line for line in read_lines(folder.history) if line.get("event") == "start"]
        self.launch: Line = self._start_line(starts, launches)
        self._has_earlier_release = any("exact_sum" not in line for line in starts)
        self._launch_end: int | None = None  # the earliest step at which a later launch began
        if self.launch:
            later_starts = starts[starts.index(self.launch) + 1 :]
            self._launch_end = min((line["step"] for line in later_starts), default=None)

        # The launches that changed what is learned: the last one before the step, and the first one after it.
        changing_before = [launch for launch in launches if launch.changed and launch.step < step]
        changing_after = [launch for launch in launches if launch.changed and launch.step >= step]
        self._changed_before = changing_before[-1] if changing_before else None
        self._changed_after = changing_after[0] if changing_after else None

    def may_have_added_in_order(self, first_step: int) -> bool:
        """Return whether an earlier release may have made a step from this one on. Its exact runs had no grid."""
        if self.launch and self.launch["step"] < first_step:
            return "exact_sum" not in self.launch
        return self._has_earlier_release

    def _newest_lineage(self) -> Lineage | None:
        """Return the lineage of the run's newest whole checkpoint."""
        for path in reversed(self._checkpoints.values()):
            lineage = _lineage_if_whole(path)
            if lineage:
                return lineage
        return None

    def _start_line(self, starts: list[Line], launches: list[Launch]) -> Line:
        """Return the history's line of the launch that made the step, in the run's current attempt."""
        earlier = [launch for launch in launches if launch.step < self.step]
        if earlier and self._head and self.step <= self._head.step:
            launch = earlier[-1]
            for line in starts:
                if line["step"] == launch.step and line["time"] >= launch.time:
                    return line
            return {}
        # No checkpoint's lineage covers the step.
        for line in reversed(starts):
            if line["step"] < self.step:
                return line
        return {}

    def config(self, overrides: Sequence[str], check: Check | None) -> Config:
        """Return the config that the step was made with, or a later one that learns the same."""
        if self._changed_before:
            overrides = [f"train.allow_changes=[{','.join(self._changed_before.changed)}]", *overrides]
        for after, up_to in self._ranges_with_config():
            lineage = self._lineage_with_config(after, up_to)
            if lineage:
                return load_config(lineage.config, overrides, check)
        if self._changed_after:
            raise self._refusal(self._changed_after, "with the config of that step")
        return load_run_config(self.folder.config, overrides, check)

    def _ranges_with_config(self) -> list[tuple[int, int]]:
        """Return the ranges of steps whose checkpoints hold a config for the step, the better one first.

        The first is that of the step's own launch. The second is that between the two changes to what is learned.
        """
        ranges = []
        if self._launch_end is not None:
            ranges.append((self.launch["step"], self._launch_end))
        if self._changed_after:
            first = self._changed_before.step if self._changed_before else 0
            last = self._changed_after.step
            ranges = [(max(first, start), min(last, end)) for start, end in ranges]
            ranges.append((first, last))
        return ranges

    def _lineage_with_config(self, after: int, up_to: int) -> Lineage | None:
        """Return the lineage of the first whole checkpoint in a range that has the config it was trained with."""
        for step, path in self._checkpoints.items():
            if not after < step <= up_to:
                continue
            lineage = _lineage_if_whole(path)
            # The next launch may have saved it again, with its own config.
            if lineage and not any(launch.changed and launch.step == step for launch in lineage.launches):
                return lineage
        return None

    def checkpoint(self) -> Path | None:
        """Return the newest whole checkpoint from before the step, or None if a replay is to begin at the start."""
        paths = dict(self._checkpoints)
        parent = read_object(self.folder.identity).get("parent")
        if parent:  # a branch's first checkpoint may be left only where it came from
            lineage = _lineage_if_whole(Path(parent["checkpoint"]))
            if lineage and (self._head is None or lineage.leads_to(self._head)):  # the parent may have gone back since
                paths.setdefault(parent["step"], Path(parent["checkpoint"]))

        first = self._changed_before.step if self._changed_before else 0
        for step in sorted(paths, reverse=True):
            if first <= step < self.step and not manifest.fault(paths[step]):
                return paths[step]
        if self._changed_before:
            raise self._refusal(self._changed_before, "between the two")
        return None

    def _refusal(self, launch: Launch, wanted: str) -> InputError:
        return InputError(
            f"Step {self.step} cannot be made again: {self.folder.path} changed {', '.join(launch.changed)} after step "
            f"{launch.step}, and has no checkpoint left {wanted}. Raise checkpoint.keep, or set keep_every_steps."
        )

    def lines(self, after: int) -> list[Line]:
        """Return the logged lines that follow step `after`, up to the training line that covers this step."""
        lines: list[Line] = []
        last_step = math.inf
        for line in read_lines(self.folder.metrics):
            if line["step"] > last_step:
                break
            if line["step"] > after:
                lines.append(line)
            if line["step"] >= self.step and is_training(line):
                last_step = line["step"]
        return lines


def _lineage_if_whole(checkpoint: Path) -> Lineage | None:
    if manifest.fault(checkpoint, manifest.verify_sizes):
        return None
    return Lineage.of(checkpoint)


def is_training(line: Line) -> bool:
    """Return whether a logged line is a training line, and not one of a validation or a handler."""
    return "train/grad_norm" in line


def gaps(recorded: Sequence[Line], replayed: Sequence[Line], exact: bool) -> Iterator[Gap]:
    """Yield a gap for each recorded value that a replay must reproduce, in the order of the lines."""
    replayed_values = {}
    for line in replayed:
        for name, value in line.items():
            replayed_values[line["step"], name] = value

    for line in recorded:
        for name, value in line.items():
            if not _is_compared(name, exact):
                continue
            replayed_value = replayed_values.get((line["step"], name))
            if isinstance(replayed_value, float) and not math.isfinite(replayed_value):
                replayed_value = None  # as it is in the file
            yield Gap(line["step"], name, value, replayed_value)


def _is_compared(name: str, exact: bool) -> bool:
    """Return whether a replay must reproduce the value of this name."""
    is_metric = name.startswith(("train/", "val/"))
    if exact:
        return is_metric or name == "fingerprint"
    # Round-off moves these by little. It can flip a whole prediction, and so move other metrics by much.
    return is_metric and name.endswith(("/loss", "/grad_norm", "/lr"))
