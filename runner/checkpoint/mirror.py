"""`checkpoint.mirror`: rank zero keeps a backup of the run elsewhere. `restore.py` has the way back.

The mirror deletes a checkpoint only by the run's own rules of what to keep, and never because the folder lacks it.
What the run has given up is set aside there, as it is in the folder.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.attempts import curve_name, rewinds_in
from runner.checkpoint.lineage import CurveMark, Lineage
from runner.checkpoint.manifest import MANIFEST, Damaged
from runner.checkpoint.remote import Listing, RemoteRun, describe_error
from runner.checkpoint.restore import merged_history, not_given_up, read_mirrored_identity
from runner.checkpoint.store import KEEP, added_files, surplus
from runner.config.schema import CheckpointSection
from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.run_folder import RunFolder, step_name, to_json

_FIRST_RETRY_SECONDS = 2
_LAST_RETRY_SECONDS = 120


class Mirror:
    """The backup of one run. A thread brings it up to date after each save, and tries again after an outage.

    Args:
        remote: Where the backup is.
        name: The run's name.
        settings: The config's `checkpoint` section.
        folder: The run folder.
    """

    def __init__(self, remote: RemoteRun, name: str, settings: CheckpointSection, folder: RunFolder) -> None:
        self._remote = remote
        self._name = name
        self._settings = settings
        self._folder = folder
        self.damaged: set[str] = set()  # the names of the mirror's checkpoints that are to be written again

        self._thread = threading.Thread(target=self._keep_up, name="lockstep-mirror", daemon=True)
        self._woken = threading.Event()
        self._is_ending = False
        self._is_abandoned = False
        self._is_current = False
        self._error: str | None = None  # of the outage that is going on
        self._uploading: int | None = None  # the step that is being copied
        self._newest: int | None = None  # the newest step that the mirror is known to have

        # What this launch has learned of the mirror. An outage drops the listing, and all of it is then read again.
        self._listing: Listing | None = None
        self._curve: CurveMark | None = None  # the part of its curve that its checkpoints need
        self._history = b""
        self._settled: set[int] = set()  # the steps whose copies are equal to the folder's, and will stay so

    # Called by the run

    def wake(self) -> None:
        """Have the mirror brought up to date. The launch must have been accepted."""
        self._woken.set()
        if not self._thread.ident:
            self._thread.start()

    def in_use(self) -> list[int]:
        """Return the step that is being copied. If that were pruned, a slow mirror would never get a whole one."""
        step = self._uploading
        return [] if step is None else [step]

    def note_outage(self, error: Exception) -> None:
        """Warn of an outage once, and have the next attempt start afresh with a new connection."""
        cause = describe_error(error)
        if not (self._error or self._is_ending):
            console.warn(f"The mirror {self._remote.url} is behind: {cause}. Training goes on, and it will catch up.")
        self._error = cause
        self._listing = None
        self._remote.reconnect()

    def close(self, seconds: float) -> str | None:
        """Make one more attempt, and wait for it this long at most. Return what the mirror lacks, if anything."""
        self._is_ending = True
        self.wake()
        self._thread.join(seconds)
        reached = "no known checkpoint" if self._newest is None else f"step {self._newest}"
        if self._is_current and not self._thread.is_alive():
            console.say(f"The mirror {self._remote.url} is up to date, with {reached}.")
            return None
        cause = f"the wait of {seconds:g} s is over" if self._thread.is_alive() else self._error
        return (
            f"The mirror {self._remote.url} has {reached}, and is not up to date: {cause}. The same command catches up."
        )

    def abandon(self) -> None:
        """End the thread, without waiting for it."""
        self._is_abandoned = True
        self._woken.set()

    # The thread

    def _keep_up(self) -> None:
        retry_seconds: float | None = None  # None while there is no outage
        while True:
            self._woken.wait(retry_seconds)
            self._woken.clear()
            if self._is_abandoned:
                return
            is_last = self._is_ending
            if is_last:  # success is reported only of what is really there
                self._listing = None
            if self._try_update():
                retry_seconds = None
            elif retry_seconds is None:
                retry_seconds = _FIRST_RETRY_SECONDS
            else:
                retry_seconds = min(2 * retry_seconds, _LAST_RETRY_SECONDS)
            if is_last and not self._woken.is_set():
                return

    def _try_update(self) -> bool:
        """Update the mirror, and return whether that went without an error."""
        self._is_current = False
        try:
            self._is_current = self._update()
        except Exception as error:
            self.note_outage(error)
            return False
        finally:
            self._uploading = None
        if self._error:
            console.say(f"The mirror {self._remote.url} can be written again.")
        self._error = None
        return True

    def _update(self) -> bool:
        """Copy what the mirror lacks, and return whether it has everything now.

        It stops early if the run has saved meanwhile, since the newest checkpoint comes first.
        """
        folder = self._folder
        local_identity = folder.read_identity() | {"name": self._name}
        mirrored_identity = read_mirrored_identity(self._remote, folder)
        run_id = local_identity["run_id"]
        if mirrored_identity and mirrored_identity["run_id"] != run_id:
            raise RunError(f"another run, {mirrored_identity.get('name')}, has taken it")
        steps = folder.checkpoint_steps()
        if not steps and local_identity.get("has_saved"):
            raise RunError("the run's own checkpoints are gone")
        if not steps:  # the launch may yet be refused
            return True

        head = Lineage.of(folder.checkpoint(steps[-1]))
        has_gone_back = rewinds_in(local_identity) != rewinds_in(mirrored_identity)
        if self._listing is None or not mirrored_identity or has_gone_back:
            self._listing = self._reconcile(head, local_identity, mirrored_identity)
        listing = self._listing
        if local_identity != mirrored_identity:
            self._remote.write(folder.identity.name, to_json(local_identity, indent=2).encode())
        self._send_small_files(head)  # first, so that the curve covers every checkpoint

        for step in reversed(steps):
            if step in self._settled:
                continue
            is_newest = step == head.step
            is_copied = self._send_checkpoint(step, listing, is_newest)
            if is_copied and is_newest:
                self._newest = step
                self._prune(listing, head)
            if self._woken.is_set() or self._is_abandoned:
                return False
        self._prune(listing, head)
        return self._newest == head.step

    def _reconcile(self, head: Lineage, local_identity: dict[str, Any], mirrored_identity: dict[str, Any]) -> Listing:
        """Find out what the mirror holds, and set aside what did not lead to the folder's newest checkpoint, `head`."""
        remote = self._remote
        listing = remote.listing()
        self._settled.clear()
        for name in self.damaged & listing.files.keys():
            remote.remove(name, [MANIFEST])
            listing.files[name].discard(MANIFEST)
        self.damaged.clear()

        whole_steps = listing.whole_steps()
        self._newest = max(not_given_up(whole_steps, mirrored_identity, local_identity), default=None)
        known_rewinds = rewinds_in(local_identity)
        has_gone_back = any(rewind not in known_rewinds for rewind in rewinds_in(mirrored_identity))
        is_ahead = self._newest is not None and self._newest > head.step
        if has_gone_back or is_ahead:
            raise RunError("it has a later checkpoint than this folder, and is left as it is")

        lineages = {step: remote.lineage_of(step_name(step)) for step in whole_steps}
        mirrored_head = lineages[whole_steps[-1]] if whole_steps else None
        self._curve = mirrored_head.curve if mirrored_head else None
        self._history = remote.read(self._folder.history.name) or b""
        for step, lineage in reversed(lineages.items()):
            if lineage and not lineage.leads_to(head):
                remote.set_aside(step_name(step), listing)
        if mirrored_head and not mirrored_head.leads_to(head):  # that attempt's best is not beaten by this one's
            for step in set(mirrored_head.best_steps()).intersection(listing.whole_steps()):
                remote.pin(step_name(step), listing)
        self._newest = max(listing.whole_steps(), default=None)
        return listing

    def _send_small_files(self, head: Lineage) -> None:
        folder = self._folder
        with suppress(FileNotFoundError):
            self._send_curve(head)
        with suppress(FileNotFoundError):
            self._history = merged_history(self._history, folder.history.read_bytes())
            self._remote.write(folder.history.name, self._history)
        for path in (folder.config, folder.summary):
            if path.exists():
                self._remote.write(path.name, path.read_bytes())

    def _send_curve(self, head: Lineage) -> None:
        """Copy metrics.jsonl. The mirror's is set aside first if its checkpoints need lines that the new one lacks."""
        name = self._folder.metrics.name
        curve = self._folder.metrics.read_bytes()
        if self._curve and not self._curve.is_in(curve):
            earlier = self._remote.read(name)
            if earlier:
                self._remote.write(f"checkpoints/{curve_name(earlier)}", earlier)
        self._remote.write(name, curve)
        self._curve = CurveMark.of(curve[: head.curve.length])

    def _send_checkpoint(self, step: int, listing: Listing, is_newest: bool) -> bool:
        """Make the mirror's copy of a checkpoint equal to the folder's, and return whether it is.

        One that is damaged or has just been pruned is passed over, unless it is the newest.
        """
        self._uploading = step
        path = self._folder.checkpoint(step)
        try:
            manifest.verify_sizes(path)
            is_pinned = bool(added_files(path))
            if not self._upload(path, listing, is_pinned):
                return False
        except (FileNotFoundError, Damaged):
            if is_newest or manifest.looks_whole(path):
                raise
            return False
        if is_pinned and not is_newest:  # only the newest is ever saved again, and only a pin is ever added
            self._settled.add(step)
        return True

    def _upload(self, path: Path, listing: Listing, is_pinned: bool) -> bool:
        remote = self._remote
        name = path.name
        replaced = None
        if MANIFEST in listing.files.get(name, ()) and remote.manifest_of(name) != (path / MANIFEST).read_bytes():
            replaced = remote.set_aside(name, listing)  # saved before this step's validation, and now after it

        files = listing.files.setdefault(name, set())
        if is_pinned and KEEP not in files:
            remote.pin(name, listing)
        wanted = manifest.listed_files(path)
        if MANIFEST not in files or not files.issuperset(wanted):
            present = set(files)
            # If the upload is cut short, the listing must name all that may be there, and not call it whole.
            files.update(wanted)
            files.discard(MANIFEST)
            if not remote.upload(path, present, is_wanted=lambda: not self._is_abandoned):
                return False
            files.add(MANIFEST)

        if replaced and all(file == KEEP or manifest.is_format_file(file) for file in listing.files[replaced]):
            remote.remove(replaced, listing.files.pop(replaced))
        return True

    def _prune(self, listing: Listing, head: Lineage) -> None:
        """Prune by the run's rules, and not by what its folder has left: a purge of scratch must not reach here."""
        whole_steps = listing.whole_steps()
        ranked_steps = head.ranked_steps()
        unwanted = surplus(whole_steps, self._settings.keep, ranked_steps, self._settings.keep_best)
        half_copied = set(listing.steps()) - set(whole_steps)
        for step in (unwanted | half_copied) - self._settled:
            name = step_name(step)
            files = listing.files[name]
            is_pinned = not all(manifest.is_format_file(file) for file in files)
            if is_pinned or self._folder.checkpoint(step).exists():
                continue
            if MANIFEST in files and step not in ranked_steps and self._was_among_the_best(name):
                self._remote.pin(name, listing)
            else:
                self._remote.remove(name, listing.files.pop(name))

    def _was_among_the_best(self, name: str) -> bool:
        """Return whether a checkpoint was among the best when it was saved.

        A run drops the score of a checkpoint that it has lost. Such a checkpoint is unranked, but has not been beaten.
        """
        lineage = self._remote.lineage_of(name)
        return lineage is not None and lineage.step in lineage.best_steps()
