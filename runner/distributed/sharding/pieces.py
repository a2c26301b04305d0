"""Steps ZeRO's flat slices parameter by parameter, so that one without a gradient is left alone, as in plain torch."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.optim.elementwise import is_elementwise_state

IN_FLAT = object()  # in place of a piece of state that has a value for each element, and so stays with the flat slice


class Pieces:
    """A flat slice has one step count. Once a parameter has sat out a step, each needs its own.

    Args:
        optimizer: The one that steps the flat slices.
        places: For each flat slice, where this process's part of each parameter lies in it. That may be empty.
    """

    def __init__(self, optimizer: Optimizer, places: Mapping[Tensor, Mapping[str, slice]]) -> None:
        self._optimizer, self._places = optimizer, places
        self.flats = {name: flat for flat, own in places.items() for name in own}
        self.apart = False  # whether the parameters are stepped one by one
        self._states: dict[str, dict[str, Any]] = {}

    def state_of(self, name: str) -> dict[str, Any]:
        """A parameter's optimizer state, with `IN_FLAT` for what is element-wise."""
        if self.apart:
            return self._states.get(name, {})
        flat = self.flats[name]
        return _marked(self._optimizer.state.get(flat, {}), flat)

    def place_of(self, name: str) -> slice:
        """Where this process's part of a parameter lies in its flat slice."""
        return self._places[self.flats[name]][name]

    def view(self, name: str, flat: Tensor) -> Tensor:
        """A parameter's part of a tensor that is laid out as its flat slice."""
        return flat.detach()[self.place_of(name)]

    def split(self) -> None:
        """Step the parameters one by one from now on."""
        if not self.apart:
            self._states = {name: _copied(self.state_of(name)) for name in self.flats}
            self.apart = True

    def restore(self, states: Mapping[str, dict[str, Any]]) -> None:
        """Take the parameters' states from a checkpoint, in the form that `state_of` gives."""
        self._states = dict(states)
        for own in self._places.values():
            ages = {float(states[name].get("step", 0)) if name in states else None for name in own}
            self.apart |= len(ages) > 1

    @contextmanager
    def in_place_of_flats(self, unused: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Within it, the optimizer holds a view of each parameter that is not `unused`, with its gradient and state."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        flats = [group["params"] for group in groups]
        pieces: dict[str, Tensor] = {}
        for group in groups:
            own = {
                name: self._piece(name) for flat in group["params"] for name in self._places[flat] if name not in unused
            }
            group["params"] = list(own.values())
            pieces |= own
        try:
            yield pieces
        finally:
            for group, held in zip(groups, flats, strict=True):
                group["params"] = held
            for name, piece in pieces.items():
                self._keep(name, piece, state.pop(piece))

    def _piece(self, name: str) -> Tensor:
        flat, place, state = self.flats[name], self.place_of(name), self._optimizer.state
        assert flat.grad is not None
        piece = nn.Parameter(flat.detach()[place])
        piece.grad = flat.grad[place]
        own = self.state_of(name).items()
        state[piece] = {key: state[flat][key][place] if value is IN_FLAT else value for key, value in own}
        return piece

    def _keep(self, name: str, piece: Tensor, state: dict[str, Any]) -> None:
        flat = self.flats[name]
        held, self._states[name] = self._optimizer.state[flat], _marked(state, piece)
        for key, value in self._states[name].items():
            if value is IN_FLAT:
                if key not in held:
                    held[key] = torch.zeros_like(flat)
                held[key][self.place_of(name)] = state[key]  # no copy, unless the optimizer made a new tensor


def _marked(state: Mapping[str, Any], like: Tensor) -> dict[str, Any]:
    return {key: IN_FLAT if is_elementwise_state(key, value, like.shape) else value for key, value in state.items()}


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value if value is IN_FLAT else copy.deepcopy(value) for key, value in state.items()}
