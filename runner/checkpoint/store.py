"""The checkpoints of a run folder. A `step-` name is only ever given to a whole one, by a rename."""

import secrets
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from runner.checkpoint import manifest
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Verify
from runner.runtime import console
from runner.runtime.errors import InputError, RunError
from runner.runtime.run_folder import RunFolder, read_object, sync

KEEP = "keep"
FETCHED = ".fetched-"  # begins the name of a download for a launch that may yet be refused


class CheckpointStore:
    """Writes, finds and prunes the checkpoints of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pinned: set[int] = set()  # so that a save does not look into every milestone again

    def partial(self, step: int, token: str) -> Path:
        """Where a checkpoint is written. With a new `token`, no node has seen that name or still writes under it."""
        return self._folder.checkpoints / f".partial-{self._folder.checkpoint(step).name}-{token}"

    def make_room(self, partial: Path) -> None:
        """Make that folder. Any number of ranks may."""
        partial.parent.mkdir(exist_ok=True)  # and no parents, if the run folder has been moved from under the run
        partial.mkdir(exist_ok=True)

    def discard(self, partial: Path) -> None:
        """Remove that folder, unless it has become a checkpoint."""
        _remove(partial)

    def add(self, step: int, write: Callable[[Path], object]) -> None:
        """Make the checkpoint of `step` from what `write` puts in an empty folder."""
        partial = self.partial(step, secrets.token_hex(4))
        try:
            self.make_room(partial)
            write(partial)
            self.commit(step, partial)
        finally:
            self.discard(partial)

    def commit(self, step: int, partial: Path) -> None:
        """Make a folder with all of its files on disk the checkpoint of `step`."""
        final = self._folder.checkpoint(step)
        replaced = _prefixed(final, ".replaced-")
        try:
            if self._folder.metrics.exists():  # the checkpoint says how long this file is
                sync(self._folder.metrics)
            if final.exists():  # saved before this step's validation, and now after it
                final.rename(replaced)
            partial.rename(final)
            sync(final.parent)
        finally:
            if replaced.exists():
                _finish_replacing(replaced)
        if not read_object(self._folder.identity).get("has_saved"):
            with suppress(OSError):
                self._folder.update_identity(has_saved=True)

    def copy_in(self, source: Path, step: int) -> None:
        """Copy a checkpoint from elsewhere. No link is made, so nothing that is done to either reaches the other."""

        def copy(target: Path) -> None:
            for name in (*manifest.listed_files(source), manifest.MANIFEST):
                sync(Path(shutil.copyfile(source / name, target / name)))
            if (source / KEEP).is_file():  # a milestone stays one
                shutil.copyfile(source / KEEP, target / KEEP)

        self.add(step, copy)

    def recover(self) -> None:
        """Finish or undo what a crash left half done."""
        for replaced in self._folder.checkpoints.glob(".replaced-step-*"):
            _finish_replacing(replaced)
        for pattern in (".partial-step-*", ".deleted-step-*", f"{FETCHED}*"):
            for leftover in self._folder.checkpoints.glob(pattern):
                _remove(leftover)

    def prune(self, keep: int, ranked_steps: Sequence[int], keep_best: int, in_use: Iterable[int]) -> None:
        """Delete all but the newest, the best, those `in_use`, and those into which somebody has put a file."""
        unwanted = surplus(self._folder.checkpoint_steps(), keep, ranked_steps, keep_best)
        for step in unwanted.difference(in_use, self._pinned):
            path = self._folder.checkpoint(step)
            if added_files(path):
                self._pinned.add(step)
            else:
                _remove(path.rename(_prefixed(path, ".deleted-")))

    def newest_whole(self, verify: Verify = manifest.verify) -> Path | None:
        """None if there is no checkpoint at all."""
        faults = []
        for step in reversed(self._folder.checkpoint_steps()):
            path = self._folder.checkpoint(step)
            if fault := manifest.fault(path, verify):
                faults.append(f"{path} {fault}.")
                continue
            for fault in faults:
                console.warn(f"{fault} Passing over it.")
            return path
        if faults:
            advice = "No checkpoint is whole. Restore one from a backup, or give a new run_dir to start over."
            raise RunError("\n".join([*faults, advice]))
        return None


def surplus(steps: Sequence[int], keep: int, ranked_steps: Sequence[int], keep_best: int) -> set[int]:
    """Those of these steps, oldest first, that are neither among the newest nor among the best."""
    return set(steps) - {*steps[-keep:], *[step for step in ranked_steps if step in steps][:keep_best]}


def pin(checkpoint: Path, reason: str) -> None:
    """Keep a checkpoint from being pruned."""
    if checkpoint.is_dir() and not (checkpoint / KEEP).exists():
        (checkpoint / KEEP).write_text(f"{reason} It is not pruned while this file is here.\n")


def verified(path: Path, verify: Verify = manifest.verify) -> Path:
    """`path`, which a user has named, if it is a whole checkpoint."""
    if not path.is_dir():
        raise InputError(f"There is no checkpoint at {path}. Give a folder such as runs/gpt/checkpoints/step-00000100.")
    try:
        verify(path)
    except manifest.Damaged as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}. Choose another.") from None
    return path


def choose(folder: RunFolder, which: str, verify: Verify = manifest.verify) -> Path:
    """The checkpoint that a user means by `best`, `last`, a step, a name or a path."""
    if which not in ("best", "last"):
        named = folder.checkpoint(int(which)) if which.isdecimal() else folder.checkpoints / which
        path = named if named.exists() or which.isdecimal() else Path(which).absolute()
        if not which or not path.exists():
            choices = ", ".join(["best", "last", *map(str, folder.checkpoint_steps())])
            raise InputError(f"There is no checkpoint at {path if which else 'an empty path'}. Choose from: {choices}.")
        return verified(path, verify)
    last = CheckpointStore(folder).newest_whole(verify)
    if last is None:
        raise InputError(f"{folder.path} has no checkpoint. Let the run save one, or put back those that it had.")
    if which == "last":
        return last
    return best_whole(folder, Lineage.of(last).ranked_steps(), last, verify)


def best_whole(folder: RunFolder, ranked_steps: Sequence[int], last: Path, verify: Verify) -> Path:
    """The best checkpoint that can be used, or else the `last`. If that is not the best evaluation's, it says why."""
    paths = [folder.checkpoint(step) for step in ranked_steps]
    chosen = next((path for path in paths if path == last or not manifest.fault(path, verify)), last)
    if paths and chosen != paths[0]:
        fault = manifest.fault(paths[0], verify)
        console.warn(
            f"The best evaluation was at step {ranked_steps[0]}, but its checkpoint {fault}. "
            f"{chosen.name} takes its place. checkpoint.keep_best says how many of the best are kept."
        )
    return chosen


def added_files(checkpoint: Path) -> list[Path]:
    """The files that somebody has put into a checkpoint."""
    names = (path.name for path in checkpoint.iterdir()) if checkpoint.is_dir() else ()
    return [checkpoint / name for name in names if not (name.startswith(".") or manifest.is_format_file(name))]


def _finish_replacing(replaced: Path) -> None:
    final = replaced.with_name(replaced.name.removeprefix(".replaced-"))
    if final.exists():
        for path in added_files(replaced):
            path.rename(final / path.name)
        _remove(replaced)
    else:
        replaced.rename(final)


def _prefixed(path: Path, prefix: str) -> Path:
    return path.with_name(prefix + path.name)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
