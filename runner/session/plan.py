"""The few lines that say what a launch is about to do."""

import math

import torch

from runner.assembly.parts import Parts
from runner.console import counted
from runner.data.shards import ShardedOrder

_INDENT = 11


def describe_plan(parts: Parts, debug: bool) -> str:
    rows = {
        "run": f"{parts.folder.path} (debug mode: a few steps, in a temporary folder)" if debug else parts.folder.path,
        "layout": _layout(parts),
        "parameters": _parameters(parts),
        "batch": _batch(parts),
        "optimizer": _optimizers(parts),
        "steps": _steps(parts),
    }
    return "\n".join(f"{name:<{_INDENT}}{value}" for name, value in rows.items())


def _layout(parts: Parts) -> str:
    world, train = parts.world, parts.config.train
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    text = f"{counted(world.size, 'process')} on {device}, {train.strategy}, {train.precision}"
    return f"{text}, compiled" if train.compile else text


def _parameters(parts: Parts) -> str:
    backend = parts.backend
    trainable = sum(backend.shape(each).numel() for each in backend.parameters.values() if each.requires_grad)
    text = f"{backend.parameter_count:,}"
    return f"{text}, {trainable:,} trainable" if trainable < backend.parameter_count else text


def _optimizers(parts: Parts) -> str:
    kinds = [type(each).__name__ for each in parts.optimizers.by_name.values()]
    return f"{' and '.join(kinds)}; {' and '.join(parts.schedules.descriptions())}"


def _steps(parts: Parts) -> str:
    text = f"{parts.total_steps:,}" if parts.total_steps else f"{parts.config.train.epochs} passes over the stream"
    if parts.feed.steps_per_epoch:
        text += f", {parts.feed.steps_per_epoch:,} an epoch"
    return f"{text}; resuming from {parts.checkpoint.folder.name}" if parts.checkpoint else text


def _batch(parts: Parts) -> str:
    text, busy, cure = _cut(parts)
    if parts.feed.order.yields != "indices":
        text += ", in the data's own order"
    if (idle := parts.world.size - busy) > 0:
        text += f"\n{'':<{_INDENT}}{counted(idle, 'process')} will be idle: {cure}"
    return text


def _cut(parts: Parts) -> tuple[str, int, str]:
    """How a batch is cut, how many processes that could keep busy, and what would keep more of them so."""
    size, dealer, order = parts.feeds.batch_size, parts.feeds.dealer, parts.feed.order
    if order.yields == "batches":
        return counted(order.batch_size, "ready-made batch"), order.batch_size, "raise data.batches_per_step"
    if size is None:
        busy = parts.world.size if parts.config.data.micro_batch_size else 1
        return "as the sampler makes it", busy, "set data.micro_batch_size"
    shards = len(order.shards.streams) if isinstance(order, ShardedOrder) else None
    count = shards * dealer.count(size // shards) if shards else dealer.count(size)
    text = f"{size} samples in {counted(count, 'micro-batch')} of up to {math.ceil(size / count)}"
    return (text, shards, "give more shards") if shards else (text, count, "lower data.micro_batch_size")
