"""Which parameters are trained, while `requires_grad` is switched during a run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from runner.runtime.errors import InputError
from runner.runtime.switches import Switches


class Freezing:
    """A parameter joins the training when it first needs a gradient, and stays in it if it is frozen later.

    Until it joins, it is kept out of its optimizer's group, so that a frozen base costs no memory or communication.
    A parameter without elements, which a module may keep to know its device, never joins: FSDP and DeepSpeed cannot
    take it.

    Args:
        parameters: The task's, by name. A sharding that replaces them updates this mapping.
        optimizers: By name.
    """

    def __init__(self, parameters: Mapping[str, Tensor], optimizers: Mapping[str, Optimizer]) -> None:
        self._parameters = parameters
        self._optimizers = optimizers
        self._as_built = self._flags()
        self.switches = Switches(self._flags, self._set_flags)

        names = {parameter: name for name, parameter in parameters.items()}
        self._groups: dict[str, list[list[str]]] = {}  # for each optimizer, the names in each of its groups
        for key, optimizer in optimizers.items():
            self._groups[key] = [
                [names[parameter] for parameter in group["params"]] for group in optimizer.param_groups
            ]
        in_optimizers = {name for groups in self._groups.values() for group in groups for name in group}

        self.joined: dict[str, None] = {}  # the names, in the order in which they joined
        self.staged: set[str] = set()  # those that `train.freeze` releases later. Some shardings begin with them
        self._waiting: list[str] = []
        self._in_no_optimizer: list[str] = []
        for name, parameter in parameters.items():
            if not parameter.numel():
                continue
            if parameter.requires_grad:
                if name in in_optimizers:
                    self.joined[name] = None
            elif name in in_optimizers:
                self._waiting.append(name)
            else:
                self._in_no_optimizer.append(name)
        self.fill_groups(parameters)

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        self._set_flags(self._as_built)

    def held_by(self, optimizer: str) -> list[str]:
        """Return the names of an optimizer's parameters that have joined, in the optimizer's order."""
        return [name for group in self._groups[optimizer] for name in group if name in self.joined]

    def fill_groups(self, tensors: Mapping[str, Tensor]) -> None:
        """Have the optimizers' groups hold these `tensors`, for the parameters that have joined."""
        for key, optimizer in self._optimizers.items():
            for group, names in zip(optimizer.param_groups, self._groups[key], strict=False):
                group["params"] = [tensors[name] for name in names if name in self.joined]

    def unfrozen(self) -> list[str]:
        """Return the names of the parameters that need a gradient and have yet to join."""
        return [name for name in self._waiting if self._parameters[name].requires_grad]

    def check_unfrozen_have_optimizer(self) -> None:
        """Raise if a parameter that no optimizer holds has been unfrozen."""
        for name in self._in_no_optimizer:
            if self._parameters[name].requires_grad:
                raise InputError(
                    f"{name} was unfrozen during the run, but no optimizer holds it. Build the task with it "
                    "trainable and freeze it in before_run, or hand fit an optimizer that holds it."
                )

    def join(self, names: list[str]) -> None:
        self.joined |= dict.fromkeys(names)
        self._waiting = [name for name in self._waiting if name not in self.joined]

    def state_dict(self) -> dict[str, Any]:
        joined_later = [name for name in self.joined if name in self.staged or not self._as_built[name]]
        return {"joined": joined_later, "switched": self.switches.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> list[str]:
        """Take a saved state, and return the names of the parameters that had joined then and have not yet here."""
        switched = {name: flag for name, flag in state["switched"].items() if name in self._parameters}
        self.switches.load_state_dict(switched)
        return [name for name in state["joined"] if name in self._waiting]

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.items()}

    def _set_flags(self, flags: Mapping[str, bool]) -> None:
        for name, flag in flags.items():
            if self._parameters[name].requires_grad != flag:
                self._parameters[name].requires_grad_(flag)


@contextmanager
def trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Have these parameters need a gradient for the time of a `with` block."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
