"""Reading the user's own Trainer: the config keys that it stands for, and its callbacks."""

from collections.abc import Iterator, Sequence
from typing import Any

from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import BatchNorm
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import is_from_lightning, overrides
from runner.tasks.lightning.situation import FormerLayout

_PRECISIONS = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_DEFAULT_EPOCHS = 1000  # of a Trainer with no length
_DISPLAYS = ("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor")
_REFUSED_CALLBACKS = {
    "GradientAccumulationScheduler": "data.batch_schedule",
    "BatchSizeFinder": "data.micro_batch_size=auto",
    "LearningRateFinder": "lockstep find-lr",
    "BaseFinetuning": "train.freeze",
    "ModelPruning": "torch's prune on the module before the run",
}


def former_layout(trainer: Any, config: Config) -> FormerLayout:
    """Return what made the user's global batch, unless the config has a batch of its own."""
    if trainer is None or config.data.batch_size:
        return FormerLayout()
    layout = FormerLayout(trainer.num_devices, trainer.num_nodes, trainer.accumulate_grad_batches)
    return layout if config.data.batches_per_step in (None, layout.batches) else FormerLayout()


def settings_of(trainer: Any, config: Config) -> dict[str, Any]:
    """Return the config keys that the user's Trainer gives values to, or raise if it has a setting that none has."""
    if trainer is None:
        return {}
    refusals = list(_refusals(trainer, config))
    if refusals:
        raise InputError("\n".join(f"The Trainer has {refusal}" for refusal in refusals))

    settings = {}
    for key, argument, value in _translated(trainer, config):
        section, _, name = key.partition(".")
        own = getattr(getattr(config, section), name)
        is_open = config.origin.leaves_precision_open if key == "train.precision" else own is None
        if is_open:
            settings[key] = value
        elif own != value:
            console.say(f"The config has {key}={own}, so the Trainer's {argument} is not used.")
    return settings


def monitor_settings(callbacks: Sequence[Any], config: Config) -> dict[str, Any]:
    """Return the keys that make the best checkpoint the one that the callbacks watch, if the config has none."""
    watchers = [each for kind in ("Checkpoint", "EarlyStopping") for each in callbacks if is_from_lightning(each, kind)]
    watcher = next((each for each in watchers if getattr(each, "monitor", None)), None)
    if watcher and (config.eval.monitor, config.eval.mode) == (Config().eval.monitor, "auto"):
        return {"eval.monitor": watcher.monitor, "eval.mode": watcher.mode}
    return {}


