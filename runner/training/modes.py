"""Training mode and eval mode."""

from torch import nn


class Modes:
    """Switches between training and evaluation, and keeps frozen parts, such as a teacher, in eval mode.

    A part is frozen when none of its parameters needs a gradient, and it is either a direct child of the task or
    arrived in eval mode. So the dropout in a LoRA model's frozen blocks stays on.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        children = set(task.children())
        # By name, since SyncBatchNorm takes the place of the modules that it converts.
        self._frozen = [
            name
            for name, module in task.named_modules()
            if (module in children or not module.training)
            and {parameter.requires_grad for parameter in module.parameters()} == {False}
        ]

    def train(self) -> None:
        self._task.train()
        for name in self._frozen:
            self._task.get_submodule(name).eval()

    def eval(self) -> None:
        self._task.eval()
