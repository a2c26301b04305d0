"""`checkpoint.mirror`: rank zero keeps a copy of the run elsewhere, and takes the run from there if that is ahead."""

import re
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.manifest import MANIFEST, VALUES, Damaged, Verify
from runner.checkpoint.remote import RemoteRun, name_in
from runner.checkpoint.store import KEEP, CheckpointStore, added_files, surplus
from runner.config.schema import CheckpointSection
from runner.runtime import console
from runner.runtime.errors import InputError, RunError
from runner.runtime.run_folder import RunFolder, parse_line, read_object, to_json, write_atomically

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 120


class Mirror:
    """The copy of one run. A thread brings it up to date after each save, and tries again after an outage.

    Args:
        url: Where it is.
        name: The run's. A run whose folder is gone has nothing else to be known by.
        settings: The config's `checkpoint`.
        folder: The run folder.
    """

    def __init__(self, url: str, name: str, settings: CheckpointSection, folder: RunFolder) -> None:
        self._url, self._name, self._settings, self._folder = url, name, settings, folder
        self._remote, self._store = RemoteRun(url), CheckpointStore(folder)
        self._thread = threading.Thread(target=self._keep_up, name="lockstep-mirror", daemon=True)
        self._woken = threading.Event()
        self._is_ending = self._is_given_up = self._is_current = False
        self._error: str | None = None  # of the outage that is going on
        self._uploading: int | None = None
        self._newest: int | None = None  # the step that the mirror is known to have

    # At the start of a launch

    def restore(self, verify: Verify, may_resume: bool) -> bool:
        """Refuse another run's mirror, and bring the folder up to this run's. Returns whether the folder changed."""
        try:
            return self._restore(verify, may_resume)
        except RunError:
            raise
        except Exception as error:
            if self._folder.checkpoint_steps():
                self._note_outage(error)
                return False
            raise RunError(
                f"The mirror {self._url} cannot be read: {_told(error)}. It may hold this run, so the run does not "
                "start over. Try again, check the URL and your credentials, or set checkpoint.mirror=null."
            ) from None

    def _restore(self, verify: Verify, may_resume: bool) -> bool:
        folder, ours, theirs = self._folder, read_object(self._folder.identity), self._identity()
        if not theirs:
            return False
        self._check_same_run(ours, theirs)
        steps = [step for step, names in self._remote.checkpoints().items() if MANIFEST in names]
        if steps and not may_resume:
            raise InputError(
                f"The mirror {self._url} already holds a run, and train.resume is never. "
                "Give a new checkpoint.mirror, or set train.resume=auto to continue it."
            )
        kept = _kept(folder.checkpoint_steps(), ours, theirs)
        whole = next((step for step in reversed(kept) if not manifest.fault(folder.checkpoint(step), verify)), -1)
        ahead = [step for step in _kept(steps, theirs, ours) if step > whole]
        if not ahead and kept == folder.checkpoint_steps():
            if ours.get("run_id") != theirs["run_id"]:
                folder.update_identity(run_id=theirs["run_id"], **folder.place())
            return False
        self._store.set_aside_after(max(kept, default=-1))
        rewinds = max(ours.get("rewinds", []), theirs.get("rewinds", []), key=len)
        folder.update_identity(**(theirs | folder.place() | {"rewinds": rewinds}))
        self._fetch_small_files()
        if not any(self._fetch_with_best(step, steps) for step in reversed(ahead)) and whole < 0:
            raise RunError(f"No checkpoint in {self._url} is whole. To start over, give a new run_dir and mirror.")
        return True

    def _identity(self) -> dict[str, Any]:
        """The mirror's. It is empty if there is nothing there yet."""
        folder = self._folder
        if "run_id" in (identity := parse_line(self._remote.read(folder.identity.name) or b"") or {}):
            return identity
        names = [path.name for path in (folder.identity, *self._small_files())]
        if self._remote.checkpoints() or any(self._remote.read(name) is not None for name in names):
            raise InputError(f"{self._url} holds files that this run did not write. Give another checkpoint.mirror.")
        return {}

    def _check_same_run(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        folder, original = self._folder, RunFolder(Path(theirs.get("path", "")))
        if "run_id" in ours and (ours.get("has_saved") or folder.checkpoint_steps()):
            is_same = ours["run_id"] == theirs["run_id"] and not folder.is_copy()
        else:
            is_elsewhere = read_object(original.identity).get("run_id") == theirs["run_id"] and not folder.is_at(theirs)
            is_same = theirs.get("name") == self._name and not is_elsewhere
        if not is_same:
            raise InputError(
                f"{self._url} is the mirror of another run: {theirs.get('name')}, which was in {original.path}. "
                "Give this one a checkpoint.mirror of its own."
            )

    def _fetch_small_files(self) -> None:
        folder = self._folder
        for path in (folder.metrics, folder.history, folder.summary):
            if (content := self._remote.read(path.name)) is not None:
                write_atomically(path, content)
        if (summary := folder.read_summary()).get("status") == "finished":  # the final weights must be written again
            folder.write_summary(summary | {"status": "interrupted"})

    def _fetch_with_best(self, step: int, steps: list[int]) -> bool:
        """The newest comes last, so that a launch which is killed here is still behind, and does it all again."""
        ranked = []
        with suppress(ValueError, LookupError, TypeError):  # the checksum will tell
            ranked = [each for _, each, _ in manifest.ranking_in(self._remote.read(name_in(step, VALUES)) or b"")]
        for best in [each for each in ranked if each in steps][: self._settings.keep_best]:
            if best != step and manifest.fault(self._folder.checkpoint(best), manifest.verify_sizes):
                self._fetch(best)
        return self._fetch(step)

    def _fetch(self, step: int) -> bool:
        console.say(f"Fetching step {step} from the mirror {self._url}.")
        try:
            self._store.add(step, partial(self._remote.download, step))
        except Damaged as error:
            console.warn(f"Step {step} in the mirror is damaged: {error}. Passing over it.")
            self._remote.remove(step, [MANIFEST])
            return False
        return True

    # During it

    def wake(self) -> None:
        """Have the mirror brought up to date. The launch must have been accepted."""
        self._woken.set()
        if not self._thread.ident:
            self._thread.start()

    def in_use(self) -> list[int]:
        """The step that is being copied. Pruning it would keep a slow mirror from ever getting a whole one."""
        return [] if (step := self._uploading) is None else [step]

    def _keep_up(self) -> None:
        delay: float | None = None
        while not self._is_given_up:
            self._woken.wait(delay)
            self._woken.clear()
            is_last, self._is_current = self._is_ending, False
            try:
                self._update()
            except Exception as error:
                self._note_outage(error)
                delay = min(2 * delay, _LAST_RETRY_SECONDS) if delay else _FIRST_RETRY_SECONDS
            else:
                if self._error:
                    console.say(f"The mirror {self._url} can be written again.")
                delay = self._error = None
            finally:
                self._uploading = None
            if is_last and not self._woken.is_set():
                return

    def _note_outage(self, error: Exception) -> None:
        if not (self._error or self._is_ending):
            console.warn(f"The mirror {self._url} is behind: {_told(error)}. Training goes on, and it will catch up.")
        self._error, self._remote = _told(error), RemoteRun(self._url)  # with a new connection

    def _update(self) -> None:
        folder, remote = self._folder, self._remote
        ours, theirs = read_object(folder.identity) | {"name": self._name}, self._identity()
        if theirs.get("run_id", ours["run_id"]) != ours["run_id"]:
            raise RunError(f"another run, {theirs.get('name')}, has taken it")
        steps, copies = folder.checkpoint_steps(), remote.checkpoints()
        for step in copies.keys() - set(_kept(list(copies), theirs, ours)):
            remote.remove(step, filter(_is_ours, copies.pop(step)))
        self._newest = max((step for step, names in copies.items() if MANIFEST in names), default=None)
        if (self._newest or 0) > max(steps, default=0) or len(theirs.get("rewinds", ())) > len(ours.get("rewinds", ())):
            raise RunError("it has a later checkpoint than this folder, and is left as it is")
        if ours != theirs:
            remote.write(folder.identity.name, to_json(ours, indent=2).encode())
        for path in filter(Path.exists, self._small_files()):  # first, so that the curve covers every checkpoint
            remote.write(path.name, path.read_bytes())
        for step in reversed(steps):
            self._upload(step, copies.setdefault(step, set()))
            if step == steps[-1] and not self._is_given_up:
                self._newest = step
                self._prune(remote.checkpoints(), step)
            if self._woken.is_set() or self._is_given_up:  # a newer one comes first
                return
        if steps:
            self._prune(remote.checkpoints(), steps[-1])
        self._is_current = True

    def _upload(self, step: int, present: set[str]) -> None:
        self._uploading, path = step, self._folder.checkpoint(step)
        try:
            if KEEP not in present and added_files(path):
                self._remote.write(name_in(step, KEEP), b"This checkpoint is not pruned while this file is here.\n")
            self._remote.upload(path, step, present, lambda: not self._is_given_up)
        except (FileNotFoundError, Damaged):
            if step == self._folder.checkpoint_steps()[-1] or not manifest.fault(path, manifest.verify_sizes):
                raise

    def _prune(self, copies: dict[int, set[str]], newest: int) -> None:
        """By the run's rules, and not by what its folder has left: a purge of scratch must not reach the mirror."""
        whole, settings = [step for step, names in copies.items() if MANIFEST in names], self._settings
        ranked = [step for _, step, _ in manifest.ranking(self._folder.checkpoint(newest))]
        unwanted = surplus(whole, settings.keep, ranked, settings.keep_best) | (copies.keys() - whole)
        for step in unwanted.difference(self._folder.checkpoint_steps()):
            if all(map(manifest.is_format_file, copies[step])):
                self._remote.remove(step, copies[step])

    def _small_files(self) -> list[Path]:
        return [self._folder.config, self._folder.metrics, self._folder.history, self._folder.summary]

    # At its end

    def close(self, seconds: float) -> None:
        """Make one more attempt, wait for it this long at most, and say how far the mirror is."""
        self._is_ending = True
        self.wake()
        try:
            self._thread.join(seconds)
        finally:
            self._is_given_up = True
        reached = "no known checkpoint" if self._newest is None else f"step {self._newest}"
        if self._is_current and not self._thread.is_alive():
            console.say(f"The mirror {self._url} is up to date, with {reached}.")
            return
        cause = f"the wait of {seconds:g} s is over" if self._thread.is_alive() else self._error
        console.warn(
            f"The mirror {self._url} has {reached}, and is not up to date: {cause}. The same command catches up."
        )


def _kept(steps: list[int], own: dict[str, Any], other: dict[str, Any]) -> list[int]:
    """Those of one side's steps that the other side has not given up since, by going back. Each has an identity."""
    newer = other.get("rewinds", [])[len(own.get("rewinds", [])) :]
    return [step for step in steps if all(step <= each for each in newer)]


def _is_ours(name: str) -> bool:
    return name == KEEP or manifest.is_format_file(name)


def _told(error: Exception) -> str:
    """An error's text without any URL's query or password, since a job's log is in the run folder."""
    return re.sub(r"\?\S+=\S+|(?<=://)[^/\s]*@", "", str(error) or type(error).__name__).rstrip(".")
