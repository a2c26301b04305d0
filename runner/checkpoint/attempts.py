"""Going back to an earlier checkpoint, undoing that, and branching from another run.

A run that goes back begins a new attempt. A run folder's `step-` checkpoints and its curve are always of one attempt.
What another attempt made is set aside, and never deleted.
"""

import itertools
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest, migrate
from runner.checkpoint.lineage import CurveMark, Lineage
from runner.checkpoint.manifest import Damaged
from runner.checkpoint.store import CheckpointStore, pin
from runner.runtime import console
from runner.runtime.run_folder import RunFolder, parse_line, write_atomically

_CHECKPOINT_NAME = re.compile(r"(?:set-aside-(?:[0-9]+-)?)*step-([0-9]{8,})")
CURVE_NAME = re.compile(r"set-aside-curve-[0-9a-f]{8}\.jsonl")
_START = Lineage(step=0, launches=[], ranking=[], curve=CurveMark.of(b""), config={}, definition={})  # before any step


def step_in_name(name: str) -> int | None:
    """Return the step of a checkpoint's name, whether or not it is set aside, or None for any other name."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    return int(match[1]) if match else None


def aside_names(name: str) -> Iterator[str]:
    """Yield the names that a checkpoint may get when it is set aside. It takes the first that is free."""
    yield f"set-aside-{name}"
    for number in itertools.count(2):
        yield f"set-aside-{number}-{name}"


def curve_name(curve: bytes) -> str:
    """Return the name under which a curve is set aside, beside the checkpoints."""
    return f"set-aside-curve-{CurveMark.of(curve).crc32:08x}.jsonl"


def rewinds_in(identity: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the times that a run has gone back, each with its `step` and an `id`."""
    return list(identity.get("rewinds", []))


