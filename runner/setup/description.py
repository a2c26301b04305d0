"""The lines that a launch begins with: where it runs, and what it is about to do."""

import math
from typing import NamedTuple

import torch

from runner.checkpoint.store import FETCHED
from runner.data.mixture import MixtureSampler
from runner.data.shards import ShardSampler
from runner.runtime.console import counted
from runner.setup.build import BuiltRun
from runner.trainer.trainer import Trainer

_INDENT = 11


class _Split(NamedTuple):
    """How a batch is cut among the processes."""

    text: str
    busy_processes: int  # how many it has work for
    cure: str  # what would give more of them work


def describe_launch(built: BuiltRun, debug: bool) -> str:
    """Return the table that a launch prints before its first step."""
    trainer = built.trainer
    place = str(trainer.folder.path)
    if debug:
        place += " (debug mode: a few steps, in a temporary folder)"
    rows = [
        _row("run", place),
        _row("layout", _layout(trainer)),
        _row("parameters", _parameters(trainer)),
        _row("batch", _batch(built)),
        _row("optimizer", _optimizers(trainer)),
        _row("steps", _steps(trainer) + _origin(built)),
    ]
    mixture = describe_mixture(trainer)
    if mixture:
        rows.append(mixture)
    return "\n".join(rows)


def describe_mixture(trainer: Trainer) -> str | None:
    """Return how often each source will have been read. Under a token budget, that takes a first batch to tell."""
    sampler = trainer.loader.sampler
    progress = trainer.state.progress
    samples = trainer.state.length.samples_left()
    if not isinstance(sampler, MixtureSampler) or samples is None:
        return None
    if trainer.config.train.tokens and not progress.step:
        return None
    return _row("mixture", sampler.describe(progress.cursor, round(samples)))


def _row(name: str, text: str) -> str:
    return name.ljust(_INDENT) + text.replace("\n", "\n" + " " * _INDENT)


def _layout(trainer: Trainer) -> str:
    world = trainer.world
    train = trainer.config.train
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    facts = [f"{counted(world.size, 'process')} on {device}", train.strategy, train.precision]
    if world.mesh:
        facts.insert(2, str(train.parallel))
    if train.compile:
        facts.append("compiled")
    if train.exact:
        facts.append("exact")
    return ", ".join(facts)


def _parameters(trainer: Trainer) -> str:
    model = trainer.state.engine.model
    if model.trainable_count < model.parameter_count:
        return f"{model.parameter_count:,}, {model.trainable_count:,} trainable"
    return f"{model.parameter_count:,}"


def _optimizers(trainer: Trainer) -> str:
    classes = [type(optimizer).__name__ for optimizer in trainer.state.optimizers.by_name.values()]
    return f"{' and '.join(classes)}; {' and '.join(trainer.state.schedules.descriptions()) or 'no schedule'}"


def _steps(trainer: Trainer) -> str:
    train = trainer.config.train
    total_steps = trainer.state.length.total_steps
    if train.tokens:
        text = f"until {train.tokens:,} tokens"
        if total_steps and trainer.state.progress.step:
            text += f", about {total_steps:,}"
    elif trainer.state.length.is_estimated and not train.steps:
        text = f"{train.epochs} epochs"
    elif total_steps:
        text = f"{total_steps:,}"
    else:
        text = f"{train.epochs} epochs of the stream"
    if trainer.loader.steps_per_epoch:
        text += f", {trainer.loader.steps_per_epoch:,} an epoch"
    return text


def _origin(built: BuiltRun) -> str:
    if not built.checkpoint:
        return ""
    source = built.checkpoint.folder
    if source.parent.resolve() == built.trainer.folder.checkpoints.resolve():
        return f"; resuming from {source.name.removeprefix(FETCHED)}"
    return f"; branching from {source}"


def _batch(built: BuiltRun) -> str:
    split = _split(built)
    text = split.text
    stages = built.trainer.config.data.batch_schedule
    if stages:
        text += f", growing from {stages[0].batch_size}"
    if built.trainer.loader.sampler.yields != "indices":
        text += ", in the data's own order"
    idle = built.trainer.world.data.size - split.busy_processes
    if idle > 0:
        text += f"\n{counted(idle, 'process')} will be idle: {split.cure}"
    return text


def _split(built: BuiltRun) -> _Split:
    trainer = built.trainer
    sampler = trainer.loader.sampler
    size = built.data.loaders.batch_size
    splitter = built.data.loaders.splitter
    if sampler.yields == "batches":
        text = counted(sampler.batch_size, "ready-made batch")
        return _Split(text, sampler.batch_size, "raise data.batches_per_step")
    if size is None:
        busy = trainer.world.data.size if trainer.config.data.micro_batch_size else 1
        return _Split("as the sampler makes it", busy, "set data.micro_batch_size")

    if isinstance(sampler, ShardSampler):
        count = sampler.lanes * splitter.count(size // sampler.lanes)
        busy = sampler.lanes
        cure = "give more shards or lanes"
    else:
        count = splitter.count(size)
        busy = count
        cure = "lower data.micro_batch_size"
    return _Split(f"{size} samples in {counted(count, 'micro-batch')} of up to {math.ceil(size / count)}", busy, cure)
