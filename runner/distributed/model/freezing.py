"""`requires_grad` that is switched during a run: which parameters are trained, and what a resume must know of it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from runner.runtime.errors import InputError


class Freezing:
    """A parameter joins the training when it first needs a gradient, and stays in it if it is frozen later.

    Until it joins it is kept out of its optimizer's group, so that a frozen base costs no memory or communication.
    One without elements, which modules keep to know their device, never joins: FSDP and DeepSpeed cannot take it.

    Args:
        parameters: The task's, by name. A strategy that replaces them updates this mapping.
        optimizers: By name.
    """

    def __init__(self, parameters: Mapping[str, Tensor], optimizers: Mapping[str, Optimizer]) -> None:
        self._parameters, self._optimizers = parameters, optimizers
        names = {parameter: name for name, parameter in parameters.items()}
        self._groups = {
            key: [[names[each] for each in group["params"]] for group in optimizer.param_groups]
            for key, optimizer in optimizers.items()
        }
        offered = {name for groups in self._groups.values() for group in groups for name in group}
        self._as_built = self._at_start = self._flags()
        filled = [name for name, each in parameters.items() if each.numel()]
        frozen = [name for name in filled if not self._as_built[name]]
        self._waiting = [name for name in frozen if name in offered]
        self._never_held = [name for name in frozen if name not in offered]
        self._switched: dict[str, bool] = {}  # by earlier launches
        self.staged: set[str] = set()  # which another strategy would be built without
        self.joined = dict.fromkeys(name for name in filled if self._as_built[name] and name in offered)
        self.fill_groups(parameters)

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        self._set(self._as_built)

    def held_by(self, optimizer: str) -> list[str]:
        """The names of an optimizer's parameters that have joined, in its order."""
        return [name for group in self._groups[optimizer] for name in group if name in self.joined]

    def fill_groups(self, tensors: Mapping[str, Tensor]) -> None:
        """Have the optimizers' groups hold these `tensors`, for the parameters that have joined."""
        for key, optimizer in self._optimizers.items():
            for group, names in zip(optimizer.param_groups, self._groups[key], strict=False):
                group["params"] = [tensors[name] for name in names if name in self.joined]

    def unfrozen(self) -> list[str]:
        """The parameters that need a gradient and have yet to join."""
        return [name for name in self._waiting if self._parameters[name].requires_grad]

    def check_held(self) -> None:
        """Raise if a parameter that no optimizer holds has been unfrozen."""
        for name in self._never_held:
            if self._parameters[name].requires_grad:
                raise InputError(
                    f"{name} was unfrozen during the run, but no optimizer holds it. Build the task with it "
                    "trainable and freeze it in before_run, or hand fit an optimizer that holds it."
                )

    def join(self, names: list[str]) -> None:
        self.joined |= dict.fromkeys(names)
        self._waiting = [name for name in self._waiting if name not in self.joined]

    def start(self) -> None:
        """Switch again what earlier launches switched. It follows `before_run`, which every launch repeats."""
        self._at_start = self._flags()
        self._set(self._switched)

    def state_dict(self) -> dict[str, Any]:
        flags = self._flags().items()
        switched = {name: flag for name, flag in flags if flag != self._at_start[name] or name in self._switched}
        joined = [name for name in self.joined if name in self.staged or not self._as_built[name]]
        return {"joined": joined, "switched": switched}

    def restore(self, state: Mapping[str, Any]) -> list[str]:
        """Take an earlier launch's state. Returns the parameters that had joined then, and must do so again."""
        self._switched = {name: flag for name, flag in state["switched"].items() if name in self._parameters}
        return [name for name in state["joined"] if name in self._waiting]

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.items()}

    def _set(self, flags: Mapping[str, bool]) -> None:
        for name, flag in flags.items():
            if self._parameters[name].requires_grad != flag:
                self._parameters[name].requires_grad_(flag)


@contextmanager
def trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Within it, these parameters need a gradient."""
    frozen = [parameter.requires_grad_(True) for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
