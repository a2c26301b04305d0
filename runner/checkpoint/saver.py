"""When to save. All processes go through a save together, and rank zero writes."""

import itertools
import math
from collections import deque
from time import monotonic

from runner import console
from runner.backends.base import Backend
from runner.checkpoint.format import Contents
from runner.checkpoint.state import RunState
from runner.checkpoint.weights import read_weights, save_weights
from runner.checkpoint.writer import Writer
from runner.clock import Clock
from runner.errors import RunError
from runner.events import Event, Events
from runner.folder.files import RunFolder
from runner.metrics.journal import Journal
from runner.progress import Progress
from runner.training.agreement import Agreement, Request
from runner.training.validation import Validation

_DEFAULT_MINUTES = 10
_MOST_FAILURES = 3


class Saver:
    def __init__(
        self,
        state: RunState,
        backend: Backend,
        folder: RunFolder,
        progress: Progress,
        validation: Validation,
        journal: Journal,
        agreement: Agreement,
        events: Events,
        clock: Clock,
    ) -> None:
        self._state, self._backend, self._folder, self._progress = state, backend, folder, progress
        self._validation, self._journal, self._agreement, self._events, self._clock = (
            validation,
            journal,
            agreement,
            events,
            clock,
        )
        self._config, self._world = backend.config.checkpoint, backend.world
        self._writer = Writer(backend, folder, lambda: agreement.ask(Request.WRITTEN))
        minutes = self._config.every_minutes or (math.inf if self._config.every_steps else _DEFAULT_MINUTES)
        self._period = minutes * 60 if self._world.is_main else math.inf
        self._due_at = monotonic() + self._period
        self._writing: int | None = None  # the step whose save has not been seen to end
        self._saved: object = None
        self._failures = 0

    def mark_saved(self) -> None:
        self._saved = self._position()

    def save_if_due(self) -> None:
        step, config = self._progress.step, self._config
        if self._agreement.take(Request.WRITTEN):
            self._conclude(must_succeed=False)
        is_best = step == self._validation.record.step and step in self._validation.ranked_steps()[: config.keep_best]
        if self._agreement.take(Request.SAVE) or is_best or (config.every_steps and step % config.every_steps == 0):
            self._begin(may_run_on=True)
        elif monotonic() >= self._due_at:
            self._due_at = math.inf
            self._agreement.ask(Request.SAVE)

    def save_now(self) -> None:
        """Return once the run as it is now is on disk."""
        self._conclude(must_succeed=False)
        if self._position() != self._saved:
            self._begin(may_run_on=False)
            self._conclude(must_succeed=True)

    def save_final_weights(self) -> None:
        entries, error = read_weights(self._backend, every_key=True), None
        with self._clock.during("saving"):
            try:
                save_weights(entries, self._folder.path) if self._world.is_main else deque(entries, maxlen=0)
            except OSError as cause:
                error = f"The final weights could not be written to {self._folder.path}: {cause}."
            if error := self._world.broadcast(error):
                raise RunError(f"{error} The last checkpoint is whole: make room, and run the same command again.")

    def close(self) -> None:
        self._writer.wait()

    def _position(self) -> object:
        progress = self._progress
        return progress.step, progress.settled, progress.stopped_early, self._validation.record.step

    def _begin(self, may_run_on: bool) -> None:
        self._conclude(must_succeed=False)
        with self._clock.during("saving"):
            self._events.fire(Event.BEFORE_SAVE)
            self._agreement.reach()  # a handler's request to finish must be in this checkpoint
            self._agreement.forget(Request.SAVE)
            self._journal.collect()
            self._journal.flush()
            contents = Contents(itertools.chain(self._state.small_entries(), self._state.large_entries()))
            if self._world.is_main:
                self._writer.start(self._progress.step, contents, self._validation.ranked_steps(), may_run_on)
            else:
                deque(contents.tensors, maxlen=0)
            self._world.barrier()  # waiting for rank zero is saving too, as the watchdog counts it
        self._writing, self._saved, self._due_at = self._progress.step, self._position(), monotonic() + self._period

    def _conclude(self, must_succeed: bool) -> None:
        step, self._writing = self._writing, None
        if step is None:
            return
        with self._clock.during("saving"):
            error = self._world.broadcast(self._writer.wait())
        self._agreement.forget(Request.WRITTEN)
        if error is None:
            self._failures = 0
            self._events.fire(Event.AFTER_SAVE)
            return
        self._saved, self._failures = None, self._failures + 1
        message = f"The checkpoint of step {step} could not be written to {self._folder.checkpoints}: {error}."
        if must_succeed or self._failures >= _MOST_FAILURES:
            raise RunError(f"{message} Earlier checkpoints are whole: make room, and run the same command again.")
        console.warn(f"{message} Earlier checkpoints are whole, and training goes on.")
