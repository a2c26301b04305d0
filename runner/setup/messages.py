"""What a launch tells its user: its plan, warnings of likely mistakes, and hints on errors that have a known cure."""

import math
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from runner.checkpoint.store import FETCHED
from runner.config.values import step_range
from runner.data.mixture import MixtureSampler
from runner.data.shards import ShardSampler
from runner.hf.tasks import Generating
from runner.optim.elementwise import has_modes
from runner.runtime.console import counted, warn
from runner.runtime.torch_internals import BatchNorm, Dropout
from runner.tasks.task import members_of

if TYPE_CHECKING:
    from runner.setup.parts import Parts

_INDENT = 11
# What torch says of a weight that is a DTensor, has had its memory freed, or is DeepSpeed's empty placeholder.
_NOT_GATHERED = re.compile(
    r"mixed torch.Tensor and DTensor|storage of size 0|not have been used in the graph|must be a matrix"
    r"|(tensor [ab]|vec) \(0\)|got \[0\]|PostBackwardFunction"
)


def describe_plan(parts: "Parts", debug: bool) -> str:
    """The lines that a launch begins with."""
    rows = {
        "run": f"{parts.folder.path} (debug mode: a few steps, in a temporary folder)" if debug else parts.folder.path,
        "layout": _layout(parts),
        "parameters": _parameters(parts),
        "batch": _batch(parts),
        "optimizer": _optimizers(parts),
        "steps": _steps(parts),
    }
    lines = [f"{name:<{_INDENT}}{value}" for name, value in rows.items()]
    return "\n".join([*lines, *filter(None, [describe_mixture(parts)])])


def describe_mixture(parts: "Parts") -> str | None:
    """How often each source will have been read. Under a token budget, that takes a first batch to tell."""
    sampler, total = parts.train_loader.sampler, parts.total_steps
    if not isinstance(sampler, MixtureSampler) or not total or (parts.config.train.tokens and not parts.progress.step):
        return None
    table = sampler.describe(parts.progress.cursor, total - parts.progress.step)
    return f"{'mixture':<{_INDENT}}" + table.replace("\n", "\n" + " " * _INDENT)


def _layout(parts: "Parts") -> str:
    world, train = parts.world, parts.config.train
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    text = f"{counted(world.size, 'process')} on {device}, {train.strategy}, {train.precision}"
    return text + ", compiled" * bool(train.compile) + ", exact" * train.exact


def _parameters(parts: "Parts") -> str:
    count, trainable = parts.strategy.parameter_count, parts.strategy.trainable_count
    return f"{count:,}, {trainable:,} trainable" if trainable < count else f"{count:,}"


def _optimizers(parts: "Parts") -> str:
    kinds = [type(each).__name__ for each in parts.optimizers.by_name.values()]
    return f"{' and '.join(kinds)}; {' and '.join(parts.schedules.descriptions())}"


def _steps(parts: "Parts") -> str:
    text = f"{parts.total_steps:,}" if parts.total_steps else f"{parts.config.train.epochs} epochs of the stream"
    if tokens := parts.config.train.tokens:
        text = f"until {tokens:,} tokens" + f", about {text}" * bool(parts.total_steps and parts.progress.step)
    if parts.train_loader.steps_per_epoch:
        text += f", {parts.train_loader.steps_per_epoch:,} an epoch"
    if not parts.checkpoint:
        return text
    source = parts.checkpoint.folder
    is_own = source.parent.resolve() == parts.folder.checkpoints.resolve()
    return (
        f"{text}; resuming from {source.name.removeprefix(FETCHED)}" if is_own else f"{text}; branching from {source}"
    )


def _batch(parts: "Parts") -> str:
    text, busy, cure = _cut(parts)
    if parts.train_loader.sampler.yields != "indices":
        text += ", in the data's own order"
    if (idle := parts.world.size - busy) > 0:
        text += f"\n{'':<{_INDENT}}{counted(idle, 'process')} will be idle: {cure}"
    return text


