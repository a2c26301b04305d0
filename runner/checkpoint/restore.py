"""From the mirror to the run folder: going on from a mirror that is ahead, and fetching what the folder has lost."""

import functools
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.attempts import Attempts, newest_lineage, rewinds_in, step_in_name
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged, Verify
from runner.checkpoint.remote import Listing, RemoteRun, describe_error
from runner.checkpoint.store import FETCHED, CheckpointStore, choose
from runner.runtime import console
from runner.runtime.errors import InputError, RunError
from runner.runtime.migrate import migrate_identity
from runner.runtime.privacy import copy_mode
from runner.runtime.run_folder import RunFolder, parse_line, step_name, write_atomically


class Restore:
    """Takes from the mirror what one launch needs.

    It never writes to the mirror. Until `apply`, it changes nothing in the run folder but a hidden download.

    Args:
        remote: The mirror.
        name: The run's name. A run whose folder is gone has nothing else to be known by.
        folder: The run folder.
    """

    def __init__(self, remote: RemoteRun, name: str, folder: RunFolder) -> None:
        self._remote = remote
        self._name = name
        self._folder = folder
        self._store = CheckpointStore(folder)
        self._attempts = Attempts(folder)
        self._given_up: list[int] = []  # this folder's steps that the mirror has since gone back behind
        self._fetched: Path | None = None  # the hidden download
        self.damaged: set[str] = set()  # the names of the mirror's checkpoints that have proved to be damaged

        # What `look` finds in the mirror. All of it is empty if there is nothing there yet.
        self.identity: dict[str, Any] = {}
        self._listing = Listing({}, [])
        self._history = b""
        self._summary = b""

    def look(self) -> None:
        """Read what the mirror holds, and refuse it if it is another run's. It raises whatever the client does."""
        identity = read_mirrored_identity(self._remote, self._folder)
        if not identity:
            return
        self._check_same_run(identity)
        self._listing = self._remote.listing()
        self._history = self._remote.read(self._folder.history.name) or b""
        self._summary = self._remote.read(self._folder.summary.name) or b""
        self.identity = identity

    def has_checkpoints(self) -> bool:
        """Return whether the mirror has a whole checkpoint."""
        return bool(self._listing.whole_steps())

    def _check_same_run(self, mirrored: dict[str, Any]) -> None:
        folder = self._folder
        local = folder.read_identity()
        original = RunFolder(Path(mirrored.get("path", "")))
        if "run_id" in local and (local.get("has_saved") or folder.checkpoint_steps()):
            is_same = local["run_id"] == mirrored["run_id"] and not folder.is_copy()
        else:
            # This folder is new, and may stand in for one that was lost, but not for one that is still there.
            original_exists = original.read_identity().get("run_id") == mirrored["run_id"]
            is_elsewhere = original_exists and not folder.is_at(mirrored)
            is_same = mirrored.get("name") == self._name and not is_elsewhere
        if not is_same:
            raise InputError(
                f"{self._remote.url} is the mirror of another run: {mirrored.get('name')}, which was in "
                f"{original.path}. Give this one a checkpoint.mirror of its own."
            )

    # Choosing the checkpoint to go on from

    def newest(self, verify: Verify) -> Path | None:
        """Return the checkpoint to go on from, if the mirror has a say in that: a later one, or one it went back to."""
        folder = self._folder
        local_identity = folder.read_identity()
        local_steps = not_given_up(folder.checkpoint_steps(), local_identity, self.identity)
        mirrored_steps = not_given_up(self._listing.whole_steps(), self.identity, local_identity)
        self._given_up = sorted(set(folder.checkpoint_steps()) - set(local_steps))
        if not self._given_up and not mirrored_steps:
            return None

        newest_local = self._newest_whole(local_steps, verify)
        ahead = [step for step in mirrored_steps if newest_local is None or step > newest_local]
        for step in reversed(ahead):
            fetched = self.fetch_hidden(step_name(step))
            if fetched:
                return fetched
        if newest_local is None:
            raise RunError(
                f"No checkpoint in {self._remote.url} is whole. To start over, give a new run_dir and mirror."
            )
        return folder.checkpoint(newest_local)

    def _newest_whole(self, steps: list[int], verify: Verify) -> int | None:
        for step in reversed(steps):
            if not manifest.fault(self._folder.checkpoint(step), verify):
                return step
        return None

    def fetch_hidden(self, name: str) -> Path | None:
        """Download a checkpoint into a hidden folder, and return that, or None if the mirror has no whole one."""
        if name not in self._listing.files:
            return None
        self._fetched = self._folder.checkpoints / f"{FETCHED}{name}"
        self._folder.checkpoints.mkdir(exist_ok=True)
        shutil.rmtree(self._fetched, ignore_errors=True)
        self._fetched.mkdir(mode=0o700)
        console.say(f"Fetching step {step_in_name(name)} from the mirror {self._remote.url}.")
        try:
            self._remote.download(name, self._fetched)
        except Damaged as error:
            console.warn(f"Step {step_in_name(name)} in the mirror is damaged: {error}. Passing over it.")
            self.damaged.add(name)
            self.discard()
        return self._fetched

    def discard(self) -> None:
        """Remove what was downloaded for a launch that does not take place."""
        if self._fetched:
            shutil.rmtree(self._fetched, ignore_errors=True)
            with suppress(OSError):
                self._folder.checkpoints.rmdir()
        self._fetched = None

    # Once the launch is accepted

    def apply(self, checkpoint: Path | None) -> None:
        """Bring the folder in line with the mirror. If `checkpoint` is the hidden download, it gets its step's name.

        The newest checkpoint comes last, so that a launch which is killed here is still behind, and does it all again.
        """
        if not self.identity:
            return
        self._attempts.set_aside(self._given_up)
        self._merge_identity()
        self._merge_history()
        if checkpoint is not None and checkpoint == self._fetched:
            self._commit_fetched(checkpoint)

    def _merge_identity(self) -> None:
        folder = self._folder
        local = folder.read_identity()
        rewinds = rewinds_in(self.identity)
        rewinds += [rewind for rewind in rewinds_in(local) if rewind not in rewinds]
        merged = self.identity | local | folder.place()
        merged["run_id"] = self.identity["run_id"]
        merged["rewinds"] = rewinds
        merged.pop("name", None)  # only the mirror needs it
        local.setdefault("rewinds", [])  # an empty list is no reason to write the file
        if merged != local:
            folder.update_identity(**merged)

    def _merge_history(self) -> None:
        path = self._folder.history
        local = path.read_bytes() if path.exists() else b""
        merged = merged_history(self._history, local)
        if merged != local:
            write_atomically(path, merged)

    def _commit_fetched(self, checkpoint: Path) -> None:
        head = Lineage.of(checkpoint)
        self._attempts.set_aside_others(head)
        summary = parse_line(self._summary)
        if summary:
            # Even a run that had finished must be launched, to write its weights again.
            self._folder.write_summary(summary | {"status": "interrupted"})
        copy_mode(self._folder.checkpoints, checkpoint)
        self._fetched = None
        self._store.commit(head.step, checkpoint)

    def fetch_lost(self, head: Lineage, keep_best: int) -> None:
        """Fetch the curve and the best checkpoints that led to `head`, where the folder lacks them."""
        self._fetch_curve(head)
        found = 0
        for step in head.ranked_steps():
            if found < keep_best and self.fetch(step, head):
                found += 1

    def fetch(self, step: int, head: Lineage) -> bool:
        """Fetch the checkpoint of `step` that led to `head`, if the folder lacks it. Return whether it has it now."""
        if manifest.looks_whole(self._folder.checkpoint(step)):
            return True
        for name in self._listing.whole_of(step):
            lineage = self._remote.lineage_of(name)
            if not lineage or not lineage.leads_to(head):
                continue
            console.say(f"Fetching step {step} from the mirror {self._remote.url}.")
            try:
                self._store.add(step, functools.partial(self._remote.download, name))
            except Damaged as error:
                console.warn(f"Step {step} in the mirror is damaged: {error}. Passing over it.")
            else:
                return True
        return False

    def _fetch_curve(self, head: Lineage) -> None:
        folder = self._folder
        if not self.identity or head.curve.is_in(folder.read_curve()):
            return
        set_aside = [f"checkpoints/{name}" for name in self._listing.curves]
        for name in (folder.metrics.name, *set_aside):
            curve = self._remote.read(name) or b""
            if head.curve.is_in(curve):
                write_atomically(folder.metrics, curve[: head.curve.length])
                return
        if not folder.metrics.exists():  # the mirror is behind, and has only the earlier part
            write_atomically(folder.metrics, self._shared_curve(head))

    def _shared_curve(self, head: Lineage) -> bytes:
        """Return the mirror's curve up to its newest checkpoint that led to `head`."""
        curve = self._remote.read(self._folder.metrics.name) or b""
        for step in reversed(self._listing.whole_steps()):
            lineage = self._remote.lineage_of(step_name(step))
            if lineage and lineage.leads_to(head):
                return curve[: lineage.curve.length] if lineage.curve.is_in(curve) else b""
        return b""


