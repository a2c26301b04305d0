"""The checkpoints of a run folder. A `step-` name is only ever given to a whole one, by a rename."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from runner.checkpoint import format
from runner.runtime import console
from runner.runtime.errors import InputError, RunError
from runner.runtime.run_folder import RunFolder, sync


class CheckpointStore:
    """Writes, finds and prunes the checkpoints of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def write(self, step: int, contents: format.Contents, shard_bytes: int) -> None:
        final = self._folder.checkpoint(step)
        partial, replaced = _prefixed(final, ".partial-"), _prefixed(final, ".replaced-")
        try:
            _remove(partial)
            partial.mkdir(parents=True)
            format.write(partial, step, contents, shard_bytes)
            if self._folder.metrics.exists():  # the checkpoint says how long this file is
                sync(self._folder.metrics)
            if final.exists():  # saved before this step's validation, and now after it
                final.rename(replaced)
            partial.rename(final)
            sync(final.parent)
        finally:
            _remove(partial)
            self.recover()

    def recover(self) -> None:
        """Finish or undo what a crash left half done."""
        for replaced in self._folder.checkpoints.glob(".replaced-step-*"):
            final = replaced.with_name(replaced.name.removeprefix(".replaced-"))
            if final.exists():
                _remove(replaced)
            else:
                replaced.rename(final)
        for pattern in (".partial-*", ".deleted-*"):
            for leftover in self._folder.checkpoints.glob(pattern):
                _remove(leftover)

    def prune(self, keep: int, ranked_steps: Sequence[int], keep_best: int) -> None:
        steps = self._folder.checkpoint_steps()
        kept = {*steps[-keep:], *[step for step in ranked_steps if step in steps][:keep_best]}
        for step in set(steps) - kept:
            path = self._folder.checkpoint(step)
            _remove(path.rename(_prefixed(path, ".deleted-")))

    def newest_whole(self) -> Path | None:
        faults = []
        for step in reversed(self._folder.checkpoint_steps()):
            path = self._folder.checkpoint(step)
            try:
                format.verify(path)
            except format.Damaged as error:
                faults.append(f"{path} is damaged: {error}.")
                continue
            for fault in faults:
                console.warn(f"{fault} Passing over it.")
            return path
        if faults:
            advice = "No checkpoint is whole. Restore one from a backup, or give a new run_dir to start over."
            raise RunError("\n".join([*faults, advice]))
        return None

    def set_aside_after(self, step: int) -> None:
        """The run goes on from `step`, so later checkpoints are damaged or of another history. None is deleted."""
        for later in self._folder.checkpoint_steps():
            if later > step:
                aside = path = self._folder.checkpoint(later)
                while aside.exists():
                    aside = _prefixed(aside, "set-aside-")
                console.say(f"Moved {path.name} to {path.rename(aside)}.")


def verified(path: Path) -> Path:
    """`path`, which a user has named, if it is a whole checkpoint."""
    if not path.is_dir():
        raise InputError(f"There is no checkpoint at {path}. Give a folder such as runs/gpt/checkpoints/step-00000100.")
    try:
        format.verify(path)
    except format.Damaged as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}. Choose another.") from None
    return path


def choose(folder: RunFolder, which: str) -> Path:
    """The checkpoint that a user means by `best`, `last`, a step, a name or a path."""
    if which not in ("best", "last"):
        named = folder.checkpoint(int(which)) if which.isdecimal() else folder.checkpoints / which
        path = named if named.exists() or which.isdecimal() else Path(which).absolute()
        if not which or not path.exists():
            choices = ", ".join(["best", "last", *map(str, folder.checkpoint_steps())])
            raise InputError(f"There is no checkpoint at {path if which else 'an empty path'}. Choose from: {choices}.")
        return verified(path)
    last = CheckpointStore(folder).newest_whole()
    if last is None:
        raise InputError(f"{folder.path} has no checkpoint yet. Let the run save one first.")
    ranking = format.Checkpoint(last)["state/validation"]["ranking"] if which == "best" else []
    best = next((path for _, step, _ in ranking if (path := folder.checkpoint(step)).exists()), last)
    return last if best == last else verified(best)


def _prefixed(path: Path, prefix: str) -> Path:
    return path.with_name(prefix + path.name)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
