"""`train.init_from`: a new run's first weights and, from another trainer's checkpoint, its step and optimizer state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.renaming import renamed
from runner.checkpoint.torch_files import is_torch_file, read_torch_file
from runner.checkpoint.weight_files import checkpoint_at, open_weight_files, weights_in
from runner.config.schema import TrainSection
from runner.data.train_loader import TrainLoader
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import library, pretrained
from runner.runtime.progress import Cursor, Progress
from runner.runtime.run_folder import read_object
from runner.runtime.torch_internals import plain_name

_NOT_CARRIED = (
    "Not carried over: the order of the samples, the random numbers, the loss scale, the curve and the best "
    "checkpoint. The optimizer's settings are this run's, and its schedule is worked out again for that step."
)
# A saved optimizer does not name its class. These settings tell the common kinds apart.
_SETTINGS_OF_A_KIND = ("betas", "momentum", "alpha")

_ParameterState = dict[str, Any]  # what an optimizer keeps for one parameter, such as Adam's two moments


def load_weights(task: nn.Module, sharding: Sharding, train: TrainSection, world: World) -> None:
    """Load the weights that `train.init_from` names into the task. Collective."""
    source = Path(train.init_from or "")
    checkpoint_folder = with_shared_checksums(world, lambda verify: checkpoint_at(source, verify))
    if checkpoint_folder:
        saved = weights_in(Checkpoint(checkpoint_folder, world.device))
    else:
        saved = open_weight_files(source)

    names = [plain_name(name) for name in task.state_dict(keep_vars=True)]
    try:
        matched = renamed(saved, names, train.init_skip, source)
    except InputError:  # transformers gives some models' weights other names on disk than in memory
        architecture = _transformers_architecture(task, source)
        if architecture is None:
            raise
        model = pretrained(architecture, str(source))
        matched = renamed(model.state_dict(), names, train.init_skip, source)
    sharding.load_state_dict(matched.weights, source, matched.skipped)
    console.say(" ".join(matched.notes))


def _transformers_architecture(task: nn.Module, source: Path) -> str | None:
    """Return the name of the transformers class that a model folder is of, if the task uses that library."""
    if not source.is_dir():
        return None
    architectures: list[str] | None = read_object(source / "config.json").get("architectures")
    if not architectures:
        return None
    uses_transformers = any(type(module).__module__.startswith("transformers.") for module in task.modules())
    if uses_transformers and hasattr(library("transformers"), architectures[0]):
        return architectures[0]
    return None


class UnfinishedRun(NamedTuple):
    """What a checkpoint of Lightning or of the Hugging Face Trainer has besides its weights."""

    source: Path
    step: int
    optimizers: list[dict[str, Any]]  # the state_dict of each

    @classmethod
    def at(cls, source: Path) -> "UnfinishedRun":
        """Read a checkpoint folder of the Hugging Face Trainer, or a checkpoint file of Lightning."""
        if (source / "optimizer.pt").is_file():
            step = read_object(source / "trainer_state.json").get("global_step")
            if step:
                return cls(source, step, [read_torch_file(source / "optimizer.pt")])

        if source.is_file() and is_torch_file(source):
            content = read_torch_file(source)
            if isinstance(content, Mapping) and content.get("optimizer_states") and content.get("global_step"):
                return cls(source, content["global_step"], content["optimizer_states"])

        raise InputError(
            f"train.init_progress: {source} has no optimizer state and step. Give a Lightning .ckpt file or a "
            "checkpoint-N folder of the Hugging Face Trainer. For a run of Lockstep's, use train.resume."
        )

    def move(self, progress: Progress, loader: TrainLoader, batch_size: int | None) -> None:
        """Set the counters in `progress` to where this run would have them after as many steps."""
        progress.step = self.step
        progress.step_in_epoch = self.step
        progress.samples = self.step * (batch_size or 0)
        progress.weight = progress.samples

        steps_per_epoch = loader.steps_per_epoch
        if steps_per_epoch:
            progress.epoch = (self.step - 1) // steps_per_epoch
            progress.step_in_epoch = (self.step - 1) % steps_per_epoch + 1
            progress.epoch_done = progress.step_in_epoch == steps_per_epoch

        steps_per_data_epoch = loader.sampler.steps_left()
        if steps_per_data_epoch:
            data_epoch, steps_into_data = divmod(self.step, steps_per_data_epoch)
            progress.cursor = Cursor(data_epoch, steps_into_data * loader.sampler.batch_size)

        if loader.exhausted(progress):
            raise InputError(f"{self.source} is at step {self.step}, and this run ends by then. Make it longer.")
        console.say(f"Going on from step {self.step} of {self.source}. {_NOT_CARRIED}")

    def optimizer_state(self, task: nn.Module, optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
        """Return the saved optimizer state under the names that a checkpoint of Lockstep's gives it.

        Call it before sharding, while the optimizers still hold the task's own parameters.
        """
        if len(optimizers) != len(self.optimizers):
            raise self._misfit(f"it has {len(self.optimizers)} optimizers, and this run {len(optimizers)}")
        names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in task.named_parameters()}
        entries: dict[str, Any] = {}
        for (optimizer_name, optimizer), saved in zip(optimizers.items(), self.optimizers, strict=True):
            self._check_same_kind(optimizer, saved)
            for parameter, state in self._pair_states(optimizer, saved, list(names)):
                for state_name, value in state.items():
                    entries[f"{optimizer_name}/{names[parameter]}/{state_name}"] = value
        return entries

    def _check_same_kind(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Raise if the saved optimizer is of another kind than this run's."""
        saved_settings = saved["param_groups"][0]
        for setting in _SETTINGS_OF_A_KIND:
            if (setting in saved_settings) != (setting in optimizer.defaults):
                raise self._misfit(f"its optimizer is no {type(optimizer).__name__}, since only one has {setting}")

    def _pair_states(
        self, optimizer: Optimizer, saved: dict[str, Any], task_order: Sequence[Tensor]
    ) -> list[tuple[Tensor, _ParameterState]]:
        """Return each of the optimizer's parameters with its saved state.

        The saved state numbers its parameters and does not name them. So its groups must either be like this run's, or
        each list their parameters in the task's order.
        """
        saved_groups = []
        for group in saved["param_groups"]:
            saved_groups.append([saved["state"].get(number, {}) for number in group["params"]])
        groups = [group["params"] for group in optimizer.param_groups]

        pairs = _pair_by_position(groups, saved_groups)
        if pairs is None:
            pairs = self._pair_by_shape(groups, saved_groups, task_order)
        return pairs

    def _pair_by_shape(
        self, groups: list[list[Tensor]], saved_groups: list[list[_ParameterState]], task_order: Sequence[Tensor]
    ) -> list[tuple[Tensor, _ParameterState]]:
        """Give each parameter in turn the next state of the one saved group whose next state has its shape."""
        held = {parameter for group in groups for parameter in group}
        saved_count = sum(len(group) for group in saved_groups)
        if len(held) != saved_count:
            raise self._misfit(f"its optimizer has {saved_count} parameters, and this run's {len(held)}")

        pairs = []
        parameters = [parameter for parameter in task_order if parameter in held]
        for number, parameter in enumerate(parameters):
            fitting = [group for group in saved_groups if group and _fits(parameter, group[0])]
            if len(fitting) != 1:
                raise self._misfit(
                    f"its groups do not show which state is that of the task's parameter number {number}"
                )
            pairs.append((parameter, fitting[0].pop(0)))
        return pairs

    def _misfit(self, reason: str) -> InputError:
        """Return the error for a saved state that does not fit this run's optimizers."""
        return InputError(
            f"train.init_progress cannot take the state in {self.source}: {reason}. Give this run the same "
            "optimizer and groups, or remove init_progress to take the weights alone."
        )


def _pair_by_position(
    groups: list[list[Tensor]], saved_groups: list[list[_ParameterState]]
) -> list[tuple[Tensor, _ParameterState]] | None:
    """Return each parameter with the state in the same place, or None unless all group sizes and shapes agree."""
    if [len(group) for group in groups] != [len(group) for group in saved_groups]:
        return None
    pairs = []
    for group, saved_group in zip(groups, saved_groups, strict=True):
        for parameter, state in zip(group, saved_group, strict=True):
            if not _fits(parameter, state):
                return None
            pairs.append((parameter, state))
    return pairs


def _fits(parameter: Tensor, state: _ParameterState) -> bool:
    """Return whether a state could be this parameter's: it has a tensor of that shape, or only single numbers."""
    shapes = [value.shape for value in state.values() if isinstance(value, Tensor) and value.ndim]
    return not shapes or parameter.shape in shapes
