"""Finding out before training that a test set cannot give a loss."""

import copy
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.data.loader import Loader
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.trainer.evaluator import Evaluator

_ADVICE = "Give it labels, or make it data.predict, for `lockstep predict`."


def check_test_sets(sets: dict[str, Any], train: Any, loader_of: Callable[[Any], Loader], evaluator: Evaluator) -> None:
    """Try each set's first micro-batch. `loader_of` reads a set as one process would. Collective.

    A task that fails on the training data too may only be unready for evaluation, so that is no error.
    """

    def fault_of(data: Any) -> str | None:
        try:
            with closing(loader_of(data).one_epoch()) as batches:
                batch = next((each for each in batches if each.micro_batches), None)
            if batch is None:
                return "the task's weight() is 0 for all of it"
            evaluator.try_test(batch)
        except Exception as error:
            return f"{type(error).__name__}: {str(error).rstrip('.')}"
        return None

    for name, data in sets.items():
        if (spare := _spare(data)) is not None and (fault := fault_of(spare)):
            key, known = f"data.test.{name}".rstrip("."), _spare(train)
            other = "it cannot be read twice" if known is None else fault_of(known)
            if not other:
                raise InputError(f"{key} cannot give a loss ({fault}). {_ADVICE}")
            if other != fault:
                console.warn(f"{key} gives no loss yet ({fault}), so the test after training may fail.")


def _spare(data: Any) -> Any:
    """The data, or a copy if reading would move it on. None for a stream that cannot be copied."""
    inner = data.dataset if isinstance(data, DataLoader) else data
    if hasattr(inner, "__getitem__") and not isinstance(inner, IterableDataset):
        return data
    with suppress(Exception):
        return copy.deepcopy(data)
    return None
