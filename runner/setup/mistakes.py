"""What a built run shows to be ambiguous, which is refused, or to be probably not what the user meant."""

import math
import os
from collections.abc import Iterator

from runner.config.schema import Config
from runner.config.values import step_range
from runner.data.mixture import MixtureSampler
from runner.hf.post_training import GRPO
from runner.hf.pretrained import Generating
from runner.optim.elementwise import has_modes
from runner.runtime.errors import InputError
from runner.setup.build import BuiltRun
from runner.setup.objects import GivenObjects
from runner.tasks import Lightning
from runner.tasks.lightning.names import is_from_lightning
from runner.tasks.scores import better_direction
from runner.tasks.task import members_of
from runner.trainer.trainer import Trainer

_CURVES = ("one_cycle", "cosine", "linear", "wsd")


def refuse_ambiguous(built: BuiltRun, given: GivenObjects) -> None:
    """Raise if the task and the config say different things of a new run."""
    if built.checkpoint:
        return
    task = built.trainer.state.task
    config = built.trainer.config
    name = type(task).__name__
    if isinstance(task, Lightning):
        task.refuse_hooks_not_called()
    if is_from_lightning(task, "LightningModule"):
        raise InputError(f"{name} is a LightningModule, whose steps would never be called. Use runner.tasks.Lightning.")
    has_optimizer = given.optimizer is not None or config.optimizers or config.optimizer != Config().optimizer
    if hasattr(type(task), "configure_optimizers") and not has_optimizer:
        raise InputError(
            f"{name}.configure_optimizers would never be called. Hand what it returns to runner.fit, or set the "
            "config's optimizer.lr."
        )
    if built.trainer.state.length.is_estimated and not members_of(task).weight:
        key = "train.tokens" if config.train.tokens else "until_tokens"
        raise InputError(f"{key} is set, but {name} does not count tokens. Give it a method weight(batch).")


def likely_mistakes(built: BuiltRun) -> Iterator[str]:
    """Yield a warning for each setting that does just what it says, where that is seldom wanted."""
    task = built.trainer.state.task
    generates_in_validation = isinstance(task, Generating) and task.generation and not isinstance(task, GRPO)
    if generates_in_validation and not (built.data.val or built.data.test):
        yield "task.generate works in validation, and there is no validation set. Set data.val."
    yield from _in_config(built.trainer)
    sampler = built.trainer.loader.sampler
    if isinstance(sampler, MixtureSampler):
        for name in sampler.resized(built.trainer.state.progress.cursor):
            yield f"The source {name} has another length, so some of its samples will come twice in this pass."


def _in_config(trainer: Trainer) -> Iterator[str]:
    config = trainer.config
    state = trainer.state
    curves = [text for text in state.schedules.descriptions() if text.startswith(_CURVES)]
    schedule_free = [optimizer for optimizer in state.optimizers.by_name.values() if has_modes(optimizer)]
    if curves and schedule_free:
        name = type(schedule_free[0]).__name__
        yield f"{name} seems to need no schedule, and gets {curves[0]}. Set schedule.name=constant."

    monitor = trainer.validation.monitor
    usual_mode = better_direction(monitor, state.task)
    if usual_mode and config.eval.mode not in ("auto", usual_mode):
        yield (
            f"eval.mode is {config.eval.mode}, so the best checkpoint will be the one with the "
            f"{'least' if usual_mode == 'max' else 'most'} {monitor}. For the opposite, set eval.mode={usual_mode}."
        )

    total_steps = state.length.total_steps
    last_step = total_steps if total_steps and not state.length.is_estimated else math.inf
    too_late = [steps for steps in config.train.skip_steps if step_range(steps).start > last_step]
    if too_late:
        yield f"train.skip_steps has {too_late[0]}, and the run ends at step {total_steps}, so that skips nothing."

    if config.train.device == "auto" and trainer.world.device.type == "cpu" and os.environ.get("SLURM_GPUS_ON_NODE"):
        yield (
            "This job has GPUs, but torch sees none, so it trains on the CPU. Check torch's build and the driver, "
            "or set slurm.gpus_per_node=0. With train.device=cuda this would be an error."
        )
