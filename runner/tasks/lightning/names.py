"""Lightning's names: its classes, its hooks, and the metrics that a module logs."""

import re
from collections.abc import Iterator
from typing import Any

STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}  # in the names of hooks
TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_CALLED = {
    *(
        f"on_{word}_{span}{edge}"
        for word in WORDS.values()
        for span in ("", "epoch_", "batch_")
        for edge in ("start", "end")
    ),
    *(
        "on_fit_start",
        "on_fit_end",
        "on_save_checkpoint",
        "on_load_checkpoint",
        "configure_model",
        "configure_optimizers",
    ),
    *(f"on_{word}_model_eval" for word in WORDS.values()),
    *TRANSFERS,
}
_HOOK = re.compile(r"on_\w+|configure_\w+|optimizer_\w+|backward")
_REMOVED_HOOK = re.compile(r"(training|validation|test)_(epoch|step)_end|on_epoch_(start|end)")


def is_from_lightning(value: Any, class_name: str) -> bool:
    """Whether it is an instance of that class of `lightning` or `pytorch_lightning`."""
    return any(kind.__name__ == class_name and _is_lightnings(kind) for kind in type(value).__mro__)


def _is_lightnings(kind: type) -> bool:
    return (
        kind.__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))
        and ".demos" not in kind.__module__
    )


def overrides(owner: Any, hook: str) -> bool:
    """Whether a module or a DataModule has that hook of its own."""
    defining = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    is_own = hook in getattr(owner, "__dict__", ()) or bool(defining and not _is_lightnings(defining))
    return is_own and callable(getattr(owner, hook))


def hooks_not_called(owner: Any) -> list[str]:
    """Those that it overrides."""
    known = {
        name for kind in type(owner).__mro__ if _is_lightnings(kind) for name in vars(kind) if _HOOK.fullmatch(name)
    }
    hooks = known - _CALLED | set(filter(_REMOVED_HOOK.fullmatch, dir(type(owner))))
    return sorted(hook for hook in hooks if overrides(owner, hook))


def within(split: str, name: str) -> str:
    """A logged name without its split, which Lockstep puts before it: `loss` for `val_loss`."""
    return re.sub(rf"^({split}|{WORDS[split]}|{split}ing)[_/](?=.)", "", name)


def spellings(name: str) -> Iterator[str]:
    """What Lockstep may call a metric that Lightning calls `name`, the likeliest first."""
    yield name
    name, _, number = name.partition("/dataloader_idx_")
    splits = sorted(("val", "train", "test"), key=lambda split: within(split, name) == name)
    for split in splits if within(splits[0], name) == name else splits[:1]:
        for each in (name, re.sub("_(epoch|step)$", "", name)):
            yield "/".join(filter(None, [split, number, within(split, each)]))
