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
from runner.runtime.run_folder import RunFolder, step_name, sync

KEEP = "keep"  # the file that keeps a checkpoint from being pruned

# How the names of hidden checkpoints begin.
FETCHED = ".fetched-"  # a download for a launch that may yet be refused
_PARTIAL = ".partial-"  # one that is being written
_REPLACED = ".replaced-"  # one whose step is being saved again
_DELETED = ".deleted-"  # one that is being removed


class CheckpointStore:
    """Writes, finds and prunes the checkpoints of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pinned: set[int] = set()  # so that a save does not look into every milestone again

    def partial(self, step: int, token: str) -> Path:
        """Return the folder in which to write a checkpoint.

        With a new `token`, no node has seen that name before, or still writes under it.
        """
        return self._folder.checkpoints / f"{_PARTIAL}{step_name(step)}-{token}"

    def make_room(self, partial: Path) -> None:
        """Make the folder in which a checkpoint is written. Any number of ranks may call this."""
        partial.parent.mkdir(exist_ok=True)  # and no parents, if the run folder has been moved from under the run
        partial.mkdir(exist_ok=True)

    def discard(self, partial: Path) -> None:
        """Remove the folder in which a checkpoint was written, unless it has been committed."""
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

    def finish(self, step: int, partial: Path, files: manifest.Files, keep_every_steps: int | None) -> None:
        """Give the `files` that a run has written their manifest, and make them the checkpoint of `step`."""
        if keep_every_steps and step % keep_every_steps == 0:
            pin(partial, "checkpoint.keep_every_steps keeps this checkpoint.")
        manifest.write(partial, step, files)
        self.commit(step, partial)
        self._folder.record("save", step=step)

    def commit(self, step: int, partial: Path) -> None:
        """Make `partial` the checkpoint of `step`. All of its files must be on disk."""
        folder = self._folder
        final = folder.checkpoint(step)
        replaced = final.with_name(_REPLACED + final.name)
        try:
            if folder.metrics.exists():  # the checkpoint says how long this file is
                sync(folder.metrics)
            if final.exists():  # it was saved before this step's validation, and is now saved after it
                final.rename(replaced)
            partial.rename(final)
            sync(final.parent)
        finally:
            if replaced.exists():
                _finish_replacing(replaced)
        if not folder.read_identity().get("has_saved"):
            with suppress(OSError):
                folder.update_identity(has_saved=True)

    def copy_in(self, source: Path, step: int) -> None:
        """Copy a checkpoint from elsewhere. No link is made, so nothing that is done to either reaches the other."""

        def copy(target: Path) -> None:
            for name in (*manifest.listed_files(source), manifest.MANIFEST):
                shutil.copyfile(source / name, target / name)
                sync(target / name)
            if (source / KEEP).is_file():  # a milestone stays one
                shutil.copyfile(source / KEEP, target / KEEP)

        self.add(step, copy)

    def recover(self) -> None:
        """Finish or undo what a crash left half done."""
        checkpoints = self._folder.checkpoints
        for replaced in checkpoints.glob(f"{_REPLACED}step-*"):
            _finish_replacing(replaced)
        for pattern in (f"{_PARTIAL}step-*", f"{_DELETED}step-*", f"{FETCHED}*"):
            for leftover in checkpoints.glob(pattern):
                _remove(leftover)

    def prune(self, keep: int, ranked_steps: Sequence[int], keep_best: int, in_use: Iterable[int]) -> None:
        """Delete all checkpoints but the newest, the best, those `in_use`, and those that somebody added a file to."""
        unwanted = surplus(self._folder.checkpoint_steps(), keep, ranked_steps, keep_best)
        for step in unwanted.difference(in_use, self._pinned):
            path = self._folder.checkpoint(step)
            if added_files(path):
                self._pinned.add(step)
            else:
                hidden = path.rename(path.with_name(_DELETED + path.name))
                _remove(hidden)

    def newest_whole(self, verify: Verify = manifest.verify) -> Path | None:
        """Return the newest whole checkpoint, or None if there is no checkpoint at all. Raise if all are damaged."""
        faults: list[str] = []
        for step in reversed(self._folder.checkpoint_steps()):
            path = self._folder.checkpoint(step)
            fault = manifest.fault(path, verify)
            if fault is None:
                for sentence in faults:
                    console.warn(f"{sentence} Passing over it.")
                return path
            faults.append(f"{path} {fault}.")
        if faults:
            advice = "No checkpoint is whole. Restore one from a backup, or give a new run_dir to start over."
            raise RunError("\n".join([*faults, advice]))
        return None

    def whole_near(self, step: int, verify: Verify) -> Path:
        """Return the newest whole checkpoint up to `step`, or else the oldest after it."""
        steps = self._folder.checkpoint_steps()
        earlier = [saved for saved in steps if saved <= step]
        for saved in (*reversed(earlier), *steps[len(earlier) :]):
            if manifest.fault(self._folder.checkpoint(saved), verify) is None:
                return self._folder.checkpoint(saved)
        raise RunError(f"The run is to go back to step {step}, but {self._folder.checkpoints} has no whole checkpoint.")


def _finish_replacing(replaced: Path) -> None:
    """Remove a checkpoint whose successor is in place, but for the files added to it. Without one, put it back."""
    final = replaced.with_name(replaced.name.removeprefix(_REPLACED))
    if final.exists():
        for path in added_files(replaced):
            path.rename(final / path.name)
        _remove(replaced)
    else:
        replaced.rename(final)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


# What to keep


def surplus(steps: Sequence[int], keep: int, ranked_steps: Sequence[int], keep_best: int) -> set[int]:
    """Return the steps that are neither among the newest nor among the best. `steps` has the oldest first."""
    newest = steps[-keep:]
    best = [step for step in ranked_steps if step in steps][:keep_best]
    return set(steps).difference(newest, best)


def pin(checkpoint: Path, reason: str) -> None:
    """Keep a checkpoint from being pruned."""
    if checkpoint.is_dir() and not (checkpoint / KEEP).exists():
        (checkpoint / KEEP).write_text(f"{reason} It is not pruned while this file is here.\n")


def added_files(checkpoint: Path) -> list[Path]:
    """Return the files that somebody has put into a checkpoint, less hidden ones."""
    if not checkpoint.is_dir():
        return []
    visible = [path for path in checkpoint.iterdir() if not path.name.startswith(".")]
    return [path for path in visible if not manifest.is_format_file(path.name)]


# Which checkpoint a user means


def verified(path: Path, verify: Verify = manifest.verify) -> Path:
    """Return a path that a user has named, or raise if it is not a whole checkpoint."""
    if not path.is_dir():
        raise InputError(f"There is no checkpoint at {path}. Give a folder such as runs/gpt/checkpoints/step-00000100.")
    try:
        verify(path)
    except manifest.Damaged as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}. Choose another.") from None
    return path


def choose(folder: RunFolder, which: str, verify: Verify = manifest.verify) -> Path:
    """Return the checkpoint that a user means by `best`, `last`, a step, a name or a path."""
    if which not in ("best", "last"):
        return verified(_find_named(folder, which), verify)
    last = CheckpointStore(folder).newest_whole(verify)
    if last is None:
        raise InputError(f"{folder.path} has no checkpoint. Let the run save one, or put back those that it had.")
    if which == "last":
        return last
    return best_whole(folder, Lineage.of(last).ranked_steps(), last, verify)


def _find_named(folder: RunFolder, which: str) -> Path:
    """Return what a step, a name among the run's checkpoints or a path stands for. Raise if nothing is there."""
    if which.isdecimal():
        path = folder.checkpoint(int(which))
    elif (folder.checkpoints / which).exists():
        path = folder.checkpoints / which
    else:
        path = Path(which).absolute()
    if which and path.exists():
        return path
    place = path if which else "an empty path"
    choices = ", ".join(["best", "last", *map(str, folder.checkpoint_steps())])
    raise InputError(f"There is no checkpoint at {place}. Choose from: {choices}.")


def best_whole(folder: RunFolder, ranked_steps: Sequence[int], last: Path, verify: Verify) -> Path:
    """Return the best checkpoint that can be used, or else `last`. Warn if that is not the best evaluation's."""
    ranked = [folder.checkpoint(step) for step in ranked_steps]
    chosen = last
    for path in ranked:
        if path == last or not manifest.fault(path, verify):
            chosen = path
            break
    if ranked and chosen != ranked[0]:
        fault = manifest.fault(ranked[0], verify)
        console.warn(
            f"The best evaluation was at step {ranked_steps[0]}, but its checkpoint {fault}. "
            f"{chosen.name} takes its place. checkpoint.keep_best says how many of the best are kept."
        )
    return chosen