def choose_or_fetch(folder: RunFolder, which: str, verify: Verify = manifest.verify) -> Path:
    """Return the checkpoint that a user means. The best, or a step, is fetched if only the run's mirror has it."""
    url = folder.read_identity().get("mirror")
    if url and (which == "best" or which.isdecimal()):
        with suppress(Damaged):
            _fetch_if_lost(url, folder, which)
    return choose(folder, which, verify)


def _fetch_if_lost(url: str, folder: RunFolder, which: str) -> None:
    head = newest_lineage(folder)
    if head is None:
        return
    if which != "best":
        step = int(which)
    elif head.ranking:
        step = head.ranking[0].step
    else:
        return
    if manifest.looks_whole(folder.checkpoint(step)):
        return
    restore = Restore(RemoteRun(url, folder.config), str(head.config["name"]), folder)
    try:
        restore.look()
        restore.fetch(step, head)
    except Exception as error:
        console.warn(f"Step {step} cannot be fetched from the mirror {url}: {describe_error(error)}.")


def read_mirrored_identity(remote: RemoteRun, folder: RunFolder) -> dict[str, Any]:
    """Return the identity of the run in a mirror. It is empty if there is nothing there yet."""
    identity = parse_line(remote.read(folder.identity.name) or b"") or {}
    if "run_id" in identity:
        return migrate_identity(identity)
    small_files = (folder.identity, folder.config, folder.metrics, folder.history, folder.summary)
    if remote.listing().files or any(remote.read(path.name) is not None for path in small_files):
        raise InputError(f"{remote.url} holds files that this run did not write. Give another checkpoint.mirror.")
    return {}


def not_given_up(steps: list[int], identity: Mapping[str, Any], other_identity: Mapping[str, Any]) -> list[int]:
    """Return the steps of one side, the folder or the mirror, that the other side has not gone back behind since.

    Args:
        steps: The steps of the one side's checkpoints.
        identity: That side's identity.
        other_identity: The other side's identity.
    """
    known = rewinds_in(identity)
    went_back_to = [rewind["step"] for rewind in rewinds_in(other_identity) if rewind not in known]
    if not went_back_to:
        return list(steps)
    return [step for step in steps if step <= min(went_back_to)]


def merged_history(mirrored: bytes, local: bytes) -> bytes:
    """Return the folder's history.jsonl with the lines that only the mirror has, in the order of their times."""
    local_lines = local.splitlines(keepends=True)
    present = set(local_lines)
    lost_lines = [line for line in mirrored.splitlines(keepends=True) if line not in present and parse_line(line)]
    if not lost_lines:
        return local
    whole_lines = lost_lines + [line for line in local_lines if parse_line(line)]
    return b"".join(sorted(whole_lines, key=_time_of))


def _time_of(line: bytes) -> float:
    event = parse_line(line) or {}
    return float(event.get("time", 0))
