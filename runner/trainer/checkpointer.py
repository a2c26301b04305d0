"""When to save. All processes go through a save together, and each writes its shards."""

import bisect
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.mirror import Mirror
from runner.checkpoint.weight_files import save_weights
from runner.checkpoint.writer import CheckpointWriter
from runner.config.schema import CheckpointSection
from runner.runtime import console, own_files
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError, RunError
from runner.runtime.events import Event, Events
from runner.runtime.run_folder import RunFolder
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.state import TrainState
from runner.trainer.sync import Request, StepSync
from runner.trainer.validation import Validation

# The default timer runs for this many times the last save's stall, within these seconds.
_TIMES_THE_STALL = 200
_LEAST_SECONDS = 60.0
_MOST_SECONDS = 600.0
_MOST_FAILURES = 3  # in a row


@dataclass
class Checkpointer:
    """Saves on the timer, every so many steps, at a new best and on request. Its methods are collective."""

    settings: CheckpointSection
    state: TrainState
    about: dict[str, Any]  # what each checkpoint says of this launch
    folder: RunFolder
    validation: Validation
    logger: MetricsLogger
    sync: StepSync
    events: Events
    clock: Clock
    fingerprints: Fingerprints
    mirror: Mirror | None

    def __post_init__(self) -> None:
        self._world = self.state.world
        self._progress = self.state.progress
        self.may_go_back_to: list[Callable[[], int]] = []  # each gives a step up to which a checkpoint must be kept
        self._writer = CheckpointWriter(self.settings, self.folder, self._world, self._in_use, self._on_written)
        self._safe_steps: list[int] = []  # what `may_go_back_to` gave as the last save began
        self._stall = 0.0  # the seconds that the last save has kept the run waiting
        self._saving_seconds = 0.0  # as that save began
        self._began_at = monotonic()
        self._due_at = self._began_at + self._seconds_between_saves()
        self._writing: int | None = None  # the step whose save has not been seen to end
        self._last_to_keep: int | None = None  # the same if it is a best or a milestone, from when it was due
        self._saved_position: object = None
        self._failures = 0

    def load(self, checkpoint: Checkpoint, has_new_rates: bool = False) -> None:
        """Load a checkpoint as `TrainState.load` does, and note that the run as it then is needs no save."""
        self.wait()
        self.state.load(checkpoint, has_new_rates)
        self._saved_position = self._position()
        self.fingerprints.latest = checkpoint["about"]["fingerprint"]
        self.fingerprints.step = self._progress.step

    def save_if_due(self) -> None:
        """Begin a save in the background if this step is to have one. Call it after each step."""
        step = self._progress.step
        if self.sync.consume(Request.WRITTEN):
            self._finish_save(must_succeed=False)
        is_scheduled = self.settings.every_steps and step % self.settings.every_steps == 0
        if self.sync.consume(Request.SAVE) or is_scheduled or self._is_to_be_kept(step):
            self._begin_save(may_overlap=True)
        elif monotonic() >= self._due_at:  # on rank zero alone, so the others have to be asked
            self._due_at = math.inf
            self.sync.request(Request.SAVE)

    def save_now(self, before_validation: bool = False) -> None:
        """Return once the run as it is now is on disk. `before_validation` is as for the logger's `flush`."""
        self._finish_save(must_succeed=False)
        self._progress.stopped_early |= self.sync.consume(Request.FINISH)
        if self._position() != self._saved_position:
            self._begin_save(may_overlap=False, before_validation=before_validation)
            self._finish_save(must_succeed=True)

    def wait(self) -> None:
        """Return once no save is being written."""
        self._finish_save(must_succeed=False)

    def unfinished_to_keep(self, seconds: float) -> int | None:
        """Return the step of a best or a milestone whose save has not been seen to end, after giving that some time.

        It is for a fault, and not collective.
        """
        step = self._last_to_keep
        if step is None or step in self.folder.checkpoint_steps():
            return None
        self._writer.join(seconds)
        return step

    def save_start(self) -> None:
        """Save a new run before its first step, if it may have to go back there."""
        if self.may_go_back_to and self._saved_position is None:
            self._begin_save(may_overlap=True)

    def save_before_first_validation(self) -> None:
        """Save a run that has no checkpoint yet. If validation fails on one process, the others cannot save with it."""
        if self._world.size > 1 and self._saved_position is None and not self.validation.scores.step:
            self._begin_save(may_overlap=False, before_validation=True)

    def save_final_weights(self) -> None:
        """Write the whole model beside the checkpoints."""
        entries = self.state.final_weights()
        error = None
        with self.clock.during("saving"):
            try:
                if self._world.is_main:
                    with own_files.publishing(self.folder.path) as staging:
                        save_weights(entries, staging)
            except OSError as cause:
                error = f"{cause}. Make room."
            except InputError as cause:
                error = str(cause)
            deque(entries, maxlen=0)  # every process must go through them all, since each is gathered
            error = self._world.broadcast(error)
        if error:
            raise RunError(
                f"The final weights could not be written to {self.folder.path}: {error} "
                "The last checkpoint is whole, so the same command will finish the run."
            )

    def check_best_is_kept(self) -> None:
        """Stop counting as the best an evaluation whose checkpoint has been lost, since it could not be exported."""
        ranked = self.validation.ranked_steps()
        if ranked and self.settings.keep_best:
            self.validation.forget(self._world.on_main(lambda: self._lost_best(ranked)))

    def close(self) -> None:
        self._writer.wait()

    def _begin_save(self, may_overlap: bool, before_validation: bool = False) -> None:
        """Take the state, and start writing it. If `may_overlap`, training may go on while it is written."""
        self._finish_save(must_succeed=False)
        if self._is_to_be_kept(self._progress.step):
            self._last_to_keep = self._progress.step
        self._saving_seconds = self.clock.seconds("saving")
        with self.clock.during("saving"):
            self.events.fire(Event.BEFORE_SAVE)
            self.sync.sync()  # a handler's request to finish must be in this checkpoint
            self._progress.stopped_early |= self.sync.consume(Request.FINISH)
            self.sync.cancel(Request.SAVE)
            self.logger.collect()
            self.logger.flush(before_validation)
            entries = self.state.entries(self.about | {"fingerprint": self.fingerprints.take()})
            ranked = self.validation.ranked_steps()
            self._safe_steps = [safe_step() for safe_step in self.may_go_back_to]
            self._writer.start(self._progress.step, entries, ranked, may_overlap, self.fingerprints.replicas_agree)
            self._world.barrier()  # waiting for rank zero is saving too, as the watchdog counts it
        self._writing = self._progress.step
        self._saved_position = self._position()
        self._began_at = monotonic()
        self._set_timer()

    def _finish_save(self, must_succeed: bool) -> None:
        """Wait for the save that is being written, if there is one, and act on how it ended."""
        step = self._writing
        if step is None:
            return
        self._writing = None
        with self.clock.during("saving"):
            error = self._world.broadcast(self._writer.wait())
        self._last_to_keep = None
        self.sync.cancel(Request.WRITTEN)
        self._set_timer()
        if error is None:
            self._failures = 0
            self.events.fire(Event.AFTER_SAVE)
            return

        self._saved_position = None
        self._failures += 1
        message = f"The checkpoint of step {step} could not be written to {self.folder.checkpoints}: {error}."
        if must_succeed or self._failures >= _MOST_FAILURES:
            raise RunError(f"{message} Earlier checkpoints are whole: make room, and run the same command again.")
        console.warn(f"{message} Earlier checkpoints are whole, and training goes on.")
        self.check_best_is_kept()

    def _is_to_be_kept(self, step: int) -> bool:
        """Return whether this step is one of the best, or a milestone."""
        settings = self.settings
        if settings.keep_every_steps and step % settings.keep_every_steps == 0:
            return step > 0
        return step == self.validation.scores.step and step in self.validation.ranked_steps()[: settings.keep_best]

    def _on_written(self) -> None:
        self.sync.request(Request.WRITTEN)
        if self.mirror:
            self.mirror.wake()

    def _position(self) -> object:
        """Return a value that differs whenever a save would hold something new."""
        progress = self._progress
        return progress.step, progress.settled, progress.stopped_early, self.validation.scores.step

    def _set_timer(self) -> None:
        self._stall = self.clock.seconds("saving") - self._saving_seconds
        self._due_at = self._began_at + self._seconds_between_saves()

    def _seconds_between_saves(self) -> float:
        if not self._world.is_main:
            return math.inf
        if self.settings.every_minutes:
            return self.settings.every_minutes * 60
        if self.settings.every_steps:
            return math.inf
        return min(max(_TIMES_THE_STALL * self._stall, _LEAST_SECONDS), _MOST_SECONDS)

    def _in_use(self) -> list[int]:
        """Return the steps whose checkpoints must not be pruned. The writer's thread calls it, on rank zero."""
        in_use = self.mirror.in_use() if self.mirror else []
        steps = self.folder.checkpoint_steps()
        for safe_step in self._safe_steps:
            # The next one is kept too. Else each might be pruned before it has become safe.
            index = max(0, bisect.bisect_right(steps, safe_step) - 1)
            for step in steps[index : index + 2]:
                in_use.append(step)
                with suppress(manifest.Damaged):
                    in_use += Lineage.of(self.folder.checkpoint(step)).best_steps()
        return in_use

    def _lost_best(self, ranked: list[int]) -> list[int]:
        """Return the steps that rank above the best one that still has its checkpoint."""
        lost: list[int] = []
        for step in ranked:
            if step == self._progress.step:  # its save may be still to come
                break
            fault = manifest.fault(self.folder.checkpoint(step), manifest.verify_sizes)
            if not fault:
                break
            if not lost:
                console.warn(
                    f"The best evaluation so far was at step {step}, but its checkpoint {fault}. "
                    "From here on, the best is the best of those that have one."
                )
            lost.append(step)
        return lost
