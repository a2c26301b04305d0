"""What only a launch that trains a LightningModule needs: its callbacks, its optimizers and its later loaders."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from runner.callbacks.lightning.updates import steps_by_hooks
from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config
from runner.distributed.numerics import numerics
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress
from runner.setup.lightning.optimizers import optimizers_of
from runner.setup.lightning.reloads import Reloads, epochs_between_reloads
from runner.setup.lightning.users_trainer import refuse_callbacks, tell_of_unused
from runner.setup.loaders import RunData
from runner.setup.objects import GivenObjects
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import OPTIMIZER_HOOKS
from runner.trainer.length import RunLength
from runner.trainer.state import TrainState


def before_optimizers(
    host: Host,
    config: Config,
    given: GivenObjects,
    data: RunData,
    length: RunLength,
    progress: Progress,
    checkpoint: Checkpoint | None,
    undo: ExitStack,
) -> GivenObjects:
    """Show the module the run's length, set its callbacks up, and return `given` with its optimizers and schedulers."""
    situation = host.situation
    situation.config = config
    situation.progress = progress
    situation.steps_per_epoch = lambda: data.train.steps_per_epoch
    situation.total_steps = length.total_steps
    if not length.is_estimated:  # as the first launch had it, whatever has become of the epochs since
        situation.total_steps = RunLength(data.train, Progress(), tokens=None).total_steps

    if host.users_trainer is not None:
        undo.enter_context(numerics(config.train, situation.device))  # its precision has come since the launch began
        undo.enter_context(torch.autograd.set_detect_anomaly(lightning_internals.detects_anomalies(host.users_trainer)))
    tell_of_unused(host.users_trainer)
    refuse_callbacks(host, config)
    host.set_up_callbacks()
    if steps_by_hooks(host) and config.train.strategy != "ddp":
        hooks = [hook for hook in OPTIMIZER_HOOKS if host.has(hook)]
        way_out = f"ignore_hooks={hooks} if they only log" if hooks else "train.clip_grad_norm"
        raise InputError(
            f"{', '.join(hooks) or 'Clipping by value'} must see whole gradients, which {config.train.strategy} "
            f"shards. Use train.strategy=ddp, or {way_out}."
        )
    optimizer, scheduler = optimizers_of(host, config, given.optimizer, given.scheduler, checkpoint)
    return replace(given, optimizer=optimizer, scheduler=scheduler)


def before_hooks(host: Host, data: RunData, state: TrainState) -> None:
    """Show the module its optimizers, and have its loaders made anew if they are to be."""
    host.trainer.optimizers = list(state.optimizers.by_name.values())
    if epochs_between_reloads(host):
        reloads = Reloads(host, data, state)
        data.train.loader_of_epoch = reloads
        state.keep("reloads", reloads)
