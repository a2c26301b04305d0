"""`train.freeze`: parts of the task that are not trained, for good or until a step or an epoch."""

from collections.abc import Container, Sequence

from torch import nn

from runner.config.schema import FreezeSection
from runner.config.values import matches
from runner.optim.optimizers import matching
from runner.runtime.progress import Progress
from runner.runtime.torch_internals import BatchNorm, plain_name


class Stages:
    """Freezes all that the rules name at once, so that the strategy leaves it out until its time has come.

    What is frozen follows from the step and the epoch, so there is no state to save.

    Args:
        can_join: Whether the strategy can take parameters in later. Else it is built with those trainable.
    """

    def __init__(self, task: nn.Module, rules: Sequence[FreezeSection], can_join: bool = True) -> None:
        self._task, self._rules = task, rules
        parameters = self._parameters()
        self._named = [matching(rule.params, parameters, ("train", "freeze"), "parameter") for rule in rules]
        self._trainable = {name for names in self._named for name in names if parameters[name].requires_grad}
        lasting = [
            names for rule, names in zip(rules, self._named, strict=True) if not (rule.until_step or rule.until_epoch)
        ]
        self.released_later = self._trainable.difference(*lasting)
        self._active: list[int] | None = None
        self._norms: dict[nn.Module, bool] = {}  # with the mode that each is held in
        self._switch(self._trainable if can_join else self._trainable - self.released_later, False)

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        self._switch(self._trainable, True)

    def apply(self, progress: Progress) -> None:
        """Before each step."""
        active = [number for number, rule in enumerate(self._rules) if _holds(rule, progress)]
        if active != self._active:
            frozen = {name for number in active for name in self._named[number]}
            self._switch(frozen, False)
            self._switch(self._trainable - frozen, True)
            self._switch_norms(active)
            self._active = active
        for module, mode in self._norms.items():
            if module.training != mode:
                module.train(mode)

    def _switch_norms(self, active: list[int]) -> None:
        self._norms = {}
        for path, module in self._task.named_modules():
            if isinstance(module, BatchNorm):
                name = plain_name(f"{path}.running_mean")
                own = [n for n, rule in enumerate(self._rules) if any(matches(name, each) for each in rule.params)]
                if holding := [self._rules[number] for number in own if number in active]:
                    self._norms[module] = holding[0].batchnorm == "train"
                elif any(self._trainable.intersection(self._named[number]) for number in own):
                    module.train()

    def _switch(self, names: Container[str], needs_gradient: bool) -> None:
        for name, parameter in self._parameters().items():
            if name in names:
                parameter.requires_grad_(needs_gradient)

    def _parameters(self) -> dict[str, nn.Parameter]:
        """A strategy may have replaced them."""
        return {plain_name(name): each for name, each in self._task.named_parameters()}


def _holds(rule: FreezeSection, progress: Progress) -> bool:
    limits = (rule.until_step, progress.step), (rule.until_epoch, progress.epoch)
    return all(limit is None or now < limit for limit, now in limits)
