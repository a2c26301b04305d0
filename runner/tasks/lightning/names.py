"""Lightning's names: its classes, its hooks, and the metrics that a module logs."""

import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

# By split: the module's step, and the word for that split in the names of hooks.
STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# These see a whole gradient, or step an optimizer.
OPTIMIZER_HOOKS = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)

TEXT = "'"  # among the names in some code, this begins a text that could be part of one

# Lightning 2 refuses the last three itself.
_NOT_CALLED = ("backward", "configure_sharded_model", "training_epoch_end", "validation_epoch_end", "test_epoch_end")
_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_from_lightning(value: Any, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of these classes of `lightning` or `pytorch_lightning`."""
    return any(base.__name__ in class_names and is_lightning_class(base) for base in type(value).__mro__)


def is_lightning_class(cls: type) -> bool:
    """Return whether a class is part of Lightning itself. Its demo models count as a user's."""
    return cls.__module__.startswith(_PACKAGES) and ".demos" not in cls.__module__


def package_of(module: Any) -> Any:
    """Return `lightning.pytorch` or `pytorch_lightning`, whichever a LightningModule is from."""
    base = next(
        base for base in type(module).__mro__ if base.__name__ == "LightningModule" and is_lightning_class(base)
    )
    return importlib.import_module(base.__module__.removesuffix(".core.module"))


def overrides(owner: Any, hook: str) -> bool:
    """Return whether a module, a DataModule or a callback has a version of that hook other than its base class's."""
    if hook in getattr(owner, "__dict__", ()):
        method = getattr(owner, hook)  # a DataModule may set Lightning's own, to say that it has no such loader
        lightnings = [vars(base).get(hook) for base in type(owner).__mro__ if is_lightning_class(base)]
        return callable(method) and getattr(method, "__func__", method) not in lightnings
    for base in type(owner).__mro__:
        if hook in vars(base):
            is_ready_made_callback = ".callbacks." in base.__module__ and base.__name__ != "Callback"
            return (is_ready_made_callback or not is_lightning_class(base)) and callable(getattr(owner, hook))
    return False


def hooks_not_called(module: Any) -> list[str]:
    """Return the hooks that a LightningModule has and Lockstep never calls."""
    return [hook for hook in _NOT_CALLED if overrides(module, hook)]


def names_used(methods: Iterable[str], owners: Iterable[Any], helpers: Iterable[Any] = ()) -> set[str]:
    """Return the names in the code of these methods of the `owners`, and in that of the methods which those name.

    The latter may be the owners' or the `helpers`'. The code of Lightning and of torch is left out.
    """
    owners_classes = _users_classes(owners)
    all_classes = owners_classes | _users_classes(helpers)
    pending = [vars(cls)[name] for cls in owners_classes for name in methods if name in vars(cls)]
    names: set[str] = set()
    while pending:
        member = pending.pop()
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, FunctionType):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            new_names = set(_names_in(code)) - names
            names |= new_names
            pending += [vars(cls)[name] for cls in all_classes for name in new_names if name in vars(cls)]
    return names


def _users_classes(objects: Iterable[Any]) -> set[type]:
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    return {cls for cls in classes if not (is_lightning_class(cls) or cls.__module__.startswith("torch."))}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield TEXT + constant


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
