"""Going back, going back on that, and branching. A run folder's `step-` checkpoints and its curve are always of one
attempt. What another attempt made is set aside, and never deleted.
"""

import itertools
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.lineage import CurveMark, Lineage
from runner.checkpoint.manifest import Damaged
from runner.checkpoint.store import CheckpointStore, pin
from runner.runtime import console
from runner.runtime.run_folder import RunFolder, parse_line, read_object, write_atomically

_CHECKPOINT_NAME = re.compile(r"(?:set-aside-(?:[0-9]+-)?)*step-([0-9]{8,})")
CURVE_NAME = re.compile(r"set-aside-curve-[0-9a-f]{8}\.jsonl")


def step_in_name(name: str) -> int | None:
    """Return the step of a checkpoint's name, whether or not it is set aside, or None for any other name."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    return int(match[1]) if match else None


def aside_names(name: str) -> Iterator[str]:
    """Yield the names that a checkpoint may get when it is set aside, of which it takes the first that is free."""
    yield f"set-aside-{name}"
    for number in itertools.count(2):
        yield f"set-aside-{number}-{name}"


def curve_name(curve: bytes) -> str:
    """Return the name under which a curve is set aside, beside the checkpoints."""
    return f"set-aside-curve-{CurveMark.of(curve).crc32:08x}.jsonl"


def rewinds_in(identity: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the times that a run has gone back, each with its `step` and an `id`. Format 2 has only the steps."""
    noted = enumerate(identity.get("rewinds", []))
    return [{"step": rewind, "id": str(number)} if isinstance(rewind, int) else rewind for number, rewind in noted]


class Attempts:
    """Changes which attempt a run folder is of. A change that is killed half-way can be made again."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = CheckpointStore(folder)

    def go_back_to(self, step: int) -> None:
        """Make this checkpoint the newest, and keep it, so that the run can go back to it again."""
        checkpoint = self._folder.checkpoint(step)
        pin(checkpoint, "The run went back to this checkpoint.")
        self._note_rewind(step)
        self.set_aside_after(step)
        self._cut_curve(Lineage.of(checkpoint))

    def take_up(self, source: Path) -> None:
        """Make a checkpoint that was set aside the newest, with the curve and the checkpoints that led to it."""
        head = Lineage.of(source)
        shared = max((step for step in self._steps_leading_to(head) if step < head.step), default=0)
        self._note_rewind(shared)
        self.set_aside_after(shared)
        curve = self._folder.read_curve()
        self._take_curve(source, head, self._folder)
        if not self._folder.read_curve().startswith(curve):  # another attempt has logged since
            self._folder.remove_media_after(shared)
        for step, path in sorted(_ancestors(self._folder, head).items()):
            if step > shared:
                path.rename(self._folder.checkpoint(step))
        self._store.copy_in(source, head.step)

    def branch_from(self, source: Path, keep_best: int) -> None:
        """Begin with a copy of another folder's checkpoint, of its curve and of the best checkpoints before it."""
        head = Lineage.of(source)
        origin = RunFolder(source.parents[1])
        self._folder.update_identity(parent={"checkpoint": str(source), "step": head.step})
        for step, path in _ancestors(origin, head, head.ranked_steps()[:keep_best]).items():
            self._store.copy_in(path, step)
        self._take_curve(source, head, origin)
        self._store.copy_in(source, head.step)

    def set_aside_after(self, step: int) -> None:
        """Set the later checkpoints aside, which are damaged or of another attempt."""
        self.set_aside([later for later in self._folder.checkpoint_steps() if later > step])

    def set_aside_others(self, head: Lineage) -> None:
        """Set aside the checkpoints that did not lead to `head`."""
        self.set_aside(set(self._folder.checkpoint_steps()) - set(self._steps_leading_to(head)))

    def set_aside(self, steps: Iterable[int]) -> None:
        """Rename these checkpoints, and keep one copy of the curve for them all."""
        paths = [self._folder.checkpoint(step) for step in sorted(steps, reverse=True)]
        if not paths:
            return
        self.keep_curve()
        for path in paths:
            free = (path.with_name(name) for name in aside_names(path.name))
            aside = path.rename(next(name for name in free if not name.exists()))
        console.say(f"Moved {paths[-1].name} to {aside}.")
        if len(paths) > 1:
            console.say(f"The {len(paths) - 1} after it, up to {paths[0].name}, are set aside too.")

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
        for newest in _whole(self._folder)[-1:]:
            for best in Lineage.of(newest).best_steps():
                if best <= step:
                    pin(self._folder.checkpoint(best), "This is among the best of an attempt that was set aside.")
        rewinds = rewinds_in(read_object(self._folder.identity))
        self._folder.update_identity(rewinds=[*rewinds, {"step": step, "id": secrets.token_hex(4)}])
        self._folder.record("rewind", step=step)

    def _cut_curve(self, head: Lineage) -> None:
        path = self._folder.metrics
        if not path.exists():
            return
        curve = path.read_bytes()
        if head.curve.is_in(curve):
            write_atomically(path, curve[: head.curve.length])
        else:  # it has lost lines, and the next launch says so
            lines = curve.splitlines(keepends=True)
            kept = [line for line in lines if (parse_line(line) or {}).get("step", 0) <= head.step]
            write_atomically(path, b"".join(kept))

    def _take_curve(self, source: Path, head: Lineage, origin: RunFolder) -> None:
        """Give the folder the curve of the attempt that `source` is of. Format 2 set it aside within the checkpoint."""
        places = [source / origin.metrics.name]
        if origin.is_run():
            places += [origin.metrics, *origin.checkpoints.glob("set-aside-curve-*.jsonl")]
        curves = (path.read_bytes() for path in places if path.exists())
        curve = next(filter(head.curve.is_in, curves), None)
        if curve is not None:
            write_atomically(self._folder.metrics, curve[: head.curve.length])
        elif source == origin.checkpoint(head.step) and origin.metrics in places:  # the launch mends what it has lost
            write_atomically(self._folder.metrics, origin.read_curve())
        elif origin.path == self._folder.path:
            self._cut_curve(max(map(Lineage.of, _whole(self._folder)), key=lambda kept: kept.step, default=_START))


_START = Lineage(step=0, launches=[], ranking=[], curve=CurveMark.of(b""), config={})


def _whole(folder: RunFolder) -> list[Path]:
    paths = map(folder.checkpoint, folder.checkpoint_steps())
    return [path for path in paths if not manifest.fault(path, manifest.verify_sizes)]


def _leads_to(checkpoint: Path, head: Lineage) -> bool:
    with suppress(Damaged):
        return Lineage.of(checkpoint).leads_to(head)
    return False


def _ancestors(folder: RunFolder, head: Lineage, steps: Container[int] | None = None) -> dict[int, Path]:
    """Return a folder's whole checkpoints that led to `head`, set aside or not, by step. `steps` narrows the search."""
    found: dict[int, Path] = {}
    for path in sorted(folder.checkpoints.glob("*step-*"), reverse=True):  # those that are not set aside come first
        step = step_in_name(path.name)
        if step is None or step >= head.step or step in found or (steps is not None and step not in steps):
            continue
        if _leads_to(path, head) and not manifest.fault(path, manifest.verify_sizes):
            found[step] = path
    return found
