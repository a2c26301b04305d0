"""The test of the best checkpoint when training has ended, and a check before training that it will work."""

import copy
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import weights_in
from runner.data.loader import Loader
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.model.late_shapes import shape_like
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.trainer.evaluator import Evaluator
from runner.trainer.state import TrainState

_ADVICE = "Give it labels, or make it data.predict, for `lockstep predict`."


@dataclass
class FinalTest:
    """Its methods are collective, and do nothing for a run without a test set."""

    state: TrainState
    evaluator: Evaluator
    folder: RunFolder
    loaders: dict[str, Loader]  # of the test sets, by name
    sets: dict[str, Any]  # the test sets themselves
    training_set: Any
    read_alone: Callable[[Any], Loader]  # gives a loader that reads a set as one process would

    def measure(self, ranked_steps: list[int] | None) -> dict[str, float]:
        """Return the test metrics of the best checkpoint that is whole. The task gets its last weights back.

        With no `ranked_steps`, they are those of the task as it is.
        """
        if not self.loaders:
            return {}
        if ranked_steps is None:
            console.say("Testing the final weights.")
            return self.evaluator.measure("test", self.loaders)
        state = self.state
        device = state.world.device
        last = Checkpoint(self.folder.checkpoint(state.progress.step), device)
        path = with_shared_checksums(
            state.world, lambda verify: store.best_whole(self.folder, ranked_steps, last.folder, verify)
        )
        console.say(f"Testing {path.name}.")
        best = Checkpoint(path, device)
        shape_like(state.task, best, device)
        state.engine.sharding.load_state_dict(weights_in(best), path)
        try:
            with state.attributes.as_in(best):
                return self.evaluator.measure("test", self.loaders)
        finally:
            shape_like(state.task, last, device)
            state.engine.sharding.load_state_dict(within(last.unread, "model/"), last.folder)

    def check_sets(self) -> None:
        """Raise if the first micro-batch of a test set cannot give a loss.

        A task that fails on the training data too may only be unready for evaluation, so that is no error.
        """
        for name, data in self.sets.items():
            spare = _spare(data)
            fault = None if spare is None else self._fault_of(spare)
            if fault is None:
                continue
            key = f"data.test.{name}".rstrip(".")
            spare = _spare(self.training_set)
            training_fault = "it cannot be read twice" if spare is None else self._fault_of(spare)
            if training_fault is None:
                raise InputError(f"{key} cannot give a loss ({fault}). {_ADVICE}")
            if training_fault != fault:
                console.warn(f"{key} gives no loss yet ({fault}), so the test after training may fail.")

    def _fault_of(self, data: Any) -> str | None:
        """Return why this data's first micro-batch gives no loss, or None if it gives one."""
        try:
            with closing(self.read_alone(data).one_epoch()) as batches:
                first = next((batch for batch in batches if batch.micro_batches), None)
            if first is None:
                return "the task's weight() is 0 for all of it"
            self.evaluator.try_test(first)
        except Exception as error:
            return f"{type(error).__name__}: {str(error).rstrip('.')}"
        return None


def _spare(data: Any) -> Any:
    """Return the data, or a copy of it if reading would move it on, or None for a stream that cannot be copied."""
    inner = data.dataset if isinstance(data, DataLoader) else data
    if hasattr(inner, "__getitem__") and not isinstance(inner, IterableDataset):
        return data
    with suppress(Exception):
        return copy.deepcopy(data)
    return None