class Attempts:
    """Changes which attempt a run folder is of. A change that is killed half-way can be made again."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = CheckpointStore(folder)

    def go_back_to(self, step: int) -> None:
        """Make this step's checkpoint the newest, and keep it, so that the run can go back to it again."""
        checkpoint = self._folder.checkpoint(step)
        pin(checkpoint, "The run went back to this checkpoint.")
        self._note_rewind(step)
        self.set_aside_after(step)
        self._cut_curve(Lineage.of(checkpoint))

    def take_up(self, source: Path) -> None:
        """Make a checkpoint that was set aside the newest, with the curve and the checkpoints that led to it."""
        folder = self._folder
        head = Lineage.of(source)
        shared_steps = [step for step in self._steps_leading_to(head) if step < head.step]
        last_shared = max(shared_steps, default=0)
        self._note_rewind(last_shared)
        self.set_aside_after(last_shared)

        old_curve = folder.read_curve()
        self._take_curve(source, head, folder)
        if not folder.read_curve().startswith(old_curve):  # another attempt has logged since
            folder.remove_media_after(last_shared)

        for step, path in sorted(_ancestors(folder, head).items()):
            if step > last_shared:
                path.rename(folder.checkpoint(step))
        self._store.copy_in(source, head.step)

    def branch_from(self, source: Path, keep_best: int) -> None:
        """Begin with a copy of another folder's checkpoint, of its curve and of the best checkpoints before it."""
        head = Lineage.of(source)
        origin = RunFolder(source.parents[1])
        self._folder.update_identity(parent={"checkpoint": str(source), "step": head.step})
        best_steps = head.ranked_steps()[:keep_best]
        for step, path in _ancestors(origin, head, best_steps).items():
            self._store.copy_in(path, step)
        self._take_curve(source, head, origin)
        self._store.copy_in(source, head.step)

    def set_aside_after(self, step: int) -> None:
        """Set aside the checkpoints after `step`, which are damaged or of another attempt."""
        self.set_aside([later for later in self._folder.checkpoint_steps() if later > step])

    def set_aside_others(self, head: Lineage) -> None:
        """Set aside the checkpoints that did not lead to `head`."""
        self.set_aside(set(self._folder.checkpoint_steps()) - set(self._steps_leading_to(head)))

    def set_aside(self, steps: Iterable[int]) -> None:
        """Rename these steps' checkpoints, the newest first, and keep one copy of the curve for them all."""
        paths = [self._folder.checkpoint(step) for step in sorted(steps)]
        if not paths:
            return
        self.keep_curve()
        for path in reversed(paths):
            candidates = (path.with_name(name) for name in aside_names(path.name))
            aside = next(candidate for candidate in candidates if not candidate.exists())
            path.rename(aside)
        console.say(f"Moved {paths[0].name} to {aside}.")
        if len(paths) > 1:
            console.say(f"The {len(paths) - 1} after it, up to {paths[-1].name}, are set aside too.")

    def keep_curve(self) -> None:
        """Set a copy of metrics.jsonl aside, before it is cut or replaced."""
        if self._folder.metrics.exists():
            curve = self._folder.metrics.read_bytes()
            self._folder.checkpoints.mkdir(exist_ok=True)
            write_atomically(self._folder.checkpoints / curve_name(curve), curve)

    def _steps_leading_to(self, head: Lineage) -> list[int]:
        return [step for step in self._folder.checkpoint_steps() if _leads_to(self._folder.checkpoint(step), head)]

    def _note_rewind(self, step: int) -> None:
        """Keep the attempt's best, and note for the mirror that its later checkpoints are given up, not ahead."""
        folder = self._folder
        newest = newest_lineage(folder)
        if newest:
            for best in newest.best_steps():
                if best <= step:
                    pin(folder.checkpoint(best), "This is among the best of an attempt that was set aside.")
        rewinds = rewinds_in(folder.read_identity())
        rewinds.append({"step": step, "id": secrets.token_hex(4)})
        folder.update_identity(rewinds=rewinds)
        folder.record("rewind", step=step)

    def _cut_curve(self, head: Lineage) -> None:
        """Remove from metrics.jsonl what was logged after the checkpoint `head`."""
        path = self._folder.metrics
        if not path.exists():
            return
        curve = path.read_bytes()
        if head.curve.is_in(curve):
            write_atomically(path, curve[: head.curve.length])
            return
        # The file has lost lines, and the next launch says so.
        kept = []
        for line in curve.splitlines(keepends=True):
            values = parse_line(line) or {}
            if values.get("step", 0) <= head.step:
                kept.append(line)
        write_atomically(path, b"".join(kept))

    def _take_curve(self, source: Path, head: Lineage, origin: RunFolder) -> None:
        """Give the folder the curve that led to the checkpoint `source`, which lies in the folder `origin`."""
        folder = self._folder
        is_from_run = origin.is_run()
        candidates = [migrate.curve_within(source)]
        if is_from_run:
            candidates.append(origin.metrics)
            candidates += origin.checkpoints.glob("set-aside-curve-*.jsonl")
        for path in candidates:
            if not path.exists():
                continue
            curve = path.read_bytes()
            if head.curve.is_in(curve):
                write_atomically(folder.metrics, curve[: head.curve.length])
                return

        if is_from_run and source == origin.checkpoint(head.step):
            # It is the right attempt's curve, and the launch mends what it has lost.
            write_atomically(folder.metrics, origin.read_curve())
        elif origin.path == folder.path:
            self._cut_curve(newest_lineage(folder) or _START)


def newest_lineage(folder: RunFolder) -> Lineage | None:
    """Return the lineage of the folder's newest whole checkpoint, if it has one."""
    for step in reversed(folder.checkpoint_steps()):
        if manifest.looks_whole(folder.checkpoint(step)):
            return Lineage.of(folder.checkpoint(step))
    return None


def _leads_to(checkpoint: Path, head: Lineage) -> bool:
    try:
        return Lineage.of(checkpoint).leads_to(head)
    except Damaged:
        return False


def _ancestors(folder: RunFolder, head: Lineage, steps: Container[int] | None = None) -> dict[int, Path]:
    """Return a folder's whole checkpoints that led to `head`, set aside or not, by step. `steps` narrows the search."""
    found: dict[int, Path] = {}
    for path in sorted(folder.checkpoints.glob("*step-*"), reverse=True):  # those that are not set aside come first
        step = step_in_name(path.name)
        if step is None or step >= head.step or step in found:
            continue
        if steps is not None and step not in steps:
            continue
        if _leads_to(path, head) and manifest.looks_whole(path):
            found[step] = path
    return found
