"""Where two runs' weights first differ, going by the fingerprints in their logged lines and their checkpoints."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.checkpoint import manifest
from runner.runtime.run_folder import RunFolder

_LOGGED = re.compile(rb'^\{"step": ?(\d+),.*"fingerprint": ?"(\w+)"\}')  # far quicker than parsing each line


def compared(runs: Sequence[RunFolder]) -> list[dict[str, Any] | None]:
    """For each run, the earlier one that it stays with longest. Among more than two, only if they ever agree."""
    known = [_fingerprints(run) for run in runs] if len(runs) > 1 else [{}] * len(runs)
    found: list[dict[str, Any] | None] = []
    for index, own in enumerate(known):
        pairs = [{"run": str(runs[other].path), **_parting(own, known[other])} for other in range(index)]
        pairs = [each for each in pairs if each["same_at"] or (len(runs) == 2 and each["differs_at"])]
        found.append(max(pairs, key=lambda each: each["same_at"] or 0, default=None))
    return found


def _parting(one: Mapping[int, str], other: Mapping[int, str]) -> dict[str, int | None]:
    same_at = None
    for step, fingerprint in one.items():
        if step in other:
            if other[step] != fingerprint:
                return {"same_at": same_at, "differs_at": step}
            same_at = step
    return {"same_at": same_at, "differs_at": None}


def _fingerprints(run: RunFolder) -> dict[int, str]:
    """By step, in order."""
    found = {step: each for step in run.checkpoint_steps() if (each := manifest.fingerprint(run.checkpoint(step)))}
    if run.metrics.exists():
        with run.metrics.open("rb") as file:
            matches = (_LOGGED.match(line) for line in file if b'"fingerprint"' in line)
            found |= {int(match[1]): match[2].decode() for match in matches if match}
    return dict(sorted(found.items()))
