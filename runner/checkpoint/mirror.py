"""`checkpoint.mirror`: rank zero keeps a backup of the run elsewhere. `restore.py` has the way back.

The mirror deletes a checkpoint only by the run's own rules of what to keep, and never because the folder lacks it.
What the run has given up is set aside there, as it is in the folder.
"""

import threading
from contextlib import suppress

from runner.checkpoint import manifest
from runner.checkpoint.attempts import curve_name, rewinds_in
from runner.checkpoint.lineage import CurveMark, Lineage
from runner.checkpoint.manifest import MANIFEST, Damaged
from runner.checkpoint.remote import Listing, RemoteRun, step_name, told
from runner.checkpoint.restore import identity_in, merged_history, not_given_up
from runner.checkpoint.store import KEEP, added_files, surplus
from runner.config.schema import CheckpointSection
from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.run_folder import RunFolder, read_object, to_json

_FIRST_RETRY_SECONDS = 2
_LAST_RETRY_SECONDS = 120


class Mirror:
    """The copy of one run. A thread brings it up to date after each save, and tries again after an outage.

    Args:
        remote: Where it is.
        name: The run's.
        settings: The config's `checkpoint`.
        folder: The run folder.
    """

    def __init__(self, remote: RemoteRun, name: str, settings: CheckpointSection, folder: RunFolder) -> None:
        self._remote = remote
        self._name = name
        self._settings = settings
        self._folder = folder
        self._thread = threading.Thread(target=self._keep_up, name="lockstep-mirror", daemon=True)
        self._woken = threading.Event()
        self._is_ending = self._is_given_up = self._is_current = False
        self._error: str | None = None  # of the outage that is going on
        self._uploading: int | None = None
        self._newest: int | None = None  # the step that the mirror is known to have
        self.damaged: set[str] = set()  # the names of its checkpoints that are to be written again
        # What this launch has learned of the mirror. All but the last are forgotten at an outage.
        self._listing: Listing | None = None
        self._curve: CurveMark | None = None  # the part of its curve that its checkpoints need
        self._earlier_history = b""
        self._settled: set[int] = set()  # the steps whose copies are equal to the folder's, and will stay so

    def wake(self) -> None:
        """Have the mirror brought up to date. The launch must have been accepted."""
        self._woken.set()
        if not self._thread.ident:
            self._thread.start()

    def in_use(self) -> list[int]:
        """The step that is being copied. Pruning it would keep a slow mirror from ever getting a whole one."""
        step = self._uploading
        return [] if step is None else [step]

    def note_outage(self, error: Exception) -> None:
        if not (self._error or self._is_ending):
            console.warn(
                f"The mirror {self._remote.url} is behind: {told(error)}. Training goes on, and it will catch up."
            )
        self._error = told(error)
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
        self._is_given_up = True
        self._woken.set()

    def _keep_up(self) -> None:
        delay: float | None = None
        while True:
            self._woken.wait(delay)
            self._woken.clear()
            if self._is_given_up:
                return
            is_last = self._is_ending
            self._is_current = False
            if is_last:  # success is reported only of what is really there
                self._listing = None
            try:
                self._is_current = self._update()
            except Exception as error:
                self.note_outage(error)
                delay = min(2 * delay, _LAST_RETRY_SECONDS) if delay else _FIRST_RETRY_SECONDS
            else:
                if self._error:
                    console.say(f"The mirror {self._remote.url} can be written again.")
                delay = self._error = None
            finally:
                self._uploading = None
            if is_last and not self._woken.is_set():
                return

    def _update(self) -> bool:
        """Return whether the mirror has all now. It stops early if there is a newer checkpoint, which comes first."""
        folder = self._folder
        ours = read_object(folder.identity) | {"name": self._name}
        theirs = identity_in(self._remote, folder)
        if theirs.get("run_id", ours["run_id"]) != ours["run_id"]:
            raise RunError(f"another run, {theirs.get('name')}, has taken it")
        steps = folder.checkpoint_steps()
        if not steps and ours.get("has_saved"):
            raise RunError("the run's own checkpoints are gone")
        if not steps:  # the launch may yet be refused
            return True
        head = Lineage.of(folder.checkpoint(steps[-1]))
        if self._listing is None or not theirs:
            self._listing = self._reconcile(head, ours, theirs)
        listing = self._listing
        if ours != theirs:
            self._remote.write(folder.identity.name, to_json(ours, indent=2).encode())
        self._send_small_files(head)  # first, so that the curve covers every checkpoint
        for step in reversed(steps):
            if step in self._settled:
                continue
            if self._upload(step, listing, must_be_whole=step == head.step) and step == head.step:
                self._newest = step
                self._prune(listing, head)
            if self._woken.is_set() or self._is_given_up:
                return False
        self._prune(listing, head)
        return self._newest == head.step

    def _reconcile(self, head: Lineage, ours: dict[str, object], theirs: dict[str, object]) -> Listing:
        """Find out what the mirror holds, and set aside what did not lead to the folder's newest checkpoint."""
        remote = self._remote
        listing = remote.listing()
        self._settled.clear()
        for name in self.damaged & listing.files.keys():
            remote.remove(name, [MANIFEST])
            listing.files[name].discard(MANIFEST)
        self.damaged.clear()

        whole = listing.whole_steps()
        current = not_given_up(whole, theirs, ours)
        self._newest = max(current, default=None)
        has_gone_back = any(rewind not in rewinds_in(ours) for rewind in rewinds_in(theirs))
        if has_gone_back or (self._newest or 0) > head.step:
            raise RunError("it has a later checkpoint than this folder, and is left as it is")

        lineages = {step: remote.lineage_of(step_name(step)) for step in whole}
        newest = lineages[whole[-1]] if whole else None
        self._curve = newest.curve if newest else None
        self._earlier_history = remote.read(self._folder.history.name) or b""
        for step, lineage in reversed(lineages.items()):
            if lineage and not lineage.leads_to(head):
                remote.set_aside(step_name(step), listing)
        if newest and not newest.leads_to(head):  # that attempt's best is not beaten by this one's
            for name in map(step_name, set(newest.best_steps()).intersection(listing.whole_steps())):
                remote.pin(name)
                listing.files[name].add(KEEP)
        self._newest = max(listing.whole_steps(), default=None)
        return listing

    def _send_small_files(self, head: Lineage) -> None:
        folder = self._folder
        remote = self._remote
        with suppress(FileNotFoundError):
            curve = folder.metrics.read_bytes()
            if self._curve and not self._curve.is_in(curve) and (earlier := remote.read(folder.metrics.name)):
                remote.write(f"checkpoints/{curve_name(earlier)}", earlier)
            remote.write(folder.metrics.name, curve)
            self._curve = CurveMark.of(curve[: head.curve.length])
        with suppress(FileNotFoundError):
            self._earlier_history = merged_history(self._earlier_history, folder.history.read_bytes())
            remote.write(folder.history.name, self._earlier_history)
        for path in filter(lambda path: path.exists(), (folder.config, folder.summary)):
            remote.write(path.name, path.read_bytes())

    def _upload(self, step: int, listing: Listing, must_be_whole: bool) -> bool:
        """Make the mirror's copy of a checkpoint equal to the folder's, and return whether it is."""
        remote = self._remote
        self._uploading = step
        path = self._folder.checkpoint(step)
        name = path.name
        try:
            manifest.verify_sizes(path)
            is_kept = bool(added_files(path))
            replaced = None
            if MANIFEST in listing.files.get(name, ()) and remote.manifest_of(name) != (path / MANIFEST).read_bytes():
                replaced = remote.set_aside(name, listing)  # saved before this step's validation, and now after it
            files = listing.files.setdefault(name, set())
            if is_kept and KEEP not in files:
                remote.pin(name)
                files.add(KEEP)
            if not files >= {MANIFEST, *manifest.listed_files(path)}:
                present = set(files)
                files.update(manifest.listed_files(path))
                files.discard(MANIFEST)
                if not remote.upload(path, present, lambda: not self._is_given_up):
                    return False
                files.add(MANIFEST)
            if replaced and all(file == KEEP or manifest.is_format_file(file) for file in listing.files[replaced]):
                remote.remove(replaced, listing.files.pop(replaced))
        except (FileNotFoundError, Damaged):
            if must_be_whole or not manifest.fault(path, manifest.verify_sizes):
                raise
            return False
        if is_kept and not must_be_whole:  # only the newest is ever saved again, and only a pin is ever added
            self._settled.add(step)
        return True

    def _prune(self, listing: Listing, head: Lineage) -> None:
        """Prune by the run's rules, and not by what its folder has left: a purge of scratch must not reach here."""
        whole = listing.whole_steps()
        ranked = head.ranked_steps()
        unwanted = surplus(whole, self._settings.keep, ranked, self._settings.keep_best)
        for step in unwanted.union(set(listing.steps()) - set(whole)) - self._settled:
            name = step_name(step)
            if self._folder.checkpoint(step).exists() or not all(map(manifest.is_format_file, listing.files[name])):
                continue
            if MANIFEST in listing.files[name] and step not in ranked and self._was_among_the_best(name):
                self._remote.pin(name)
                listing.files[name].add(KEEP)
            else:
                self._remote.remove(name, listing.files.pop(name))

    def _was_among_the_best(self, name: str) -> bool:
        """A run drops a score whose checkpoint it has lost. Such a checkpoint has not been beaten."""
        lineage = self._remote.lineage_of(name)
        return lineage is not None and lineage.step in lineage.best_steps()
