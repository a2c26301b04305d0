"""Whether a scheduler counts steps or epochs, where its user has not said."""

from typing import Any, NamedTuple

from torch.optim import lr_scheduler

from runner.runtime.errors import InputError
from runner.runtime.torch_internals import last_phase_of

_STEPPED_AFTER_EACH_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_LIBRARIES_THAT_COUNT_STEPS = ("transformers.", "diffusers.")
_LENGTH_ATTRIBUTES = ("T_max", "total_iters", "total_steps", "num_training_steps", "t_total")


class RunSpan(NamedTuple):
    """How long a run is. Each count is None where it is not known."""

    steps: int | None
    steps_per_epoch: int | None
    epochs: int | None  # only if the config gives the run's length in epochs


def interval_of(scheduler: Any, span: RunSpan) -> str:
    """Return `step` or `epoch` for a scheduler that takes no metric. Raise if people use it in both ways."""
    if _counts_steps_by_kind(scheduler) or _changes_nothing(scheduler):
        return "step"
    if not _has_several_epochs(span) or span.steps_per_epoch == 1:
        return "step"

    lengths = _lengths_of(scheduler)
    steps_of_all_epochs = (span.epochs or 0) * (span.steps_per_epoch or 0)
    if lengths & {span.steps, steps_of_all_epochs or None}:
        return "step"
    if span.epochs in lengths:
        return "epoch"

    # torch's own are documented in epochs, and are often stepped after each batch all the same.
    is_torchs = type(scheduler).__module__ == lr_scheduler.__name__
    if not is_torchs and not span.epochs:
        return "step"
    raise InputError(
        f"{type(scheduler).__name__} may count steps or epochs. Say which: schedule.interval=step or epoch in a "
        'config, or runner.Schedule(scheduler, interval="epoch") for one that is handed to fit.'
    )


def _lengths_of(scheduler: Any) -> set[int]:
    """Return what a scheduler says of how often it is to be stepped."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        start, last = last_phase_of(scheduler)
        return {start + length for length in _lengths_of(last)}
    lengths = [getattr(scheduler, name, None) for name in _LENGTH_ATTRIBUTES]
    return {length for length in lengths if isinstance(length, int)}


def _counts_steps_by_kind(scheduler: Any) -> bool:
    if isinstance(scheduler, _STEPPED_AFTER_EACH_BATCH):
        return True
    functions = getattr(scheduler, "lr_lambdas", None)
    if not functions:
        return False
    function = getattr(functions[0], "func", functions[0])  # it may be a partial
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES_THAT_COUNT_STEPS)


def _changes_nothing(scheduler: Any) -> bool:
    return type(scheduler) is lr_scheduler.ConstantLR and scheduler.factor == 1


def _has_several_epochs(span: RunSpan) -> bool:
    if span.steps and span.steps_per_epoch:
        return span.steps > span.steps_per_epoch
    return (span.epochs or 1) > 1
