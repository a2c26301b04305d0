"""Loaders that a LightningModule or its DataModule makes anew in later epochs."""

from collections.abc import Callable
from typing import Any

from runner.data.agreement import ALLOW_DIFFERENCES
from runner.data.loader import Loader
from runner.runtime.errors import InputError
from runner.runtime.seeds import Purpose, derive, seed_everything
from runner.setup.content import content_digest
from runner.setup.lightning.data import sets_of
from runner.tasks.lightning.host import Host
from runner.trainer.state import TrainState

LoadersOf = Callable[[str, dict[str, Any]], dict[str, Loader]]  # gives the loaders of a split's sets, by name


def epochs_between_reloads(host: Host) -> int:
    """Return the user's Trainer's interval, or with none, 1 if a loader's hook has asked for the epoch. 0 is never."""
    if host.users_trainer is not None:
        return int(host.users_trainer.reload_dataloaders_every_n_epochs)
    return int(any(host.situation.made_loaders.get(split) for split in ("train", "val")))


class Reloads:
    """Gives the training loader of an epoch, and renews those in `val` with it. Collective.

    Every launch is built with the loaders of the first epoch. A resume then calls the hooks once more, with the epoch
    and the seed of their last call, and checks that they give what they gave then.
    """

    def __init__(
        self, host: Host, state: TrainState, val: dict[str, Loader], loaders_of: LoadersOf, collate: Any
    ) -> None:
        self._host = host
        self._val = val
        self._loaders_of = loaders_of
        self._collate = collate
        self._state = state
        self._every = epochs_between_reloads(host)
        self._loader = state.loader.loader
        self._epoch = 0
        self._digest: str | None = None
        self._loaded: dict[str, Any] = {}

    def __call__(self, epoch: int) -> Loader:
        first_epoch = epoch - epoch % self._every
        if first_epoch != self._epoch:
            self._reload(first_epoch)
        self._loaded = {}
        return self._loader

    def _reload(self, epoch: int) -> None:
        host = self._host
        situation = host.situation
        self._epoch = epoch
        sets = {}
        situation.shown_epoch = epoch
        for split in sorted(situation.made_loaders.keys() & {"train", "val"}):
            seed_everything(derive(situation.config.seed, Purpose.HANDLER, epoch) % 2**32)
            sets[split] = sets_of(host, split, self._collate, host.datamodule)
        situation.shown_epoch = None

        if "val" in sets:
            self._val.update(self._loaders_of("val", sets["val"]))
        if "train" in sets:
            steps_before = self._loader.sampler.steps_left()
            self._loader = self._loaders_of("train", sets["train"])[""]
            self._digest = content_digest(getattr(sets["train"][""], "dataset", None))
            self._check(has_other_length=self._loader.sampler.steps_left() != steps_before)

    def _check(self, has_other_length: bool) -> None:
        config = self._host.situation.config
        is_changed = self._loaded.get("epoch") == self._epoch and self._loaded["digest"] != self._digest
        if self._state.world.broadcast(is_changed) and not config.data.allow_differences:
            raise InputError(
                f"train_dataloader gives other data for epoch {self._epoch} than it did before the resume. Have it "
                f"follow only the epoch and attributes that it does not change. {ALLOW_DIFFERENCES}"
            )
        if has_other_length and config.train.epochs and self._state.schedules.needs_total():
            raise InputError(
                "train_dataloader has another length in a later epoch, and the config's schedule needs the run's. "
                "Give that as train.steps alone, or use schedule.name=constant."
            )

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or {"epoch": self._epoch, "digest": self._digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
