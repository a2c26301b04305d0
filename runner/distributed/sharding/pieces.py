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
    """Keeps an optimizer's state for each parameter's piece of ZeRO's flat slices.

    A flat slice has one step count. Once a parameter has been left out of a step, each needs its own.

    Args:
        optimizer: The one that steps the flat slices.
        places: For each flat slice, where this process's part of each parameter lies in it. That may be empty.
    """

    def __init__(self, optimizer: Optimizer, places: Mapping[Tensor, Mapping[str, slice]]) -> None:
        self.apart = False  # whether the parameters are stepped one by one
        self.flats: dict[str, Tensor] = {}  # each parameter's flat slice
        for flat, names in places.items():
            for name in names:
                self.flats[name] = flat
        self._optimizer = optimizer
        self._places = places
        self._states: dict[str, dict[str, Any]] = {}  # each parameter's, while they are apart

    def state_of(self, name: str) -> dict[str, Any]:
        """Return a parameter's optimizer state, with `IN_FLAT` for what is element-wise."""
        if self.apart:
            return self._states.get(name, {})
        flat = self.flats[name]
        return _marked(self._optimizer.state.get(flat, {}), flat)

    def place_of(self, name: str) -> slice:
        """Return where this process's part of a parameter lies in its flat slice."""
        return self._places[self.flats[name]][name]

    def view(self, name: str, flat: Tensor) -> Tensor:
        """Return a parameter's part of a tensor that is laid out as its flat slice."""
        return flat.detach()[self.place_of(name)]

    def split(self) -> None:
        """Step the parameters one by one from now on."""
        if not self.apart:
            self._states = {name: _copied(self.state_of(name)) for name in self.flats}
            self.apart = True

    def restore(self, states: Mapping[str, dict[str, Any]]) -> None:
        """Take the parameters' states from a checkpoint, in the form that `state_of` gives."""
        self._states = dict(states)
        for names in self._places.values():
            step_counts = {_step_count(states.get(name)) for name in names}
            if len(step_counts) > 1:
                self.apart = True

    @contextmanager
    def in_place_of_flats(self, unused: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Have the optimizer hold, for a `with` block, a piece for each parameter that is not `unused`.

        A piece is a view of the flat slice, with its gradient and state. The block is given the pieces by name.
        """
        groups = self._optimizer.param_groups
        flats_by_group = [group["params"] for group in groups]
        pieces: dict[str, Tensor] = {}
        for group in groups:
            pieces_of_group = {}
            for flat in group["params"]:
                for name in self._places[flat]:
                    if name not in unused:
                        pieces_of_group[name] = self._new_piece(name)
            group["params"] = list(pieces_of_group.values())
            pieces |= pieces_of_group
        try:
            yield pieces
        finally:
            for group, flats in zip(groups, flats_by_group, strict=True):
                group["params"] = flats
            for name, piece in pieces.items():
                self._take_back_state(name, piece)

    def _new_piece(self, name: str) -> Tensor:
        """Return a parameter's piece with its gradient, and give the optimizer the piece's state."""
        flat = self.flats[name]
        place = self.place_of(name)
        assert flat.grad is not None
        piece = nn.Parameter(flat.detach()[place])
        piece.grad = flat.grad[place]

        piece_state = {}
        for key, value in self.state_of(name).items():
            if value is IN_FLAT:
                piece_state[key] = self._optimizer.state[flat][key][place]
            else:
                piece_state[key] = value
        self._optimizer.state[piece] = piece_state
        return piece

    def _take_back_state(self, name: str, piece: Tensor) -> None:
        """Take a stepped piece's state out of the optimizer. What is element-wise goes to the flat slice's state."""
        flat = self.flats[name]
        piece_state = self._optimizer.state.pop(piece)
        flat_state = self._optimizer.state[flat]
        self._states[name] = _marked(piece_state, piece)
        for key, value in self._states[name].items():
            if value is not IN_FLAT:
                continue
            if key not in flat_state:
                flat_state[key] = torch.zeros_like(flat)
            flat_state[key][self.place_of(name)] = piece_state[key]  # no copy, unless the optimizer made a new tensor


def _marked(state: Mapping[str, Any], stepped: Tensor) -> dict[str, Any]:
    """Return the optimizer's state of the tensor `stepped`, with `IN_FLAT` in place of what is element-wise."""
    marked = dict(state)
    for key, value in state.items():
        if is_elementwise_state(key, value, stepped.shape):
            marked[key] = IN_FLAT
    return marked


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a state, in which `IN_FLAT` is still the same object."""
    copied = dict(state)
    for key, value in state.items():
        if value is not IN_FLAT:
            copied[key] = copy.deepcopy(value)
    return copied


def _step_count(state: Mapping[str, Any] | None) -> float | None:
    if state is None:
        return None
    return float(state.get("step", 0))
