"""`train.init_from`: a new run's first weights and, from another trainer's checkpoint, its step and optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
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


def load_weights(task: nn.Module, sharding: Sharding, train: TrainSection, world: World) -> None:
    """Collective."""
    source = Path(train.init_from or "")
    path = with_shared_checksums(world, lambda verify: checkpoint_at(source, verify))
    saved = weights_in(Checkpoint(path, world.device)) if path else open_weight_files(source)
    names = [*map(plain_name, task.state_dict(keep_vars=True))]
    try:
        found = renamed(saved, names, train.init_skip, source)
    except InputError:  # transformers gives some models' weights other names on disk than in memory
        kinds = read_object(source / "config.json").get("architectures") if source.is_dir() else None
        if not (kinds and any(type(each).__module__.startswith("transformers.") for each in task.modules())):
            raise
        if not hasattr(library("transformers"), kinds[0]):
            raise
        found = renamed(pretrained(kinds[0], str(source)).state_dict(), names, train.init_skip, source)
    sharding.load_state_dict(found.weights, source, found.skipped)
    console.say(" ".join(found.notes))


class UnfinishedRun(NamedTuple):
    """What a checkpoint of Lightning or of the Hugging Face Trainer has besides its weights."""

    source: Path
    step: int
    optimizers: list[dict[str, Any]]  # each one's state_dict

    @classmethod
    def at(cls, source: Path) -> "UnfinishedRun":
        if (source / "optimizer.pt").is_file() and (
            step := read_object(source / "trainer_state.json").get("global_step")
        ):
            return cls(source, step, [read_torch_file(source / "optimizer.pt")])
        content = read_torch_file(source) if source.is_file() and is_torch_file(source) else {}
        if isinstance(content, Mapping) and content.get("optimizer_states") and content.get("global_step"):
            return cls(source, content["global_step"], content["optimizer_states"])
        raise InputError(
            f"train.init_progress: {source} has no optimizer state and step. Give a Lightning .ckpt file or a "
            "checkpoint-N folder of the Hugging Face Trainer. For a run of Lockstep's, use train.resume."
        )

    def move(self, progress: Progress, loader: TrainLoader, batch_size: int | None) -> None:
        """Set the counters to where this run would have them after as many steps."""
        progress.step, progress.step_in_epoch = self.step, self.step
        progress.weight = progress.samples = self.step * (batch_size or 0)
        if length := loader.steps_per_epoch:
            progress.epoch, progress.step_in_epoch = (self.step - 1) // length, (self.step - 1) % length + 1
            progress.epoch_done = progress.step_in_epoch == length
        if length := loader.sampler.steps_left():
            progress.cursor = Cursor(self.step // length, self.step % length * loader.sampler.batch_size)
        if loader.exhausted(progress):
            raise InputError(f"{self.source} is at step {self.step}, and this run ends by then. Make it longer.")
        console.say(f"Going on from step {self.step} of {self.source}. {_NOT_CARRIED}")

    def optimizer_state(self, task: nn.Module, optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
        """As a checkpoint of Lockstep's names it. The optimizers must still hold the task's own parameters."""
        if len(optimizers) != len(self.optimizers):
            raise self._misfit(f"it has {len(self.optimizers)} optimizers, and this run {len(optimizers)}")
        names: dict[Tensor, str] = {each: plain_name(name) for name, each in task.named_parameters()}
        entries: dict[str, Any] = {}
        for (key, optimizer), saved in zip(optimizers.items(), self.optimizers, strict=True):
            theirs = saved["param_groups"][0]
            if others := [
                each for each in ("betas", "momentum", "alpha") if (each in theirs) != (each in optimizer.defaults)
            ]:
                raise self._misfit(f"its optimizer is no {type(optimizer).__name__}, since only one has {others[0]}")
            for parameter, state in self._paired(optimizer, saved, list(names)):
                entries |= {f"{key}/{names[parameter]}/{name}": value for name, value in state.items()}
        return entries

    def _paired(
        self, optimizer: Optimizer, saved: dict[str, Any], order: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Any]]:
        """Their state has numbers and no names. Each group of theirs is like ours, or follows the task's order."""
        theirs = [[saved["state"].get(number, {}) for number in group["params"]] for group in saved["param_groups"]]
        ours = [group["params"] for group in optimizer.param_groups]
        if [*map(len, ours)] == [*map(len, theirs)]:
            pairs = [pair for groups in zip(ours, theirs, strict=True) for pair in zip(*groups, strict=True)]
            if all(_fits(*pair) for pair in pairs):
                yield from pairs
                return
        held = {each for group in ours for each in group}
        if len(held) != sum(map(len, theirs)):
            raise self._misfit(f"its optimizer has {sum(map(len, theirs))} parameters, and this run's {len(held)}")
        for number, parameter in enumerate(each for each in order if each in held):
            fitting = [group for group in theirs if group and _fits(parameter, group[0])]
            if len(fitting) != 1:
                raise self._misfit(
                    f"its groups do not show which state is that of the task's parameter number {number}"
                )
            yield parameter, fitting[0].pop(0)

    def _misfit(self, reason: str) -> InputError:
        return InputError(
            f"train.init_progress cannot take the state in {self.source}: {reason}. Give this run the same "
            "optimizer and groups, or remove init_progress to take the weights alone."
        )


def _fits(parameter: Tensor, state: Mapping[str, Any]) -> bool:
    shapes = [each.shape for each in state.values() if isinstance(each, Tensor) and each.ndim]
    return not shapes or parameter.shape in shapes
