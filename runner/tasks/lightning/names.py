"""Lightning's names: its classes, its hooks, and the metrics that a module logs."""

import re
from collections.abc import Iterator
from typing import Any

# By split: the module's step, and the word for that split in the names of hooks.
STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_HOOK = re.compile(r"on_\w+|configure_\w+|optimizer_\w+|backward")
_REMOVED_HOOK = re.compile(r"(training|validation|test)_(epoch|step)_end|on_epoch_(start|end)")  # of Lightning 1
_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_from_lightning(value: Any, class_name: str) -> bool:
    """Return whether `value` is an instance of that class of `lightning` or `pytorch_lightning`."""
    return any(base.__name__ == class_name and _is_lightning_class(base) for base in type(value).__mro__)


def _is_lightning_class(cls: type) -> bool:
    """Return whether a class is part of Lightning itself. Its demo models count as a user's."""
    return cls.__module__.startswith(_PACKAGES) and ".demos" not in cls.__module__


def overrides(owner: Any, hook: str) -> bool:
    """Return whether a module or a DataModule has a version of that hook other than Lightning's."""
    if hook in getattr(owner, "__dict__", ()):
        return callable(getattr(owner, hook))
    for base in type(owner).__mro__:
        if hook in vars(base):
            return not _is_lightning_class(base) and callable(getattr(owner, hook))
    return False


def hooks_not_called(owner: Any) -> list[str]:
    """Return the hooks that a module or a DataModule overrides and Lockstep never calls."""
    hooks: set[str] = set()
    for base in type(owner).__mro__:
        if _is_lightning_class(base):
            hooks.update(name for name in vars(base) if _HOOK.fullmatch(name))
    hooks -= _called_hooks()
    hooks.update(name for name in dir(type(owner)) if _REMOVED_HOOK.fullmatch(name))
    return sorted(hook for hook in hooks if overrides(owner, hook))


def _called_hooks() -> set[str]:
    """Return the hooks that Lockstep calls."""
    hooks = {
        "on_fit_start",
        "on_fit_end",
        "on_save_checkpoint",
        "on_load_checkpoint",
        "configure_model",
        "configure_optimizers",
        *TRANSFER_HOOKS,
    }
    for word in WORDS.values():
        for moment in ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end", "model_eval"):
            hooks.add(f"on_{word}_{moment}")
    return hooks


def without_split(split: str, name: str) -> str:
    """Return a logged name without its split, which Lockstep puts before it: `loss` for `val_loss`."""
    return re.sub(rf"^({split}|{WORDS[split]}|{split}ing)[_/](?=.)", "", name)


def spellings(name: str) -> Iterator[str]:
    """Yield the names that Lockstep may have for a metric that Lightning calls `name`, the likeliest first."""
    yield name
    name, _, set_number = name.partition("/dataloader_idx_")
    splits = ["val", "train", "test"]
    for split in splits:
        if without_split(split, name) != name:  # the name says which split it is of
            splits = [split]
            break
    without_suffix = re.sub("_(epoch|step)$", "", name)
    for split in splits:
        for variant in (name, without_suffix):
            parts = [split, set_number, without_split(split, variant)]
            yield "/".join(part for part in parts if part)
