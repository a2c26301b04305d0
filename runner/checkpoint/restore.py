"""From the mirror to the run folder: going on from a mirror that is ahead, and fetching what the folder has lost."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.attempts import Attempts, rewinds_in, step_in_name
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged, Verify
from runner.checkpoint.remote import Listing, RemoteRun, step_name, told
from runner.checkpoint.store import FETCHED, CheckpointStore, choose
from runner.runtime import console
from runner.runtime.errors import InputError, RunError
from runner.runtime.privacy import copy_mode
from runner.runtime.run_folder import RunFolder, parse_line, read_object, write_atomically


class Restore:
    """What one launch takes from its mirror. Until `apply`, it changes nothing there, and here only a hidden folder.

    Args:
        remote: The mirror.
        name: The run's. A run whose folder is gone has nothing else to be known by.
        folder: The run folder.
    """

    def __init__(self, remote: RemoteRun, name: str, folder: RunFolder) -> None:
        self._remote = remote
        self._name = name
        self._folder = folder
        self._store = CheckpointStore(folder)
        self._attempts = Attempts(folder)
        self._listing = Listing({}, [])
        self._small_files: dict[Path, bytes | None] = {}
        self._given_up: list[int] = []  # this folder's steps that the mirror has since gone back behind
        self._fetched: Path | None = None
        self.identity: dict[str, Any] = {}  # the mirror's. It is empty if there is nothing there yet
        self.damaged: set[str] = set()  # the names of the mirror's checkpoints that have proved so

    def look(self) -> None:
        """Read what the mirror holds, and refuse another run's. It raises whatever the client does."""
        identity = identity_in(self._remote, self._folder)
        if identity:
            self._check_same_run(identity)
            self._listing = self._remote.listing()
            paths = self._folder.history, self._folder.summary
            self._small_files = {path: self._remote.read(path.name) for path in paths}
            self.identity = identity

    def has_checkpoints(self) -> bool:
        return bool(self._listing.whole_steps())

    def _check_same_run(self, theirs: dict[str, Any]) -> None:
        folder = self._folder
        ours = read_object(folder.identity)
        original = RunFolder(Path(theirs.get("path", "")))
        if "run_id" in ours and (ours.get("has_saved") or folder.checkpoint_steps()):
            is_same = ours["run_id"] == theirs["run_id"] and not folder.is_copy()
        else:
            is_elsewhere = read_object(original.identity).get("run_id") == theirs["run_id"] and not folder.is_at(theirs)
            is_same = theirs.get("name") == self._name and not is_elsewhere
        if not is_same:
            raise InputError(
                f"{self._remote.url} is the mirror of another run: {theirs.get('name')}, which was in {original.path}. "
                "Give this one a checkpoint.mirror of its own."
            )

    # Choosing the checkpoint to go on from

    def newest(self, verify: Verify) -> Path | None:
        """Return the checkpoint to go on from, if the mirror has a say in that: a later one, or one it went back to."""
        folder = self._folder
        ours = read_object(folder.identity)
        local = not_given_up(folder.checkpoint_steps(), ours, self.identity)
        mirrored = not_given_up(self._listing.whole_steps(), self.identity, ours)
        self._given_up = sorted(set(folder.checkpoint_steps()) - set(local))
        if not self._given_up and not mirrored:
            return None
        whole = next((step for step in reversed(local) if not manifest.fault(folder.checkpoint(step), verify)), -1)
        ahead = [step for step in mirrored if step > whole]
        for step in reversed(ahead):
            if fetched := self.fetch_unseen(step_name(step)):
                return fetched
        if whole < 0 and (ahead or self._given_up):
            raise RunError(
                f"No checkpoint in {self._remote.url} is whole. To start over, give a new run_dir and mirror."
            )
        return folder.checkpoint(whole) if whole >= 0 else None

    def fetch_unseen(self, name: str) -> Path | None:
        """Download a checkpoint into a hidden folder, and return that, or None if the mirror has no whole one."""
        if name not in self._listing.files:
            return None
        self._fetched = self._folder.checkpoints / f"{FETCHED}{name}"
        self._folder.checkpoints.mkdir(exist_ok=True)
        shutil.rmtree(self._fetched, ignore_errors=True)
        self._fetched.mkdir(mode=0o700)
        if not self._download(name, self._fetched):
            self.discard()
        return self._fetched

    def discard(self) -> None:
        """Remove what was downloaded for a launch that does not take place."""
        if self._fetched:
            shutil.rmtree(self._fetched, ignore_errors=True)
            with suppress(OSError):
                self._folder.checkpoints.rmdir()
        self._fetched = None

    def _download(self, name: str, target: Path) -> bool:
        console.say(f"Fetching step {step_in_name(name)} from the mirror {self._remote.url}.")
        try:
            self._remote.download(name, target)
        except Damaged as error:
            console.warn(f"Step {step_in_name(name)} in the mirror is damaged: {error}. Passing over it.")
            self.damaged.add(name)
            return False
        return True

    # Once the launch is accepted

    def apply(self, checkpoint: Path | None) -> Path | None:
        """Bring the folder in line with the mirror, and return where `checkpoint` is now.

        The newest checkpoint comes last, so that a launch which is killed here is still behind, and does it all again.
        """
        folder = self._folder
        if not self.identity:
            return checkpoint
        self._attempts.set_aside(self._given_up)
        ours = read_object(folder.identity)
        rewinds = rewinds_in(self.identity)
        rewinds += [rewind for rewind in rewinds_in(ours) if rewind not in rewinds]
        merged = self.identity | ours | folder.place() | {"run_id": self.identity["run_id"], "rewinds": rewinds}
        merged.pop("name", None)  # only the mirror needs it
        if merged != {"rewinds": []} | ours:
            folder.update_identity(**merged)
        history = folder.history.read_bytes() if folder.history.exists() else b""
        whole_history = merged_history(self._small_files[folder.history] or b"", history)
        if whole_history != history:
            write_atomically(folder.history, whole_history)
        if checkpoint is None or checkpoint != self._fetched:
            return checkpoint

        head = Lineage.of(checkpoint)
        self._attempts.set_aside_others(head)
        if summary := parse_line(self._small_files[folder.summary] or b""):
            folder.write_summary(summary | {"status": "interrupted"})  # if finished, its weights must be written again
        copy_mode(folder.checkpoints, checkpoint)
        self._fetched = None
        self._store.commit(head.step, checkpoint)
        return folder.checkpoint(head.step)

    def fetch_lost(self, head: Lineage, keep_best: int) -> None:
        """Fetch the curve and the best checkpoints that led to `head`, where the folder lacks them."""
        self._fetch_curve(head)
        found = 0
        for step in head.ranked_steps():
            if found < keep_best and self.fetch(step, head):
                found += 1

    def fetch(self, step: int, head: Lineage) -> bool:
        """See to it that the folder has the checkpoint of `step` that led to `head`. Return whether it has."""
        if not manifest.fault(self._folder.checkpoint(step), manifest.verify_sizes):
            return True
        for name in self._listing.whole_of(step):
            lineage = self._remote.lineage_of(name)
            if lineage and lineage.leads_to(head):
                console.say(f"Fetching step {step} from the mirror {self._remote.url}.")
                try:
                    self._store.add(step, partial(self._remote.download, name))
                    return True
                except Damaged as error:
                    console.warn(f"Step {step} in the mirror is damaged: {error}. Passing over it.")
        return False

    def _fetch_curve(self, head: Lineage) -> None:
        folder = self._folder
        if not self.identity or head.curve.is_in(folder.read_curve()):
            return
        names = [folder.metrics.name, *(f"checkpoints/{name}" for name in self._listing.curves)]
        curves = (self._remote.read(name) or b"" for name in names)
        curve = next(filter(head.curve.is_in, curves), None)
        if curve is not None:
            write_atomically(folder.metrics, curve[: head.curve.length])
        elif not folder.metrics.exists():  # the mirror is behind, and has the earlier part
            write_atomically(folder.metrics, self._curve_up_to_mirrors_part_of(head))

    def _curve_up_to_mirrors_part_of(self, head: Lineage) -> bytes:
        curve = self._remote.read(self._folder.metrics.name) or b""
        for step in reversed(self._listing.whole_steps()):
            lineage = self._remote.lineage_of(step_name(step))
            if lineage and lineage.leads_to(head):
                return curve[: lineage.curve.length] if lineage.curve.is_in(curve) else b""
        return b""


