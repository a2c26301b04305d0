"""The few lines that say what a launch is about to do."""

import math

import torch

from runner.data.orders import ComputedOrder
from runner.session.parts import Parts


def describe_plan(parts: Parts, debug: bool) -> str:
    config, world, backend = parts.config, parts.world, parts.backend
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    trainable = sum(backend.shape(each).numel() for each in backend.parameters.values() if each.requires_grad)
    per_epoch = f", {parts.feed.steps_per_epoch:,} an epoch" if parts.feed.steps_per_epoch else ""
    length = (
        f"{parts.total_steps:,}{per_epoch}" if parts.total_steps else f"{config.train.epochs} passes over the stream"
    )
    rows = {
        "run": f"{parts.folder.path}" + " (debug mode: a few steps, in a temporary folder)" * debug,
        "layout": f"{_count(world.size, 'process')} on {device}, {config.train.strategy}, {config.train.precision}"
        + ", compiled" * bool(config.train.compile),
        "parameters": f"{backend.parameter_count:,}"
        + f", {trainable:,} trainable" * (trainable < backend.parameter_count),
        "batch": _cut(parts),
        "steps": length + (f"; resuming from {parts.checkpoint.folder.name}" if parts.checkpoint else ""),
    }
    return "\n".join(f"{name:<11}{value}" for name, value in rows.items())


def _cut(parts: Parts) -> str:
    size, dealer, order = parts.feeds.batch_size, parts.feeds.dealer, parts.feed.order
    if getattr(order, "yields", None) == "batches":
        count, text, cure = (
            order.batch_size,
            _count(order.batch_size, "ready-made batch"),
            "raise data.batches_per_step",
        )
    elif size is None:
        count, text, cure = dealer.count(1), "as the sampler makes it", "set data.micro_batch_size"
        count = dealer.processes if parts.config.data.micro_batch_size else count
    else:
        count, cure = (
            max(dealer.count(size), len(getattr(getattr(order, "shards", None), "streams", ()))),
            "lower data.micro_batch_size",
        )
        text = f"{size} samples in {_count(count, 'micro-batch')} of up to {math.ceil(size / count)}"
    text += "" if isinstance(order, ComputedOrder) else ", in the data's own order"
    idle = dealer.processes - count
    return text + (f"\n{'':<11}{_count(idle, 'process')} will be idle: {cure}" if idle > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'es' * (number != 1)}"