def _cut(parts: "Parts") -> tuple[str, int, str]:
    """How a batch is cut, how many processes that could keep busy, and what would keep more of them so."""
    size, splitter, sampler = parts.loaders.batch_size, parts.loaders.splitter, parts.train_loader.sampler
    if sampler.yields == "batches":
        return counted(sampler.batch_size, "ready-made batch"), sampler.batch_size, "raise data.batches_per_step"
    if size is None:
        busy = parts.world.size if parts.config.data.micro_batch_size else 1
        return "as the sampler makes it", busy, "set data.micro_batch_size"
    shards = sampler.lanes if isinstance(sampler, ShardSampler) else None
    count = shards * splitter.count(size // shards) if shards else splitter.count(size)
    text = f"{size} samples in {counted(count, 'micro-batch')} of up to {math.ceil(size / count)}"
    return (text, shards, "give more shards or lanes") if shards else (text, count, "lower data.micro_batch_size")


_LIGHTNING = {
    "training_step": "forward(batch), which returns the loss",
    "validation_step": "forward(batch), with self.training false",
    "test_step": "forward(batch), with self.training false",
    "configure_optimizers": "the config's optimizer and schedule",
}
_LESS_IS_BETTER = {"loss", "error", "err", "perplexity", "ppl", "mae", "mse", "rmse", "wer", "cer"}
_MORE_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice", "bleu"}
_MORE_IS_BETTER |= {"chrf", "match"}


def likely_mistakes(parts: "Parts") -> Iterator[str]:
    """Warnings of what is allowed, but is probably not what the user meant."""
    config = parts.config
    for theirs, ours in _LIGHTNING.items():
        if hasattr(type(parts.task), theirs):
            yield (
                f"{type(parts.task).__name__}.{theirs} is never called. In its place Lockstep uses {ours}. "
                "runner.tasks.Lightning runs a LightningModule as it is."
            )
    curves = [
        each for each in parts.schedules.descriptions() if each.startswith(("one_cycle", "cosine", "linear", "wsd"))
    ]
    if curves and (kinds := [type(each).__name__ for each in parts.optimizers.by_name.values() if has_modes(each)]):
        yield f"{kinds[0]} seems to need no schedule, and gets {curves[0]}. Set schedule.name=constant."
    monitor = parts.validation.monitor
    if (usual := _usual_mode(monitor)) not in (None, config.eval.mode):
        yield (
            f"eval.mode is {config.eval.mode}, so the best checkpoint will be the one with the "
            f"{'least' if usual == 'max' else 'most'} {monitor}. For the opposite, set eval.mode={usual}."
        )
    if parts.micro_batch_size_is_default and any(map(_follows_micro_batches, parts.task.modules())):
        yield (
            "Dropout and BatchNorm follow the micro-batch size, which by default follows the process count. "
            "Set data.micro_batch_size to learn the same weights on any number of processes."
        )
    if config.train.tokens and not members_of(parts.task).weight:
        yield "The task has no weight(batch) that counts its tokens, so train.tokens counts samples."
    if isinstance(parts.task, Generating) and parts.task.generation and not parts.has_held_out_data:
        yield "task.generate works in validation, and there is no validation set. Set data.val."
    if isinstance(sampler := parts.train_loader.sampler, MixtureSampler):
        for name in sampler.resized(parts.progress.cursor):
            yield f"The source {name} has another length, so some of its samples will come twice in this pass."
    last = math.inf if config.train.tokens else parts.total_steps or math.inf
    if late := [each for each in config.train.skip_steps if step_range(each).start > last]:
        yield f"train.skip_steps has {late[0]}, and the run ends at step {parts.total_steps}, so that skips nothing."
    if config.train.device == "auto" and parts.world.device.type == "cpu" and os.environ.get("SLURM_GPUS_ON_NODE"):
        yield (
            "This job has GPUs, but torch sees none, so it trains on the CPU. Check torch's build and the driver, "
            "or set slurm.gpus_per_node=0. With train.device=cuda this would be an error."
        )


def warn_of_shared_memory(task: nn.Module) -> None:
    """Warn of parameters that are tied by way of their `data`. For a task that no strategy has taken yet."""
    names: dict[int, str] = {}
    for name, each in task.named_parameters():
        is_dense = type(each) is nn.Parameter and each.layout == torch.strided and each.numel() and not each.is_meta
        if is_dense and names.setdefault(each.data_ptr(), name) != name and each.requires_grad:
            warn(
                f"{names[each.data_ptr()]} and {name} are two parameters in the same memory, which sharding or a move "
                "to a GPU sets apart. To keep them tied, use one parameter in both places, as in b.weight = a.weight."
            )
            return


def _usual_mode(metric: str) -> str | None:
    words = set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))
    return "min" if words & _LESS_IS_BETTER else "max" if words & _MORE_IS_BETTER else None


def _follows_micro_batches(module: nn.Module) -> bool:
    return module.training and (isinstance(module, BatchNorm) or (isinstance(module, Dropout) and module.p > 0))


def add_hint(error: Exception, strategy: str) -> None:
    """Add a note to an error from torch or the user's code, if its cure is known."""
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        error.add_note(
            "Out of memory. Lower data.micro_batch_size, name your blocks' class in train.activation_checkpointing, "
            f"or move train.strategy (now {strategy}) towards zero3 or fsdp. None of these changes the "
            "batches or the schedule: run the command again with it, and the run resumes from its last checkpoint."
        )
    elif strategy in ("fsdp", "zero3") and isinstance(error, RuntimeError) and _NOT_GATHERED.search(text):
        error.add_note(
            f"Under train.strategy={strategy}, a weight is whole only while its own layer is being called. A penalty "
            "on all parameters, a weight in a plain list, a loss that a block keeps and does not return, and "
            "autograd.grad or torch.func in forward need more than that. Use train.strategy=zero2 or ddp."
        )
    elif strategy == "zero3" and ("'ds_numel': 0," in text or "not supported on ScriptModules" in text):
        error.add_note("zero3 cannot take a parameter without elements, or a scripted module. Use train.strategy=fsdp.")
    elif isinstance(error, AttributeError) and text.endswith(("attribute 'log'", "attribute 'log_dict'")):
        error.add_note('To log a value, return it from forward, as in {"loss": loss, "accuracy": accuracy}.')
    elif "Expected more than 1 value per channel" in text:
        error.add_note("BatchNorm got a micro-batch of one sample. Set data.drop_last, or raise data.micro_batch_size.")
