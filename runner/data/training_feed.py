"""The run's batches, and where its epochs and the run itself end."""

from collections.abc import Generator
from contextlib import closing
from time import perf_counter

from runner.clock import Clock
from runner.config.schema import Config
from runner.data import workers
from runner.data.batch import Batch
from runner.data.feed import Feed
from runner.progress import Progress


class TrainingFeed:
    def __init__(self, feed: Feed, config: Config, clock: Clock) -> None:
        self._feed, self._train, self._clock = feed, config.train, clock
        self.order = feed.source.order
        self.steps_per_epoch = config.train.steps_per_epoch or self.order.steps_left()

    def total_steps(self, progress: Progress) -> int | None:
        """Counted on from `progress`, so that it is also exact after a change of the batch size."""
        train = self._train
        if train.epochs is None or self.steps_per_epoch is None:
            return train.steps
        epochs_begun = progress.epoch + 1 if progress.step else 0
        by_epochs = progress.step + self._left_in_epoch(progress) + (train.epochs - epochs_begun) * self.steps_per_epoch
        return min(by_epochs, train.steps or by_epochs)

    def _left_in_epoch(self, progress: Progress) -> int:
        if not progress.step or progress.epoch_done:
            return 0
        if fixed := self._train.steps_per_epoch:
            return max(1, fixed - progress.step_in_epoch)
        return self.order.steps_left(progress.cursor.offset) or 0

    def ends_epoch(self, batch: Batch, progress: Progress) -> bool:
        fixed = self._train.steps_per_epoch
        return progress.step_in_epoch + 1 >= fixed if fixed else batch.ends_pass

    def exhausted(self, progress: Progress) -> bool:
        steps, epochs = self._train.steps, self._train.epochs
        return bool((steps and progress.step >= steps) or (epochs and progress.epoch + progress.epoch_done >= epochs))

    def starting_at(self, progress: Progress) -> Generator[Batch, None, None]:
        with closing(workers.read(self._feed.source, progress.cursor, once=False, pins=self._feed.pins)) as batches:
            while not self.exhausted(progress) and not progress.stopped_early:
                asked = perf_counter()
                batch = self._feed.prepare(next(batches))
                self._clock.beat()
                self._clock.waited_for_data += self._clock.last_beat - asked
                yield batch
