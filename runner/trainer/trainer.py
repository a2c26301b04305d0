"""The training loop."""

import math
from contextlib import closing, suppress
from dataclasses import dataclass, field

from runner.config.schema import Config
from runner.data.train_loader import TrainLoader
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.errors import BuildAgain, RunError, status_after
from runner.runtime.events import Event, Events
from runner.runtime.run_folder import RunFolder
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.evaluator import Evaluator
from runner.trainer.final_test import FinalTest
from runner.trainer.going_back import GoBack, GoingBack
from runner.trainer.marks import Marks
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.rescue import Rescue
from runner.trainer.state import TrainState
from runner.trainer.step import TrainStep
from runner.trainer.sync import AgreedError, Interrupted, Request, StepSync
from runner.trainer.task_hooks import TaskHooks
from runner.trainer.validation import Validation


@dataclass
class Trainer:
    """Decides when to step, validate, save and stop. Every process has one, and all of them make the same calls.

    It builds nothing: `runner.setup.build` hands it these parts.
    """

    config: Config
    world: World
    folder: RunFolder
    clock: Clock
    events: Events  # calls the callbacks
    state: TrainState  # all that a checkpoint holds
    loader: TrainLoader  # gives this process's part of each batch
    sync: StepSync  # lets the processes agree on requests to stop or to save
    batch: CurrentBatch  # the batch of the step that is under way
    train_step: TrainStep  # makes a step's updates
    hooks: TaskHooks
    logger: MetricsLogger
    evaluator: Evaluator  # runs the task in eval mode
    validation: Validation  # knows when to validate, and which step was the best
    final_test: FinalTest
    checkpointer: Checkpointer
    marks: Marks  # keeps the last moment at which the state was whole
    rescue: Rescue  # saves that moment after a fault
    going_back: GoingBack  # loads an earlier checkpoint, when a check asks for that

    status: str = field(default="running", init=False)
    exception: BaseException | None = field(default=None, init=False)

    def fit(self) -> None:
        """Train to the end, or until the processes agree to stop. `status` then says which it was."""
        try:
            self.rescue.begin()
            self.begin()
            self.rescue.note_parts()
            self.status = self._train_and_test()
            self.rescue.end()
            self.events.fire(Event.AFTER_RUN)
            self.logger.flush()
        except BaseException as error:
            self.status = status_after(error)
            self.exception = error
            with suppress(Exception):  # the first error is the one to show
                self.events.fire(Event.ON_EXCEPTION)
            raise

    def begin(self) -> None:
        """Do what comes before a launch's first step."""
        self.events.fire(Event.BEFORE_RUN)
        self.state.reapply_changes()
        self.final_test.check_sets()

    def run_steps(self, until: float = math.inf) -> None:
        """Make steps until the run ends, or has done step `until`. It raises `Interrupted` at a stop request."""
        progress = self.state.progress
        self._renew_data()
        with self.clock.during("steps"), closing(self.loader.starting_at(progress)) as batches:
            self._settle_step()  # the last launch may have been stopped in the middle of a validation
            while progress.step < until and not self.is_at_end():
                begins_epoch = progress.between_epochs
                if begins_epoch:  # its handlers may change the data, so they come before the batch is read
                    self.sync.sync()
                    if self._apply_stop_requests():
                        break
                    self._begin_epoch()
                self.batch.begin(next(batches))  # the step's one collective on the host
                if not begins_epoch and self._apply_stop_requests():
                    break
                self._step()
                self._settle_step()

    def is_at_end(self) -> bool:
        """Return whether the run has no step left to make."""
        return self.state.progress.stopped_early or self.loader.exhausted(self.state.progress)

    # One step

    def _step(self) -> None:
        progress = self.state.progress
        self.state.length.stretch_to_tokens(self.batch.synced, self.state.schedules)
        self.events.fire(Event.BEFORE_STEP)
        batch = self.batch.after_handlers()
        if self.hooks.ends_epoch_here():
            progress.end_epoch(self.loader.pass_over_rest(batch.local))
            return
        self.train_step.run(batch)
        local = batch.local
        progress.advance(local.samples, batch.weight, local.cursor, self.loader.ends_epoch(batch, progress))

    def _settle_step(self) -> None:
        """Announce the step; then validate, advance the schedules and save, each if it is due.

        A resume finishes this if it was cut short.
        """
        progress = self.state.progress
        if progress.settled:
            self._mark_before_step()
            return
        is_last = self.loader.exhausted(progress)
        if not progress.announced:
            self._mark_before_announcing(is_last)
            self.logger.after_step(is_last)
            self.events.fire(Event.AFTER_STEP)
            progress.announced = True
        if progress.epoch_done or self.validation.is_due(is_last):
            self.marks.take(may_change_all=True)
        self._validate_if_due(is_last)
        progress.stopped_early |= self.sync.consume(Request.FINISH)  # which validation's syncs may have brought
        self.state.schedules.advance(progress, self._monitored)
        if progress.epoch_done:
            self._fire_between_epochs(Event.AFTER_EPOCH)
        progress.settled = True
        self.logger.flush()
        self._mark_before_step()
        self.checkpointer.save_if_due()

    def _monitored(self, name: str | None) -> float | None:
        own = self.hooks.monitored(name) if name else None
        return self.validation.monitored(name) if own is None else own

    def _mark_before_step(self) -> None:
        if self.state.progress.between_epochs:
            self.marks.take(Event.BEFORE_EPOCH, Event.BEFORE_STEP)
        else:
            self.marks.take(Event.BEFORE_STEP)

    def _mark_before_announcing(self, is_last: bool) -> None:
        """Take a mark if the step's line or its handlers may fail."""
        waits_for_others = self.world.size > 1 and (is_last or self.logger.is_due(self.state.progress.step))
        has_handlers = self.events.has_users_handlers(Event.AFTER_STEP, Event.ON_LOG)
        if waits_for_others or has_handlers:
            self.marks.take(may_change_all=True)
        else:
            self.marks.void()  # a step that made no update has not done so

    def _apply_stop_requests(self) -> bool:
        """Act on the last sync: return whether it ends the run, or raise `Interrupted` if it ends this launch."""
        self.state.progress.stopped_early |= self.sync.consume(Request.FINISH)
        self.sync.raise_if_interrupted()
        return self.state.progress.stopped_early

    def _begin_epoch(self) -> None:
        self.state.progress.begin_epoch()
        self._renew_data()
        self.loader.set_epoch(self.state.progress.epoch)
        self._fire_between_epochs(Event.BEFORE_EPOCH)

    def _renew_data(self) -> None:
        if self.loader.loader_of_epoch:
            self.loader.renew(self.state.progress.epoch)
            self.state.length.count_again()

    def _fire_between_epochs(self, event: Event) -> None:
        # A resume does not fire the event again, so checkpoints must hold what its handlers change.
        with self.loader.watching():
            self.events.fire(event)

    def _validate_if_due(self, is_last: bool) -> None:
        if not self.validation.is_due(is_last):
            return
        if self.validation.has_data:
            self.checkpointer.save_before_first_validation()
        with self.state.modes.validating():
            self.validation.run()

    # How a launch ends

    def _train_and_test(self) -> str:
        """Return the launch's status."""
        try:
            while True:
                try:
                    return self._train_to_the_end()
                except GoBack as request:
                    self.going_back.go(request)
        except Exception as error:
            if status_after(error) == "pruned":
                with suppress(Exception):
                    self.logger.flush()
                raise
            # A save takes all processes, at one place between two steps.
            can_save = isinstance(error, AgreedError) or (self.world.size == 1 and self.validation.is_under_way)
            if can_save:
                with suppress(Exception):  # the first error is the one to show
                    self.checkpointer.save_now(before_validation=self.validation.is_under_way)
            elif self._is_fault(error):
                self.rescue.after_error(error)
            raise

    def _train_to_the_end(self) -> str:
        try:
            self.checkpointer.save_start()
            self.run_steps()
            self._finish()
        except Interrupted:
            self.sync.request(Request.INTERRUPT)  # again, since the save may yet find that the run must go back
            self.checkpointer.save_now()
            return "interrupted"
        return "finished"

    def _is_fault(self, error: Exception) -> bool:
        """Return whether an error befell a run that was sound. Lockstep's own refusals are of the run so far, too."""
        if isinstance(error, RunError | BuildAgain):
            return self.clock.is_reading_data or self.validation.is_under_way
        return True

    def _finish(self) -> None:
        # After an early stop, the last training line and the last validation are still to do.
        self.marks.take(may_change_all=True)
        self.logger.log_training()
        self._validate_if_due(is_last=True)
        self.checkpointer.save_now()
        self.logger.skips.check_whole_run(self.state.progress.step)
        has_new_weights = self.hooks.end_training()
        self.checkpointer.save_final_weights()
        ranked_steps = None if has_new_weights else self.validation.ranked_steps()
        self.logger.log(self.final_test.measure(ranked_steps))
        self.logger.flush()
