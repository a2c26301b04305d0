"""What `on_save_checkpoint` adds to a checkpoint, and how `on_load_checkpoint` gets it back."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from runner.runtime.attributes import Attributes, Change
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.logs import warn_once

KEPT_AS = "lightning"  # the name of the module's extra state in checkpoints


class Added(NamedTuple):
    """What the hooks have made of a checkpoint."""

    entries: dict[str, Any]  # the counters, and the new entries
    weights_under: list[str]  # the further keys under which they have put the module's weights
    other_weights: dict[str, Tensor]  # what they have put in place of some of those, such as an average


def call_save_hooks(host: Host, counters: dict[str, Any]) -> Added:
    """Call `on_save_checkpoint` of the callbacks and of the module."""
    if not host.has("on_save_checkpoint"):
        return Added(counters, [], {})
    weights = host.module.state_dict()
    shown_weights = dict(weights)
    usual = _usual_entries(host)
    checkpoint = counters | usual | {"state_dict": shown_weights}
    host.fire("on_save_checkpoint", checkpoint)

    left = checkpoint.pop("state_dict", {})
    if left.keys() != weights.keys():
        warn_once(
            "on_save_checkpoint adds to the state_dict or takes from it, which has no effect: all of it is saved."
        )
    others = {name: value for name, value in left.items() if _can_replace(value, weights.get(name))}
    weights_under = [key for key, value in checkpoint.items() if value is shown_weights]
    unsaved = [*weights_under, host.module.CHECKPOINT_HYPER_PARAMS_KEY, *(key for key in usual if not usual[key])]
    return Added({key: value for key, value in checkpoint.items() if key not in unsaved}, weights_under, others)


def call_load_hooks(host: Host, state: Mapping[str, Any]) -> None:
    """Call `on_load_checkpoint` of the module and of the callbacks, and load the DataModule's state.

    Entries that the checkpoint could not hold come from the module as it was built, and get their attributes back.
    """
    saved = dict(state["checkpoint"])
    host.situation.saved = saved
    if host.has("on_load_checkpoint"):
        checkpoint = _usual_entries(host)
        if state["left_out"]:
            checkpoint.update(call_save_hooks(host, dict(saved)).entries)
            objects = plain_objects(checkpoint, state["left_out"])
            Attributes(lambda: objects).apply(Change(*change) for change in state.get("of_objects", []))
        checkpoint.update(saved)
        weights = host.module.state_dict()
        checkpoint.update(dict.fromkeys(state.get("weights_under", []), weights))
        checkpoint["state_dict"] = weights | state.get("other_weights", {})
        host.fire("on_load_checkpoint", checkpoint)
    if host.datamodule is not None and state["datamodule"]:
        host.datamodule.load_state_dict(state["datamodule"])


def plain_objects(entries: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return those of these entries whose state is in their attributes, such as an annealer."""
    values = {key: entries[key] for key in keys if key in entries}
    return {key: value for key, value in values.items() if hasattr(value, "__dict__") and not callable(value)}


def _usual_entries(host: Host) -> dict[str, Any]:
    """Return the entries that hooks expect in any of Lightning's checkpoints. The run has their content elsewhere."""
    hyper_parameters = {host.module.CHECKPOINT_HYPER_PARAMS_KEY: dict(host.module.hparams)}
    return hyper_parameters | {"callbacks": {}, "optimizer_states": [], "lr_schedulers": []}


def _can_replace(value: Any, weight: Any) -> bool:
    if value is weight or not (isinstance(value, Tensor) and isinstance(weight, Tensor)):
        return False
    return value.shape == weight.shape and value.dtype == weight.dtype
