"""Which attributes a LightningModule's steps may fill for a later hook, going by the names in the hooks' code."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.runtime.attributes import Attributes, Place, Slot, attributes_of
from runner.runtime.torch_internals import BatchNorm, registries
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import TEXT, WORDS, is_lightning_class, names_used
from runner.tasks.task import is_torchmetric

BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_END_HOOKS = {split: [f"on_{word}_epoch_end", f"on_{word}_end"] for split, word in WORDS.items()}
# Validation's hooks often report on training too.
_END_HOOKS["train"] += [*_END_HOOKS["val"], "on_validation_start", "on_validation_epoch_start", *BATCH_HOOKS]
_MODULE = ("",)  # the place of the LightningModule itself
_MODULES_OWN = frozenset(vars(nn.Module()))


class Readers:
    """Looks in the module, in its parts, in the user's callbacks, and in the helper objects that those hold."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._callbacks = [callback for callback in host.callbacks if not is_lightning_class(type(callback))]
        self._has_hooks = {
            split: any(owner in (host.module, *self._callbacks) for hook in hooks for owner in host.listeners(hook))
            for split, hooks in _END_HOOKS.items()
        }
        self._names: dict[str, set[str]] = {}  # by split: those in its end hooks
        self._owners: dict[str, dict[Place, Any]] = {}  # by split: the objects that may have such an attribute
        self.reads_after_each_batch = False
        self.divides_by_batches = False  # whether a hook asks for the number of an epoch's training batches

    def has_any(self, split: str) -> bool:
        """Return whether there is a hook of the user's that may read what a split's steps have done."""
        return self._has_hooks[split]

    def search(self, split: str) -> None:
        """Find the objects that a split's hooks may read."""
        if not self.has_any(split):
            return
        roots = {name: part for name, part in self._host.module.named_modules() if not _keeps_itself(part)}
        roots |= {f"{type(each).__name__}[{number}]": each for number, each in enumerate(self._callbacks)}
        owners = Attributes(lambda: roots).owners()
        listeners = [self._host.module, *self._callbacks]
        names = names_used(_END_HOOKS[split], listeners, owners.values()) - _MODULES_OWN
        if "getattr" in names:  # as in getattr(self, f"{stage}_correct")
            parts = [name.removeprefix(TEXT) for name in names if name.startswith(TEXT) and len(name) > 3]
            names |= {
                key for key in _holders_of(self._host.module) if any(part in key for part in parts)
            } - _MODULES_OWN
        self._names[split] = names
        self._owners[split] = {place: owner for place, owner in owners.items() if names & _holders_of(owner).keys()}
        if split == "train":
            own = names_used(["on_train_epoch_end"], listeners, owners.values())
            self.divides_by_batches = "num_training_batches" in own or own & {"train_dataloader", "dataset"} == {
                "train_dataloader"
            }
            each_batch = names_used(BATCH_HOOKS, listeners, owners.values())
            values = [slot.holder[slot.key] for slot in self.named(split).values() if slot.key in each_batch]
            self.reads_after_each_batch = any(type(value) is not bool and _may_be_filled(value) for value in values)

    def named(self, split: str) -> dict[Place, Slot]:
        """Return the attributes and buffers that a split's hooks name."""
        slots = {}
        for place, owner in self._owners.get(split, {}).items():
            holders = _holders_of(owner)
            for key in self._names[split] & holders.keys():
                slots[*place, key] = Slot(owner, holders[key], key)
        return slots

    def with_lists(self, split: str) -> dict[Place, Slot]:
        """Return those attributes, and all of the module's own."""
        module = self._host.module
        own = {(*_MODULE, key): Slot(module, vars(module), key) for key in vars(module).keys() - _MODULES_OWN}
        return self.named(split) | own


def _keeps_itself(module: nn.Module) -> bool:
    return is_torchmetric(module) or isinstance(module, BatchNorm)


def _holders_of(owner: Any) -> dict[str, dict[str, Any]]:
    """Return, for the name of each attribute and buffer, the dict that holds it."""
    attributes = attributes_of(owner)
    holders = dict.fromkeys(attributes, attributes)
    if isinstance(owner, nn.Module):
        _, buffers, _ = registries(owner)
        holders.update(dict.fromkeys(buffers, buffers))
    return holders


def _may_be_filled(value: Any) -> bool:
    return isinstance(value, int | float | list | dict | Tensor | np.ndarray)
