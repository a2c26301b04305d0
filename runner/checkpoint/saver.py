"""When to save. All processes go through a save together, and rank zero writes."""

import itertools
import math
from dataclasses import dataclass
from time import monotonic

from runner import console
from runner.backends.base import Backend
from runner.checkpoint.format import Contents
from runner.checkpoint.state import RunState
from runner.checkpoint.weight_files import save_weights
from runner.checkpoint.weights import read_weights
from runner.checkpoint.writer import Writer
from runner.clock import Clock
from runner.errors import RunError
from runner.events import Event, Events
from runner.folder.files import RunFolder
from runner.iterators import drain
from runner.metrics.journal import Journal
from runner.progress import Progress
from runner.training.agreement import Agreement, Request
from runner.training.validation import Validation

_DEFAULT_MINUTES = 10
_MOST_FAILURES = 3


@dataclass
class Saver:
    state: RunState
    backend: Backend
    folder: RunFolder
    progress: Progress
    validation: Validation
    journal: Journal
    agreement: Agreement
    events: Events
    clock: Clock

    def __post_init__(self) -> None:
        self._config, self._world = self.backend.config.checkpoint, self.backend.world
        self._writer = Writer(self.backend, self.folder, lambda: self.agreement.ask(Request.WRITTEN))
        minutes = self._config.every_minutes or (math.inf if self._config.every_steps else _DEFAULT_MINUTES)
        self._period = minutes * 60 if self._world.is_main else math.inf
        self._due_at = monotonic() + self._period
        self._writing: int | None = None  # the step whose save has not been seen to end
        self._saved: object = None
        self._failures = 0

    def mark_saved(self) -> None:
        self._saved = self._position()

    def save_if_due(self) -> None:
        step, config = self.progress.step, self._config
        if self.agreement.take(Request.WRITTEN):
            self._conclude(must_succeed=False)
        is_best = step == self.validation.record.step and step in self.validation.ranked_steps()[: config.keep_best]
        if self.agreement.take(Request.SAVE) or is_best or (config.every_steps and step % config.every_steps == 0):
            self._begin(may_run_on=True)
        elif monotonic() >= self._due_at:
            self._due_at = math.inf
            self.agreement.ask(Request.SAVE)

    def save_now(self) -> None:
        """Return once the run as it is now is on disk."""
        self._conclude(must_succeed=False)
        if self._position() != self._saved:
            self._begin(may_run_on=False)
            self._conclude(must_succeed=True)

    def save_final_weights(self) -> None:
        entries, error = read_weights(self.backend, every_key=True), None
        with self.clock.during("saving"):
            try:
                if self._world.is_main:
                    save_weights(entries, self.folder.path)
                else:
                    drain(entries)
            except OSError as cause:
                error = f"The final weights could not be written to {self.folder.path}: {cause}."
            if error := self._world.broadcast(error):
                raise RunError(f"{error} The last checkpoint is whole: make room, and run the same command again.")

    def close(self) -> None:
        self._writer.wait()

    def _position(self) -> object:
        progress = self.progress
        return progress.step, progress.settled, progress.stopped_early, self.validation.record.step

    def _begin(self, may_run_on: bool) -> None:
        self._conclude(must_succeed=False)
        with self.clock.during("saving"):
            self.events.fire(Event.BEFORE_SAVE)
            self.agreement.reach()  # a handler's request to finish must be in this checkpoint
            self.agreement.forget(Request.SAVE)
            self.journal.collect()
            self.journal.flush()
            contents = Contents(itertools.chain(self.state.small_entries(), self.state.large_entries()))
            if self._world.is_main:
                self._writer.start(self.progress.step, contents, self.validation.ranked_steps(), may_run_on)
            else:
                drain(contents.tensors)
            self._world.barrier()  # waiting for rank zero is saving too, as the watchdog counts it
        self._writing, self._saved, self._due_at = self.progress.step, self._position(), monotonic() + self._period

    def _conclude(self, must_succeed: bool) -> None:
        step, self._writing = self._writing, None
        if step is None:
            return
        with self.clock.during("saving"):
            error = self._world.broadcast(self._writer.wait())
        self.agreement.forget(Request.WRITTEN)
        if error is None:
            self._failures = 0
            self.events.fire(Event.AFTER_SAVE)
            return
        self._saved, self._failures = None, self._failures + 1
        message = f"The checkpoint of step {step} could not be written to {self.folder.checkpoints}: {error}."
        if must_succeed or self._failures >= _MOST_FAILURES:
            raise RunError(f"{message} Earlier checkpoints are whole: make room, and run the same command again.")
        console.warn(f"{message} Earlier checkpoints are whole, and training goes on.")