def _translated(trainer: Any, config: Config) -> Iterator[tuple[str, str, Any]]:
    """Yield a config key, the Trainer's argument and the key's value, for each argument that has been given."""
    has_length = config.train.epochs or config.train.steps or config.train.tokens or trainer.max_steps > 0
    if trainer.max_epochs is None and not has_length:
        yield "train.epochs", "max_epochs", _DEFAULT_EPOCHS
    if (trainer.max_epochs or -1) > 0:
        yield "train.epochs", "max_epochs", trainer.max_epochs
    if trainer.max_steps > 0:
        yield "train.steps", "max_steps", trainer.max_steps
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
        yield "train.clip_grad_norm", "gradient_clip_val", float(trainer.gradient_clip_val)
    if trainer.precision != "32-true":
        yield "train.precision", "precision", _PRECISIONS.get(trainer.precision)

    layout = former_layout(trainer, config)
    for split in ("train", "val", "test"):
        argument = f"limit_{split}_batches"
        limit = getattr(trainer, argument)
        if isinstance(limit, float) and 0 < limit < 1:
            yield f"data.limit_{split}", argument, limit
        elif isinstance(limit, int) and limit > 0:  # of each device
            count = -(-limit // layout.accumulation) if split == "train" else limit * layout.processes
            yield f"data.limit_{split}", argument, count


def _refusals(trainer: Any, config: Config) -> Iterator[str]:
    if trainer.precision not in _PRECISIONS and config.origin.leaves_precision_open:
        yield (
            f"precision={trainer.precision}, and Lockstep leaves the weights' type alone. Set train.precision, and "
            "convert the module and its data yourself if need be."
        )
    if trainer.fast_dev_run:
        yield "fast_dev_run. Remove it, and use debug mode."
    if trainer.overfit_batches:
        yield "overfit_batches. Remove it, and give a few samples as the data."
    if trainer.max_epochs == 0 or trainer.max_steps == 0 or trainer.limit_train_batches == 0:
        yield "a limit of 0 on training. To evaluate a run, use lockstep eval."
    if trainer.limit_predict_batches != 1.0 and not trainer.fast_dev_run:
        yield "limit_predict_batches, and a prediction has a row for every sample. Remove it, and give a subset."
    if lightning_internals.validates_by_time(trainer) and not config.eval.every_steps:
        yield "a val_check_interval in time, which would make the run follow the machine's speed. Set eval.every_steps."
    is_settled = config.train.sync_batchnorm or config.data.micro_batch_size
    if lightning_internals.syncs_batch_norm(trainer) and trainer.world_size > 1 and not is_settled:
        yield (
            "sync_batchnorm. Set data.micro_batch_size to the samples that BatchNorm is to see together, or "
            "train.sync_batchnorm=true to pool the processes of each launch."
        )


def callbacks_of(host: Host) -> list[Any]:
    """Return the callbacks to call: the Trainer's and the module's own, less those that only show progress."""
    callbacks = list(getattr(host.users_trainer, "callbacks", ()))
    if overrides(host.module, "configure_callbacks") and "configure_callbacks" not in host.ignored_hooks:
        own = host.module.configure_callbacks() or []
        own = list(own) if isinstance(own, Sequence) else [own]
        # As in Lightning, they take the place of the Trainer's of their kinds.
        kinds = {kind for callback in own for kind in type(callback).__mro__ if kind.__name__ != "Callback"}
        callbacks = [callback for callback in callbacks if type(callback) not in kinds] + own
    kept = [callback for callback in callbacks if not is_from_lightning(callback, *_DISPLAYS)]
    return sorted(kept, key=lambda callback: is_from_lightning(callback, "Checkpoint"))


def refuse_callbacks(host: Host, config: Config) -> None:
    """Raise if one of Lightning's own callbacks could not do here what it does there."""
    for callback in host.wanted_callbacks:
        name = type(callback).__name__
        for kind, replacement in _REFUSED_CALLBACKS.items():
            if is_from_lightning(callback, kind):
                raise InputError(
                    f"The callback {name} works on Lightning's own loop. Remove it, and use {replacement}."
                )
        if (
            is_from_lightning(callback, "WeightAveraging", "StochasticWeightAveraging")
            and traits_of(config.train.strategy).shards_optimizer
        ):
            raise InputError(f"{name} needs whole weights. Use train.strategy=ddp, or train.ema_decay in its place.")
        has_batch_norm = any(isinstance(part, BatchNorm) for part in host.module.modules())
        if is_from_lightning(callback, "StochasticWeightAveraging") and has_batch_norm:
            raise InputError(
                f"{name} would add an epoch with no updates for the module's BatchNorm, which Lockstep cannot run. "
                "Use Lightning's WeightAveraging, which averages the statistics too."
            )


def tell_of_unused(trainer: Any) -> None:
    """Say which of the Trainer's means of watching a run are not used."""
    if trainer is None:
        return
    unused = [*trainer.loggers, *(each for each in trainer.callbacks if is_from_lightning(each, *_DISPLAYS))]
    if not is_from_lightning(trainer.profiler, "PassThroughProfiler"):
        unused.append(trainer.profiler)
    if unused:
        names = ", ".join(type(each).__name__ for each in unused)
        console.say(f"The config's log section takes the place of the Trainer's {names}.")
