"""The loader of the training set, which also knows where the run's epochs and the run itself end.

An epoch of the run is one pass over the data, a data epoch, unless `train.steps_per_epoch` gives it another length.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from runner.config.schema import BatchStage, TrainSection
from runner.data.batch import Batch, SyncedBatch
from runner.data.epochs import HandlerChanges, epoch_setters
from runner.data.forecast import Forecast
from runner.data.loader import Loader, Plan
from runner.data.samplers import Sampler
from runner.data.shards import ENDLESS_SHARDS, ShardSampler
from runner.data.sources import Source
from runner.data.streams import StreamSampler
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor, Progress


class TrainLoader:
    """Delivers the training set's batches from where a run stands, and says where its epochs and the run end.

    Args:
        loader: The training set's loader.
        train: The config's `train` section, which gives the run's length.
        clock: Is told of each batch, and of how long it was waited for.
        may_differ: The config's `data.allow_differences`.
        stages: The config's `data.batch_schedule`.
    """

    def __init__(
        self,
        loader: Loader,
        train: TrainSection,
        clock: Clock,
        may_differ: bool = False,
        stages: Sequence[BatchStage] = (),
    ) -> None:
        self.loader_of_epoch: Callable[[int], Loader] | None = None  # for a run that has new data in some epochs
        self._train = train
        self._clock = clock
        self._may_differ = may_differ
        self._stages = stages
        self._loaded: dict[str, Any] | None = None  # the state that a resume has brought, until its loader is there
        self._use(loader)

    def _use(self, loader: Loader) -> None:
        train = self._train
        self.sampler = loader.sampler
        _check_stages(self.sampler, self._stages)
        self.forecast = Forecast(self.sampler, self._stages, train)
        if isinstance(self.sampler, ShardSampler) and not (train.steps or train.steps_per_epoch or train.tokens):
            raise InputError(ENDLESS_SHARDS)
        self._changes = HandlerChanges(_user_objects(loader.source), self._may_differ)

        self.loader = loader
        self._epoch_setters = epoch_setters(loader.source.dataset)
        self._dataset_epoch: int | None = None  # what the dataset was last told
        self._data_has_changed = False  # since its reading began
        self._is_plan_void = True
        self._expected_length: int | None = None  # of a map-style dataset
        if self.sampler.yields == "indices":
            self._expected_length = self.sampler.length

    def renew(self, epoch: int) -> None:
        """Take up the loader that `loader_of_epoch` gives, if that is another. Collective."""
        assert self.loader_of_epoch is not None
        loader = self.loader_of_epoch(epoch)
        if loader is not self.loader:
            loader.extra_reads.is_trial_due = self.loader.extra_reads.is_trial_due
            self._use(loader)
            self.set_epoch(epoch)
        if self._loaded:
            self._changes.load_state_dict(self._loaded)
            self._loaded = None

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in an epoch at the current batch size, or None for a stream without a length."""
        return self._train.steps_per_epoch or self.sampler.steps_left()

    def starting_at(self, progress: Progress) -> Generator[Batch, None, None]:
        """Yield the batches that follow `progress`, without end.

        Count each batch in `progress` before asking for the next.
        """
        self._resize(progress)
        self._is_plan_void = False
        plan = Plan(self.sampler, self._cursor_of(progress), once=False)
        batches = self.loader.read(plan)
        batch = None
        try:
            while True:
                asked_at = perf_counter()
                source = self.loader.source
                # A stream in this process takes up the new size as it goes. All else has been planned ahead.
                is_resized = self._stages and self._resize(progress)
                if self._is_plan_void or (is_resized and (source.workers or source.dataset is not None)):
                    self._is_plan_void = False
                    batches.close()
                    plan = Plan(self.sampler, self._cursor_of(progress), once=False)
                    batches = self.loader.read(plan)
                    batch = None
                if self._data_has_changed:
                    self._take_in_changes()
                    if source.workers and batch is not None:  # they have the old data, and have read ahead in it
                        batches.close()
                        if source.dataset is None:
                            plan = self._plan_of_stream_after(batch)
                        batches = self.loader.read(plan)

                self._clock.is_reading_data = True
                batch = next(batches)
                self._clock.is_reading_data = False
                self._clock.beat()
                self._clock.waited_for_data += self._clock.last_beat - asked_at
                yield batch
        finally:
            batches.close()

    def _resize(self, progress: Progress) -> bool:
        """Give the sampler the size of the batch that follows `progress`, and return whether that is a new one."""
        earlier_size = self.sampler.batch_size
        self.sampler.batch_size = self.forecast.batch_size(progress.step, progress.weight)
        return self.sampler.batch_size != earlier_size

    def _cursor_of(self, progress: Progress) -> Cursor:
        """Return the cursor to read on from. What a finished epoch has dropped stays so, also for a smaller batch."""
        if self.loader_of_epoch and progress.step and not progress.step_in_epoch:
            return Cursor(progress.epoch)
        is_finished = progress.cursor.data_epoch < progress.epoch and not self._train.steps_per_epoch
        if is_finished and self.sampler.drop_last and self._expected_length is not None:
            return progress.cursor._replace(offset=self._expected_length)
        return progress.cursor

    def weigh(self, batch: Batch) -> None:
        """Weigh a batch's micro-batches again, after their data has changed. See `Loader.weigh`."""
        self.loader.weigh(batch)

    def ends_epoch(self, synced: SyncedBatch, progress: Progress) -> bool:
        """Return whether a batch is the last of its epoch. `progress` must not have counted it yet."""
        if self._train.steps_per_epoch:
            return progress.step_in_epoch + 1 >= self._train.steps_per_epoch
        batch = synced.local
        if batch.ends_data_epoch or not self.sampler.drop_last:
            return batch.ends_data_epoch
        # What is left of the data may have been enough for one more batch, and be too little for a larger one.
        if progress.step_in_epoch and batch.data_epoch > progress.cursor.data_epoch:
            return True
        next_size = self.forecast.batch_size(progress.step + 1, progress.weight + synced.weight)
        return self.sampler.yields == "indices" and not self.sampler.steps_left(batch.cursor.offset, next_size)

    def pass_over_rest(self, batch: Batch) -> Cursor:
        """Leave out what is left of an epoch from this batch on, and return the cursor for the next."""
        if self._train.steps_per_epoch:
            return batch.cursor
        self._is_plan_void = True
        return Cursor(batch.data_epoch + 1, state=batch.cursor.state if self.sampler.yields == "indices" else None)

    def exhausted(self, progress: Progress) -> bool:
        """Return whether the run has reached `train.tokens`, `train.steps` or `train.epochs`."""
        train = self._train
        if train.tokens and progress.weight >= train.tokens:
            return True
        if train.steps and progress.step >= train.steps:
            return True
        if not train.epochs:
            return False
        finished_epochs = progress.epoch + 1 if progress.epoch_done else progress.epoch
        return finished_epochs >= train.epochs

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on a map-style dataset that has it. A stream is told by its sampler."""
        if not self._epoch_setters or epoch == self._dataset_epoch:
            return
        for setter in self._epoch_setters:
            setter(epoch)
        self._dataset_epoch = epoch
        self._note_change()

    def watching(self) -> AbstractContextManager[None]:
        """Return a context in which changes to the training data count from the next batch on, also with workers."""
        return self._changes.watching(self._note_change)

    def state_dict(self) -> dict[str, Any]:
        """Return what handlers have changed in the data. The place in it is part of the run's `Progress`."""
        return self._loaded or self._changes.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.loader_of_epoch:
            self._loaded = state
        else:
            self._changes.load_state_dict(state)
        self._data_has_changed = True

    def can_go_back_to(self, state: dict[str, Any]) -> bool:
        """Return whether loading an earlier `state` gives the data as it was then. A stream has to be built anew."""
        return self.sampler.yields == "indices" and not self.loader_of_epoch and self._changes.are_covered_by(state)

    def _note_change(self) -> None:
        self._data_has_changed = True
        if self._expected_length is None:
            return
        length = len(self.loader.source.dataset)
        if length != self._expected_length:
            raise InputError(
                f"data.train had {self._expected_length} samples, and now has {length}, but its length must stay. "
                "Give it all samples from the start, and choose among them with a DataLoader's batch_sampler."
            )

    def _take_in_changes(self) -> None:
        """Have the fetcher and the sampler look at the user's objects again, which may hold new generators."""
        self._data_has_changed = False
        self.loader.source.fetcher.refresh()
        if isinstance(self.sampler, StreamSampler):
            self.sampler.generators.search()

    def _plan_of_stream_after(self, batch: Batch) -> Plan:
        """Return a plan that goes on after `batch`. The place in the stream was lost with the worker that read it."""
        sampler = self.sampler
        if not isinstance(sampler, StreamSampler) or sampler.replays_earlier_epochs:
            self.loader.source.workers = 0
            console.warn(
                "A handler changes data.train between epochs. A new worker would have to read that stream from the "
                "run's start each time, so it is read without one from here on. Give it a set_epoch(epoch) method."
            )

        cursor = batch.cursor
        if isinstance(sampler, StreamSampler) and not sampler.stateful:
            # Without its state, the cursor asks for no comparison with what the stream gave before the change.
            cursor = cursor._replace(state=None)
            if batch.ends_data_epoch:
                cursor = Cursor(cursor.data_epoch + 1)
        return Plan(sampler, cursor, once=False)


def _check_stages(sampler: Sampler, stages: Sequence[BatchStage]) -> None:
    if stages and sampler.yields in ("batches", "index lists"):
        raise InputError("data.train makes its own batches, which data.batch_schedule cannot change. Give a dataset.")
    for stage in stages:
        if stage.batch_size > sampler.batch_size:
            raise InputError(f"data.batch_schedule has {stage.batch_size}, and must grow to {sampler.batch_size}.")
        if isinstance(sampler, ShardSampler):
            sampler.check_batch_size(stage.batch_size, "each size in data.batch_schedule")


def _user_objects(source: Source) -> dict[str, Any]:
    """Return the user's objects that a source reads, by the names that checkpoints know them by."""
    stream: Any = None
    if isinstance(source.sampler, ShardSampler):
        stream = source.sampler.shards
    elif isinstance(source.sampler, StreamSampler):
        stream = source.sampler.stream

    if source.dataset is None:
        return {"data.train": stream, "data.collate": source.fetcher.collate}
    # Beside a map-style dataset, the stream is a DataLoader's batch sampler.
    return {"data.train": source.dataset, "sampler": stream, "data.collate": source.fetcher.collate}
