"""Where two runs' weights first differ, going by the fingerprints in their logged lines and their checkpoints."""

import re
from collections.abc import Mapping, Sequence
from typing import TypedDict

from runner.checkpoint import manifest
from runner.runtime.run_folder import RunFolder

# Matching this is far quicker than parsing each line of metrics.jsonl.
_STEP_AND_FINGERPRINT = re.compile(rb'^\{"step": ?(\d+),.*"fingerprint": ?"(\w+)"\}')


class Comparison(TypedDict):
    """How a run's weights compare with another run's. `lockstep status --json` prints it."""

    run: str  # the other run's folder
    same_at: int | None  # the last step at which they agree, before any difference
    differs_at: int | None  # the first step at which they differ


def compare_runs(runs: Sequence[RunFolder]) -> list[Comparison | None]:
    """Compare each run with the earlier one in `runs` that it agrees with for longest.

    Among more than two runs, a pair that never agrees is left out.
    """
    if len(runs) < 2:
        return [None for _ in runs]

    fingerprints = [_read_fingerprints(run) for run in runs]
    closest: list[Comparison | None] = []
    for index in range(len(runs)):
        candidates = []
        for earlier in range(index):
            comparison = _compare(fingerprints[index], fingerprints[earlier], str(runs[earlier].path))
            if comparison["same_at"] or (len(runs) == 2 and comparison["differs_at"]):
                candidates.append(comparison)
        closest.append(max(candidates, key=lambda candidate: candidate["same_at"] or 0, default=None))
    return closest


def describe_comparison(run: str, comparison: Comparison) -> str:
    """Return a sentence that says how long `run` and the run that it was compared with have the same weights."""
    both = f"{_printable(comparison['run'])} and {_printable(run)}"
    same_at = comparison["same_at"]
    differs_at = comparison["differs_at"]
    if not differs_at:
        return f"{both} have the same weights at step {same_at}, the last that both have a record of."
    if same_at:
        return f"{both} have the same weights at step {same_at}, and part by step {differs_at}."
    return f"{both} already differ at step {differs_at}, the first that both have a record of."


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _compare(fingerprints: Mapping[int, str], other: Mapping[int, str], other_run: str) -> Comparison:
    same_at = None
    for step in sorted(fingerprints.keys() & other.keys()):
        if fingerprints[step] != other[step]:
            return Comparison(run=other_run, same_at=same_at, differs_at=step)
        same_at = step
    return Comparison(run=other_run, same_at=same_at, differs_at=None)


def _read_fingerprints(run: RunFolder) -> dict[int, str]:
    """Return the fingerprint of the run's weights at each step that has one."""
    fingerprints = {}
    for step in run.checkpoint_steps():
        fingerprint = manifest.fingerprint(run.checkpoint(step))
        if fingerprint:
            fingerprints[step] = fingerprint

    if run.metrics.exists():
        with run.metrics.open("rb") as file:
            for line in file:
                if b'"fingerprint"' not in line:
                    continue
                match = _STEP_AND_FINGERPRINT.match(line)
                if match:
                    fingerprints[int(match[1])] = match[2].decode()
    return fingerprints
