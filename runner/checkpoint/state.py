"""Everything that a run is at one step, as the entries of a checkpoint."""

from collections.abc import Iterator
from typing import Any, Protocol

from runner.backends.base import Backend
from runner.checkpoint.entries import within
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import weights_in
from runner.checkpoint.weights import read_weights, write_weights
from runner.errors import InputError
from runner.training.ema import Ema


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class RunState:
    def __init__(self, backend: Backend, ema: Ema, about: dict[str, Any], restored: Checkpoint | None) -> None:
        """`about` holds the config, and what it came to."""
        self._backend, self._ema, self._about, self._restored = backend, ema, about, restored
        self._parts: dict[str, Stateful] = {}

    def keep(self, name: str, part: Stateful, restore: bool = True) -> None:
        """Save the part's state from now on, and give it the state that it had in the checkpoint resumed from."""
        if name in self._parts:
            raise InputError(f"Two objects are kept in the checkpoint as {name}. Give each a name of its own.")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise InputError(f"To be kept in a checkpoint, {name} needs both state_dict and load_state_dict.")
        self._parts[name] = part
        if restore and self._restored and f"state/{name}" in self._restored:
            part.load_state_dict(self._restored[f"state/{name}"])

    def small_entries(self) -> list[tuple[str, Any]]:
        return [("about", self._about), *((f"state/{name}", part.state_dict()) for name, part in self._parts.items())]

    def large_entries(self) -> Iterator[tuple[str, Any]]:
        """Whole tensors, one at a time. Collective."""
        backend = self._backend
        if self._ema.enabled:
            with self._ema.applied():  # first and as copies, since the swaps change the weights in place
                for name, value in read_weights(backend, only_trainable=True):
                    yield f"ema/{name}", value.clone()
        yield from ((f"model/{name}", value) for name, value in read_weights(backend))
        for optimizer, names in backend.optimizers.parameter_names.items():
            for name in names:
                for key, value in backend.read_optimizer(optimizer, name):
                    yield f"optimizer/{optimizer}/{name}/{key}", value

    def restore_tensors(self, checkpoint: Checkpoint) -> None:
        backend = self._backend
        if self._ema.enabled:
            write_weights(backend, weights_in(checkpoint), checkpoint.folder)
            self._ema.restart()
        write_weights(backend, within(checkpoint, "model/"), checkpoint.folder)
        self._restore_optimizers(checkpoint)

    def _restore_optimizers(self, checkpoint: Checkpoint) -> None:
        saved = within(checkpoint, "optimizer/")
        keys: dict[str, list[str]] = {}
        for entry in saved:
            owner, _, key = entry.rpartition("/")
            keys.setdefault(owner, []).append(key)
        for optimizer, names in self._backend.optimizers.parameter_names.items():
            if checkpoint["about"]["optimizers"].get(optimizer) != self._about["optimizers"][optimizer]:
                continue  # another algorithm, which was allowed, starts afresh
            for name in names:
                owner = f"{optimizer}/{name}"
                if owner in keys:
                    self._backend.write_optimizer(
                        optimizer, name, {key: saved[f"{owner}/{key}"] for key in keys[owner]}
                    )
