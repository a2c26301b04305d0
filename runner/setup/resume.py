"""Where a launch starts: at a checkpoint, which must be of the same inputs, or at a new run's first weights."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Launch, launches_in
from runner.config import compare
from runner.config.schema import Config
from runner.data.mixture import MixtureSampler
from runner.distributed.world import World
from runner.hf.pretrained import Pretrained
from runner.optim.schedules import Schedules
from runner.setup.changes import Changes, accept_changes, check_length
from runner.setup.frozen_base import check_same_base
from runner.setup.init_from import load_weights
from runner.setup.loaders import RunData
from runner.setup.provenance import warn_of_changes
from runner.tasks import Supervised
from runner.tasks.task import members_of
from runner.trainer.trainer import Trainer


@dataclass(frozen=True)
class Inputs:
    """What a launch learns from, in terms that its checkpoints record and a resume compares."""

    definition: dict[str, Any]  # the config keys that decide what is learned
    provenance: dict[str, Any]  # digests of the code and the data. Empty except on rank zero
    base: dict[str, Any]  # samples of the frozen weights that checkpoints leave out. Empty except on rank zero


def check_resume(
    checkpoint: Checkpoint,
    config: Config,
    inputs: Inputs,
    data: RunData,
    schedules: Schedules,
    total_steps: int | None,
    world: World,
) -> Changes:
    """Return how this launch differs from its checkpoint, or raise if it may not go on from there. Collective."""
    earlier = checkpoint["about"]
    step = checkpoint["state/progress"]["step"]
    can_stretch = schedules.can_stretch(step, earlier["total_steps"], total_steps)
    changes = world.on_main(
        lambda: accept_changes(checkpoint, inputs.definition, inputs.provenance, config, can_stretch)
    )
    check_length(config, changes, step, total_steps, is_mixture=isinstance(data.train.sampler, MixtureSampler))
    world.on_main(lambda: check_same_base(data.objects.task, checkpoint))
    if world.is_main:
        warn_of_changes(earlier["provenance"], inputs.provenance)
    return changes


def launches_until_now(checkpoint: Checkpoint | None, step: int, changes: Changes, is_branching: bool) -> list[Launch]:
    """Return the launches that led to the checkpoint, and this one, which begins at `step`."""
    earlier = launches_in(checkpoint["about"]) if checkpoint else []
    with_steps = [launch for launch in earlier if launch.step < step]
    # A launch that made no step, and saved the checkpoint again, counts as a part of this one.
    without_steps = earlier[len(with_steps) :]
    changed = [key for launch in without_steps for key in launch.changed] + changes.allowed
    is_branch = is_branching or any(launch.is_branch for launch in without_steps)
    return [*with_steps, Launch(time.time(), step, list(dict.fromkeys(changed)), is_branch)]


def about_launch(config: Config, task: nn.Module, inputs: Inputs, launches: list[Launch]) -> dict[str, Any]:
    """Return what each checkpoint of this launch says in its `about`."""
    about = {
        "config": config.recorded(),
        "definition": inputs.definition,
        "micro_batch_size": config.data.micro_batch_size,
        "provenance": inputs.provenance,
        "launches": [asdict(launch) for launch in launches],
        "base": inputs.base,
    }
    if isinstance(task, Pretrained | Supervised):
        about["data_notes"] = vars(task.data_notes)
    return about


def resume(trainer: Trainer, checkpoint: Checkpoint, changes: Changes, launches: list[Launch]) -> None:
    """Load the checkpoint, less what the accepted changes have made void. Collective."""
    source = trainer.config.train.init_from
    needs_first = trainer.hooks.reads_first_weights or _lacks_initial_weights(checkpoint, trainer.state.task)
    if source and needs_first and Path(source).exists():
        load_weights(trainer.state.task, trainer.state.engine.sharding, trainer.config.train, trainer.world)
    trainer.hooks.before_resume(checkpoint)
    has_new_rates = any(compare.under(key, ("optimizer", "optimizers", "schedule")) for key in changes.keys)
    trainer.checkpointer.load(checkpoint, has_new_rates)

    if changes.has_other_validation:
        trainer.validation.start_afresh()
    branch_steps = [launch.step for launch in launches if launch.is_branch]
    if changes.keys and branch_steps:  # this is not the model that its parent would have become
        trainer.validation.forget_up_to(branch_steps[-1])


def start_new_run(trainer: Trainer, optimizer_state: Mapping[str, Any] | None) -> None:
    """Load `train.init_from`, if it is set, and the `optimizer_state` of another trainer's run. Collective."""
    state = trainer.state
    if trainer.config.train.init_from:
        load_weights(state.task, state.engine.sharding, trainer.config.train, trainer.world)
        state.ema.restart()
    if optimizer_state is not None:
        state.engine.sharding.load_optimizer_state(optimizer_state, state.optimizers.by_name)
        state.schedules.catch_up(state.progress, {"groups": {}})
    state.length.start(state.schedules)


def _lacks_initial_weights(checkpoint: Checkpoint, task: nn.Module) -> bool:
    """Return whether frozen weights must come from `init_from` again, since the checkpoint leaves them out."""
    return checkpoint["about"]["omits_initial_weights"] and not members_of(task).save_frozen
