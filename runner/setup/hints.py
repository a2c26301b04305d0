"""Hints on errors from torch or the user's code that have a known cure."""

import re

import torch

from runner.config.schema import TrainSection
from runner.config.strategies import traits_of

# What torch says of a weight that is a DTensor, has had its memory freed, or is DeepSpeed's empty placeholder.
_NOT_GATHERED = re.compile(
    r"mixed torch.Tensor and DTensor|storage of size 0|not have been used in the graph|must be a matrix"
    r"|(tensor [ab]|vec) \(0\)|got \[0\]|PostBackwardFunction"
)
_DEEPSPEED_CANNOT_SHARD = re.compile("'ds_numel': 0,|not supported on ScriptModules")


def add_hint(error: Exception, train: TrainSection, micro_batch_size: int | None) -> None:
    """Add a note to an error, if its cure is known."""
    strategy = train.strategy
    text = str(error)
    traits = traits_of(strategy)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        error.add_note(_memory_advice(train, micro_batch_size))
    elif traits.shards_weights and isinstance(error, RuntimeError) and _NOT_GATHERED.search(text):
        error.add_note(
            f"Under train.strategy={strategy}, a weight is whole only while its own layer is being called. A penalty "
            "on all parameters, a weight in a plain list, a loss that a block keeps and does not return, and "
            "autograd.grad or torch.func in forward need more than that. Use train.strategy=zero2 or ddp."
        )
    elif traits.shards_weights and traits.uses_deepspeed and _DEEPSPEED_CANNOT_SHARD.search(text):
        error.add_note(
            f"{strategy} cannot take a parameter without elements, or a scripted module. Use train.strategy=fsdp."
        )
    elif isinstance(error, AttributeError) and text.endswith(("attribute 'log'", "attribute 'log_dict'")):
        error.add_note('To log a value, return it from forward, as in {"loss": loss, "accuracy": accuracy}.')
    elif "Expected more than 1 value per channel" in text:
        error.add_note("BatchNorm got a micro-batch of one sample. Set data.drop_last, or raise data.micro_batch_size.")


def _memory_advice(train: TrainSection, size: int | None) -> str:
    ways = [
        "name your blocks' class in train.activation_checkpointing",
        f"or move train.strategy (now {train.strategy}) towards zero3 or fsdp",
    ]
    if size is None:
        ways.insert(0, "lower data.micro_batch_size")
    elif size > 1:
        allowing = " with 'train.allow_changes=[data.micro_batch_size]'" if train.exact else ""
        ways.insert(0, f"set data.micro_batch_size={(size + 1) // 2} (now {size}){allowing}")
    advice = ", ".join(ways)
    return (
        f"Out of memory. {advice[0].upper()}{advice[1:]}. None of these changes the batches or the schedule: "
        "run the command again with it, and the run resumes from its last checkpoint."
    )
