"""`train.freeze`: parts of the task that are not trained, for good or until a step or an epoch."""

from collections.abc import Container, Sequence

from torch import nn

from runner.config.schema import FreezeSection
from runner.config.values import matches
from runner.optim.optimizers import matching
from runner.runtime.progress import Progress
from runner.runtime.torch_internals import BatchNorm, plain_name


class Stages:
    """Freezes all that the rules name at once, so that the engine leaves it out until its time has come.

    What is frozen follows from the step and the epoch, so there is no state to save.

    Args:
        task: It has not been sharded yet.
        rules: The config's `train.freeze`.
        can_join: Whether the engine can take parameters in later. Else it is built with those trainable.
    """

    def __init__(self, task: nn.Module, rules: Sequence[FreezeSection], can_join: bool = True) -> None:
        self._task = task
        self._rules = rules
        parameters = self._parameters()
        self._names_by_rule = [matching(rule.params, parameters, ("train", "freeze"), "parameter") for rule in rules]
        # Those that a rule names, and that the task would train without it.
        self._trainable = {name for names in self._names_by_rule for name in names if parameters[name].requires_grad}
        self.released_later = set(self._trainable)
        for rule, names in zip(rules, self._names_by_rule, strict=True):
            if not (rule.until_step or rule.until_epoch):
                self.released_later.difference_update(names)

        self._active: list[int] | None = None  # the indices of the rules that held at the latest step
        self._latest_step = -1
        self._norm_modes: dict[nn.Module, bool] = {}  # the BatchNorm layers that are held in one mode
        self._set_trainable(self._trainable if can_join else self._trainable - self.released_later, False)

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        self._set_trainable(self._trainable, True)

    def apply(self, progress: Progress) -> None:
        """Freeze and release what the rules say for the coming step."""
        active = [index for index, rule in enumerate(self._rules) if _holds(rule, progress)]
        has_gone_back = progress.step <= self._latest_step
        self._latest_step = progress.step
        if active != self._active or has_gone_back:
            frozen = {name for index in active for name in self._names_by_rule[index]}
            self._set_trainable(frozen, False)
            self._set_trainable(self._trainable - frozen, True)
            self._choose_norm_modes(active)
            self._active = active
        for module, mode in self._norm_modes.items():
            if module.training != mode:
                module.train(mode)

    def _choose_norm_modes(self, active: list[int]) -> None:
        self._norm_modes = {}
        for path, module in self._task.named_modules():
            if not isinstance(module, BatchNorm):
                continue
            name = plain_name(f"{path}.running_mean")
            naming = [
                index
                for index, rule in enumerate(self._rules)
                if any(matches(name, pattern) for pattern in rule.params)
            ]
            holding = [self._rules[index] for index in naming if index in active]
            if holding:
                self._norm_modes[module] = holding[0].batchnorm == "train"
            elif any(self._trainable.intersection(self._names_by_rule[index]) for index in naming):
                module.train()

    def _set_trainable(self, names: Container[str], is_trainable: bool) -> None:
        for name, parameter in self._parameters().items():
            if name in names:
                parameter.requires_grad_(is_trainable)

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Return the task's parameters as they are now. A sharding may have replaced them."""
        return {plain_name(name): parameter for name, parameter in self._task.named_parameters()}


def _holds(rule: FreezeSection, progress: Progress) -> bool:
    before_step = rule.until_step is None or progress.step < rule.until_step
    before_epoch = rule.until_epoch is None or progress.epoch < rule.until_epoch
    return before_step and before_epoch
