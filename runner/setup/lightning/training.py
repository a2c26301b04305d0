"""What only a launch that trains a LightningModule needs: the run's length, and its callbacks."""

from contextlib import ExitStack

import torch

from runner.callbacks.lightning.updates import steps_by_hooks
from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.data.train_loader import TrainLoader
from runner.distributed.numerics import numerics
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress
from runner.setup.lightning.users_trainer import refuse_callbacks, tell_of_unused
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import OPTIMIZER_HOOKS
from runner.trainer.length import RunLength


def prepare_training(
    host: Host,
    config: Config,
    loader: TrainLoader,
    length: RunLength,
    progress: Progress,
    undo: ExitStack,
) -> None:
    """Show the module the run's length, and set its callbacks up. Raise if the strategy cannot call their hooks."""
    situation = host.situation
    situation.config = config
    situation.progress = progress
    situation.steps_per_epoch = lambda: loader.steps_per_epoch
    situation.total_steps = length.total_steps
    if not length.is_estimated:  # as the first launch had it, whatever has become of the epochs since
        situation.total_steps = RunLength(loader, Progress(), tokens=None).total_steps

    if host.users_trainer is not None:
        undo.enter_context(numerics(config.train, situation.device))  # its precision has come since the launch began
        undo.enter_context(torch.autograd.set_detect_anomaly(lightning_internals.detects_anomalies(host.users_trainer)))
    tell_of_unused(host.users_trainer)
    refuse_callbacks(host, config)
    host.set_up_callbacks()
    if steps_by_hooks(host) and traits_of(config.train.strategy).shards_optimizer:
        hooks = [hook for hook in OPTIMIZER_HOOKS if host.has(hook)]
        way_out = f"ignore_hooks={hooks} if they only log" if hooks else "train.clip_grad_norm"
        raise InputError(
            f"{', '.join(hooks) or 'Clipping by value'} must see whole gradients, which {config.train.strategy} "
            f"shards. Use train.strategy=ddp, or {way_out}."
        )
