"""The state that some optimizers keep outside `state[parameter]`: counters, and the optimizer that they wrap."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from runner.optim.elementwise import placed
from runner.optim.optimizers import parameters_of


class ExtraOptimizerState:
    """Saves and loads what optimizers keep outside `state[parameter]`.

    For each optimizer, and each that one of them wraps, the checkpoint may have:
        numbers: Its numeric attributes that have changed since it was built. The others are settings, and a resume
            must not undo a change to one.
        shared: The entries of its `state` that belong to no parameter.
        parameters: The state of each parameter, if it is a wrapped optimizer that does not share its wrapper's.
        class: The name of its class. An optimizer of another class loads nothing.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = dict(optimizers)
        self._with_separate_state: set[str] = set()  # the wrapped optimizers whose state is not the wrapper's
        for name, wrapper in optimizers.items():
            for attribute, inner in vars(wrapper).items():
                if not isinstance(inner, Optimizer):
                    continue
                inner_name = f"{name}/{attribute}"
                self._optimizers[inner_name] = inner
                if inner.state is not wrapper.state:
                    self._with_separate_state.add(inner_name)
        self._initial_numbers = {name: _numbers_of(optimizer) for name, optimizer in self._optimizers.items()}

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, optimizer in self._optimizers.items():
            initial = self._initial_numbers[name]
            numbers = {key: value for key, value in _numbers_of(optimizer).items() if initial.get(key) != value}
            shared = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
            parameter_states = []
            if name in self._with_separate_state:
                parameter_states = [optimizer.state.get(parameter, {}) for parameter in parameters_of(optimizer)]

            if numbers or shared or parameter_states:
                state[name] = {
                    "numbers": numbers,
                    "shared": shared,
                    "parameters": parameter_states,
                    "class": type(optimizer).__name__,
                }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            saved = state.get(name, {})
            if saved.get("class") != type(optimizer).__name__:
                continue
            parameters = parameters_of(optimizer)
            vars(optimizer).update(saved["numbers"])
            for key, value in saved["shared"].items():
                optimizer.state[key] = value
            if len(saved["parameters"]) == len(parameters):
                for parameter, parameter_state in zip(parameters, saved["parameters"], strict=True):
                    optimizer.state[parameter] = placed(parameter_state, parameter, optimizer)


def _numbers_of(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}
