"""The batch of the step that is under way, which `before_step` handlers may change."""

from dataclasses import replace
from typing import Any

from runner.data.batch import Batch, SyncedBatch
from runner.data.nested import moved
from runner.data.train_loader import TrainLoader
from runner.distributed.engine import Engine
from runner.runtime.events import Event, Events
from runner.tasks.task import members_of
from runner.trainer.sync import Request, StepSync


class CurrentBatch:
    """Holds the batch, and has it weighed again if a handler may have changed what the task's `weight` counts."""

    def __init__(self, engine: Engine, loader: TrainLoader, sync: StepSync, events: Events) -> None:
        self._engine = engine
        self._loader = loader
        self._sync = sync
        self._events = events
        self._task_weighs = members_of(engine.model.task).weight is not None
        self._synced: SyncedBatch | None = None
        self._was_shown = False
        self._is_trained_on = False
        self.is_shown_after_steps = False  # whether a handler has ever read a batch after its update

    @property
    def synced(self) -> SyncedBatch:
        """The batch, with what the processes have told each other about it."""
        assert self._synced is not None, "no step has begun"
        return self._synced

    def begin(self, batch: Batch) -> None:
        """Take this process's part of the next batch. Collective."""
        if self._task_weighs and self._events.has_users_handlers(Event.BEFORE_STEP):
            self._sync.request(Request.REWEIGH)  # such a handler may be on this process alone
        self._synced = self._sync.sync_batch(batch)
        self._was_shown = False
        self._is_trained_on = False

    def show(self) -> list[Any]:
        """Return this process's micro-batches on the device, for a handler to read or to change."""
        if self._synced is None:
            return []
        self._was_shown = True
        self.is_shown_after_steps |= self._is_trained_on
        self._engine.keep_on_device(self._synced.local)
        return [micro.data for micro in self._synced.local.micro_batches]

    def after_handlers(self) -> SyncedBatch:
        """Return the batch to train on, weighed as `before_step` has left it. Collective."""
        self._is_trained_on = True
        if self._sync.consume(Request.REWEIGH):
            local = self.synced.local
            if self._was_shown:
                self._weigh_again(local)
            self._synced = self._sync.sync_weights(local)
        return self.synced

    def _weigh_again(self, batch: Batch) -> None:
        # A task's `weight` runs on the CPU.
        copies = [replace(micro, data=moved(micro.data, "cpu")) for micro in batch.micro_batches]
        on_host = replace(batch, micro_batches=copies)
        self._loader.weigh(on_host)
        weights = {micro.index: micro.weight for micro in on_host.micro_batches}  # without those of weight zero
        batch.micro_batches = [
            replace(micro, weight=weights[micro.index]) for micro in batch.micro_batches if micro.index in weights
        ]