def choose_or_fetch(folder: RunFolder, which: str, verify: Verify = manifest.verify) -> Path:
    """Return the checkpoint that a user means. The best, or a step, is fetched if only the run's mirror has it."""
    url = read_object(folder.identity).get("mirror")
    newest = next((step for step in reversed(folder.checkpoint_steps()) if not _is_lacking(folder, step)), None)
    if url and newest is not None and (which == "best" or which.isdecimal()):
        with suppress(Damaged):
            head = Lineage.of(folder.checkpoint(newest))
            wanted = head.ranked_steps()[:1] if which == "best" else [int(which)]
            if wanted and _is_lacking(folder, wanted[0]):
                _fetch_one(RemoteRun(url, folder.config), folder, wanted[0], head)
    return choose(folder, which, verify)


def _fetch_one(remote: RemoteRun, folder: RunFolder, step: int, head: Lineage) -> None:
    restore = Restore(remote, str(head.config["name"]), folder)
    try:
        restore.look()
        restore.fetch(step, head)
    except Exception as error:
        console.warn(f"Step {step} cannot be fetched from the mirror {remote.url}: {told(error)}.")


def _is_lacking(folder: RunFolder, step: int) -> bool:
    return manifest.fault(folder.checkpoint(step), manifest.verify_sizes) is not None


def identity_in(remote: RemoteRun, folder: RunFolder) -> dict[str, Any]:
    """Return the identity of the run in a mirror, which is empty if there is nothing there yet."""
    identity = parse_line(remote.read(folder.identity.name) or b"") or {}
    if "run_id" in identity:
        return identity
    paths = folder.identity, folder.config, folder.metrics, folder.history, folder.summary
    if remote.listing().files or any(remote.read(path.name) is not None for path in paths):
        raise InputError(f"{remote.url} holds files that this run did not write. Give another checkpoint.mirror.")
    return {}


def not_given_up(steps: list[int], identity: Mapping[str, Any], other: Mapping[str, Any]) -> list[int]:
    """Return those of one side's steps that the other side has not given up since, by going back behind them."""
    known = rewinds_in(identity)
    unknown = [rewind["step"] for rewind in rewinds_in(other) if rewind not in known]
    return [step for step in steps if step <= min(unknown, default=step)]


def merged_history(mirrored: bytes, local: bytes) -> bytes:
    """Return the folder's history.jsonl with the lines that only the mirror has, in the order of their times."""
    lines = local.splitlines(keepends=True)
    present = set(lines)
    lost = [line for line in mirrored.splitlines(keepends=True) if line not in present and parse_line(line)]
    if not lost:
        return local
    whole = filter(parse_line, [*lost, *lines])
    return b"".join(sorted(whole, key=lambda line: (parse_line(line) or {}).get("time", 0)))
