"""When to save. All processes go through a save together, and each writes its shards."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from time import monotonic

from runner.checkpoint import manifest
from runner.checkpoint.mirror import Mirror
from runner.checkpoint.weight_files import save_weights
from runner.checkpoint.writer import CheckpointWriter
from runner.config.schema import CheckpointSection
from runner.distributed.world import World
from runner.runtime import console, own_files
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError, RunError
from runner.runtime.events import Event, Events
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.state import RunState
from runner.trainer.sync import Request, StepSync
from runner.trainer.validation import Validation

_DEFAULT_MINUTES = 10
_MOST_FAILURES = 3


@dataclass
class Checkpointer:
    """Saves on the timer, every so many steps, at a new best and on request. Its methods are collective."""

    settings: CheckpointSection
    state: RunState
    folder: RunFolder
    world: World
    progress: Progress
    validation: Validation
    logger: MetricsLogger
    sync: StepSync
    events: Events
    clock: Clock
    fingerprints: Fingerprints
    mirror: Mirror | None

    def __post_init__(self) -> None:
        in_use = self.mirror.in_use if self.mirror else tuple[int, ...]
        self._writer = CheckpointWriter(self.settings, self.folder, self.world, in_use, self._on_written)
        minutes = self.settings.every_minutes or (math.inf if self.settings.every_steps else _DEFAULT_MINUTES)
        self._period = minutes * 60 if self.world.is_main else math.inf
        self._due_at = monotonic() + self._period
        self._writing: int | None = None  # the step whose save has not been seen to end
        self._saved: object = None
        self._failures = 0

    def _on_written(self) -> None:
        self.sync.request(Request.WRITTEN)
        if self.mirror:
            self.mirror.wake()

    def mark_saved(self) -> None:
        """Note that the run as it is now is already on disk."""
        self._saved = self._position()

    def check_best_is_kept(self) -> None:
        """An evaluation whose checkpoint has been lost no longer counts as the best, which could not be exported."""
        ranked = self.validation.ranked_steps() if self.settings.keep_best else []
        if ranked and (lost := self.world.on_main(lambda: self._lost(ranked))):
            self.validation.forget(lost)

    def _lost(self, ranked: list[int]) -> list[int]:
        def fault(step: int) -> str | None:
            return manifest.fault(self.folder.checkpoint(step), manifest.verify_sizes)

        # The evaluation of this step may still be waiting for its save.
        lost = list(itertools.takewhile(lambda step: step != self.progress.step and fault(step), ranked))
        if lost:
            console.warn(
                f"The best evaluation so far was at step {lost[0]}, but its checkpoint {fault(lost[0])}. "
                "From here on, the best is the best of those that have one."
            )
        return lost

    def save_before_first_validation(self) -> None:
        """If validation fails on one process, the others cannot save with it. So a run's only copy is made first."""
        if self.world.size > 1 and self._saved is None and not self.validation.record.step:
            self._begin(may_overlap=False)

    def save_if_due(self) -> None:
        step, config = self.progress.step, self.settings
        if self.sync.consume(Request.WRITTEN):
            self._conclude(must_succeed=False)
        is_best = step == self.validation.record.step and step in self.validation.ranked_steps()[: config.keep_best]
        is_round = any(every and step % every == 0 for every in (config.every_steps, config.keep_every_steps))
        if self.sync.consume(Request.SAVE) or is_best or is_round:
            self._begin(may_overlap=True)
        elif monotonic() >= self._due_at:
            self._due_at = math.inf
            self.sync.request(Request.SAVE)

    def save_now(self) -> None:
        """Return once the run as it is now is on disk."""
        self._conclude(must_succeed=False)
        self.progress.stopped_early |= self.sync.consume(Request.FINISH)
        if self._position() != self._saved:
            self._begin(may_overlap=False)
            self._conclude(must_succeed=True)

    def save_final_weights(self) -> None:
        entries, error = self.state.final_weights(), None
        with self.clock.during("saving"):
            try:
                if self.world.is_main:
                    with own_files.publishing(self.folder.path) as staging:
                        save_weights(entries, staging)
            except OSError as cause:
                error = f"{cause}. Make room."
            except InputError as cause:
                error = str(cause)
            deque(entries, maxlen=0)  # the other processes take part in gathering them
            if error := self.world.broadcast(error):
                raise RunError(
                    f"The final weights could not be written to {self.folder.path}: {error} "
                    "The last checkpoint is whole, so the same command will finish the run."
                )

    def close(self) -> None:
        self._writer.wait()

    def _position(self) -> object:
        progress = self.progress
        return progress.step, progress.settled, progress.stopped_early, self.validation.record.step

    def _begin(self, may_overlap: bool) -> None:
        self._conclude(must_succeed=False)
        with self.clock.during("saving"):
            self.events.fire(Event.BEFORE_SAVE)
            self.sync.sync()  # a handler's request to finish must be in this checkpoint
            self.progress.stopped_early |= self.sync.consume(Request.FINISH)
            self.sync.cancel(Request.SAVE)
            self.logger.collect()
            self.logger.flush()
            entries, ranked = self.state.entries(self.fingerprints.take()), self.validation.ranked_steps()
            self._writer.start(self.progress.step, entries, ranked, may_overlap, self.fingerprints.replicas_agree)
            self.world.barrier()  # waiting for rank zero is saving too, as the watchdog counts it
        self._writing, self._saved, self._due_at = self.progress.step, self._position(), monotonic() + self._period

    def _conclude(self, must_succeed: bool) -> None:
        """Wait for the save that is being written, if there is one, and act on how it ended."""
        step, self._writing = self._writing, None
        if step is None:
            return
        with self.clock.during("saving"):
            error = self.world.broadcast(self._writer.wait())
        self.sync.cancel(Request.WRITTEN)
        if error is None:
            self._failures = 0
            self.events.fire(Event.AFTER_SAVE)
            return
        self._saved, self._failures = None, self._failures + 1
        message = f"The checkpoint of step {step} could not be written to {self.folder.checkpoints}: {error}."
        if must_succeed or self._failures >= _MOST_FAILURES:
            raise RunError(f"{message} Earlier checkpoints are whole: make room, and run the same command again.")
        console.warn(f"{message} Earlier checkpoints are whole, and training goes on.")
        self.check_best_is_kept()
