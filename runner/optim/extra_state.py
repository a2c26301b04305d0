"""The state that some optimizers keep outside `state[parameter]`: counters, and the optimizer that they wrap."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from runner.optim.elementwise import placed
from runner.optim.optimizers import parameters_of


class ExtraOptimizerState:
    """Saves what has changed there since the optimizers were built, so that a changed setting is never undone."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = dict(optimizers)
        self._inner: dict[str, Optimizer] = {}  # those whose state is not the wrapper's
        for name, outer in optimizers.items():
            for key, inner in vars(outer).items():
                if isinstance(inner, Optimizer):
                    self._optimizers[f"{name}/{key}"] = inner
                    self._inner |= {} if inner.state is outer.state else {f"{name}/{key}": inner}
        self._built = {name: _numbers(each) for name, each in self._optimizers.items()}

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            held = parameters_of(optimizer) if name in self._inner else []
            own = {
                "numbers": {
                    key: value for key, value in _numbers(optimizer).items() if self._built[name].get(key) != value
                },
                "shared": {key: value for key, value in optimizer.state.items() if isinstance(key, str)},
                "parameters": [optimizer.state.get(each, {}) for each in held],
            }
            saved |= {name: own | {"class": type(optimizer).__name__}} if any(own.values()) else {}
        return saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            saved, held = state.get(name, {}), parameters_of(optimizer)
            if saved.get("class") != type(optimizer).__name__:
                continue
            vars(optimizer).update(saved["numbers"])
            for key, value in saved["shared"].items():
                optimizer.state[key] = value
            if len(saved["parameters"]) == len(held):
                for parameter, own in zip(held, saved["parameters"], strict=True):
                    optimizer.state[parameter] = placed(own, parameter, optimizer)


def _numbers(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}
