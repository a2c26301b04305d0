"""What checkpoints hold of a LightningModule, its DataModule and its callbacks, besides the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.callbacks.lightning.effects import Effects
from runner.callbacks.lightning.totals import as_plain, merged
from runner.checkpoint.format import check_storable
from runner.data.nested import moved
from runner.distributed.world import World
from runner.runtime.attributes import Attributes, Change, Place, content_of, is_storable
from runner.runtime.copies import Copier, Deferred
from runner.runtime.errors import InputError, RunError
from runner.runtime.redaction import is_secret_name
from runner.runtime.torch_internals import plain_name
from runner.tasks.lightning.checkpoint_hooks import call_load_hooks, call_save_hooks, plain_objects
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.logs import Reduced, warn_once
from runner.tasks.lightning.names import is_lightning_class, overrides
from runner.trainer.marks import NoWholeState


class SavedState:
    """The part of a run's state that is kept under the name `lightning`."""

    def __init__(self, host: Host, effects: Effects, world: World) -> None:
        self._host = host
        self._effects = effects
        self._world = world
        self.callbacks = CallbackStates(host)
        self.made_by_epoch: list[str] = []  # the attributes that on_train_epoch_start has added
        self.has_lent_weights = False  # whether hooks have put other weights in the module, for an evaluation
        self._other_weights: dict[str, Tensor] = {}
        self._first_hparams = {key: content_of(value) for key, value in host.module.hparams.items()}

    def other_weights(self) -> dict[str, Tensor]:
        """Return the weights that the hooks gave the latest state to be used, by their names in the task."""
        weights, self._other_weights = self._other_weights, {}
        return {plain_name(f"model.{name}"): value for name, value in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        if self.has_lent_weights:
            raise RunError("The run cannot be saved while an evaluation's hooks have other weights in the module.")
        totals = merged(self._world.gather(as_plain(self._host.logs.of_epoch.get("train", {}))))
        return self._state(self._counters(), self._effects.metric_states(), totals)

    def defer_state(self, copier: Copier) -> Deferred:
        """Return a function that gives the state without a collective. It calls `on_save_checkpoint` only then."""
        host = self._host
        totals = dict(host.logs.of_epoch.get("train", {}))
        is_spread = self._effects.is_spread or (self._world.size > 1 and bool(totals))
        metrics = {} if is_spread else self._effects.own_metric_states()
        counters = self._counters()
        callback_calls = host.callback_calls

        def state() -> dict[str, Any]:
            if is_spread:
                raise NoWholeState("each process had its own part of the module's metrics, lists or sums")
            if host.callback_calls != callback_calls:
                raise NoWholeState("Lightning's callbacks had been called since the last whole step")
            return self._state(counters, [moved(metrics, "cpu")], totals)

        return state

    def _changed_hyper_parameters(self) -> dict[str, Any]:
        """Return those of the module's `hparams` that a hook has changed, as one that anneals a weight does."""
        return {
            key: value
            for key, value in self._host.module.hparams.items()
            if is_storable(value) and not is_secret_name(str(key)) and content_of(value) != self._first_hparams.get(key)
        }

    def _counters(self) -> dict[str, Any]:
        situation = self._host.situation
        return {"epoch": situation.epoch, "global_step": situation.global_step}

    def _state(self, counters: dict[str, Any], metrics: list[Any], totals: dict[str, Reduced]) -> dict[str, Any]:
        host = self._host
        added = call_save_hooks(host, counters)
        left_out = [key for key, value in added.entries.items() if not _can_be_stored(value)]
        objects = plain_objects(added.entries, left_out)
        unsaved = [key for key in left_out if key not in objects]
        if unsaved:
            warn_once(
                f"on_save_checkpoint adds {', '.join(unsaved)}, which a checkpoint cannot hold without pickle. "
                "A resume takes those from the module as it is built."
            )
        self._other_weights = added.other_weights
        return {
            "checkpoint": {key: value for key, value in added.entries.items() if key not in left_out},
            "left_out": left_out,
            "of_objects": Attributes(lambda: objects).changes_since({}),
            "weights_under": added.weights_under,
            "other_weights": added.other_weights,
            "datamodule": None if host.datamodule is None else host.datamodule.state_dict(),
            "callbacks": self.callbacks.state_dict(),
            "made_by_epoch": self.made_by_epoch,
            "metrics": metrics,
            "reduced": as_plain(totals),
            "as_in_lightning": dict(host.logs.as_in_lightning),
            "epoch_names": sorted(host.logs.epoch_names),
            "hparams": self._changed_hyper_parameters(),
            "optimizer_steps": counters["global_step"],
            "should_stop": bool(host.trainer.should_stop),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        host = self._host
        call_load_hooks(host, state)
        self.callbacks.load_state_dict(state.get("callbacks", {}))
        self.made_by_epoch = state["made_by_epoch"]
        self._effects.load_metric_states(state.get("metrics", []))
        host.logs.of_epoch["train"] = merged([state.get("reduced", {})] if self._world.is_main else [])
        host.logs.as_in_lightning = dict(state.get("as_in_lightning", {}))
        host.logs.epoch_names = set(state.get("epoch_names", []))
        for key, value in state.get("hparams", {}).items():
            host.module.hparams[key] = value
        if host.situation.optimizer_steps is not None:
            host.situation.optimizer_steps = state["optimizer_steps"]
        host.trainer.should_stop = state.get("should_stop", False)


def _can_be_stored(value: Any) -> bool:
    try:
        check_storable([("", value)])
    except InputError:
        return False
    return True


class CallbackStates:
    """Each callback's `state_dict`. Of the user's own, also the attributes that have changed and what has state."""

    def __init__(self, host: Host) -> None:
        self._host = host
        keys = [str(callback.state_key) for callback in host.callbacks]
        names = [f"{key} {keys[:index].count(key) + 1}" for index, key in enumerate(keys)]
        self._by_name = dict(zip(names, host.callbacks, strict=True))
        self._users = {name: each for name, each in self._by_name.items() if not is_lightning_class(type(each))}
        self._attributes = Attributes(lambda: self._users)
        self._stamps = self._attributes.stamps()
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        loaded_places = [tuple(place) for place, _, _ in self._loaded.get("attributes", [])]
        states = {name: each.state_dict() for name, each in self._by_name.items()}
        return {
            "states": {name: _without_functions(state) for name, state in states.items() if state},
            "attributes": self._attributes.changes_since(self._stamps, also=loaded_places),
            "held": [(place, _without_functions(held.state_dict())) for place, held in self._held().items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
        if not self._loaded:
            return
        self._attributes.apply(Change(*change) for change in self._loaded["attributes"])
        held = self._held()
        for place, state in self._loaded["held"]:
            if tuple(place) in held:
                held[tuple(place)].load_state_dict(state)
        for name, state in self._loaded["states"].items():
            if name in self._by_name:
                self._by_name[name].load_state_dict(state)

    def _held(self) -> dict[Place, Any]:
        """Return the modules and optimizers that callbacks with no `state_dict` hold, such as a copy to average in."""
        trainer = self._host.trainer
        saved_elsewhere = {id(each) for each in (*self._host.module.modules(), *trainer.optimizers)}
        held = {}
        for place, value in self._attributes.values().items():
            has_state = issubclass(type(value), nn.Module | torch.optim.Optimizer) and id(value) not in saved_elsewhere
            if has_state and not overrides(self._users[place[0]], "state_dict"):
                held[place] = value
        return held


def _without_functions(state: Any) -> Any:
    """Return a state without the functions in its dicts, which the launch builds again."""
    if type(state) is not dict:
        return state
    return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
