"""The one loop."""

from contextlib import closing
from dataclasses import dataclass

from runner.checkpoint.saver import Saver
from runner.data.batch import Batch
from runner.data.training_feed import TrainingFeed
from runner.events import Event, Events
from runner.metrics.journal import Journal
from runner.optim.schedules import Schedules
from runner.progress import Progress
from runner.training.agreement import Agreement
from runner.training.update import Updater
from runner.training.validation import Validation


@dataclass
class Loop:
    feed: TrainingFeed
    agreement: Agreement
    update: Updater
    schedules: Schedules
    validation: Validation
    journal: Journal
    saver: Saver
    events: Events
    progress: Progress
    batch: Batch | None = None

    def run(self) -> None:
        """Train to the end, or until the agreement before some batch raises `Interrupted`."""
        self._settle()  # the run may have been stopped in the middle of a validation
        with closing(self.feed.starting_at(self.progress)) as batches:
            for self.batch in batches:
                self.agreement.reach(self.batch)
                if self.progress.stopped_early:
                    break
                self._step(self.batch)
                self._settle()

    def _step(self, batch: Batch) -> None:
        if self.progress.begin_step():
            self.events.fire(Event.BEFORE_EPOCH)
        self.events.fire(Event.BEFORE_STEP)
        self.update(batch)
        self.progress.advance(batch.samples, batch.weight, batch.cursor, self.feed.ends_epoch(batch, self.progress))
        self.journal.after_step(is_last=self.feed.exhausted(self.progress))
        self.events.fire(Event.AFTER_STEP)

    def _settle(self) -> None:
        if self.progress.settled:
            return
        self.validation.run_if_due(is_last=self.feed.exhausted(self.progress))
        self.schedules.advance(self.progress, self.validation.monitored)
        if self.progress.epoch_done:
            self.events.fire(Event.AFTER_EPOCH)
        self.progress.settled = True
        self.journal.flush()
        self.saver.save_if_due()
