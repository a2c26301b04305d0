"""What is wrong with a config, in the words of the person who wrote it, who may come from another trainer."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from runner.config.document import Document, KeyPath, Problems, Thousands, dotted
from runner.config.references import map_scalars
from runner.config.schema import Config, ScheduleSection
from runner.config.values import slurm_seconds
from runner.runtime.errors import suggest
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder

_OURS = {
    "task": "model",
    "train.epochs": "max_epochs num_train_epochs num_epochs n_epochs",
    "train.steps": "max_steps max_iters num_training_steps",
    "optimizer.lr": "learning_rate lr",
    "optimizer.weight_decay": "weight_decay",
    "data.micro_batch_size, beside data.batch_size for a whole update": (
        "per_device_train_batch_size per_device_eval_batch_size train_micro_batch_size_per_gpu"
    ),
    "data.batch_size": "train_batch_size global_batch_size",
    "data.workers": "num_workers dataloader_num_workers",
    "data.limit_train": "limit_train_batches",
    "data.limit_val": "limit_val_batches",
    "train.clip_grad_norm": "max_grad_norm gradient_clip_val gradient_clipping",
    "train.precision": "bf16 fp16 mixed_precision",
    "train.device": "accelerator",
    "train.activation_checkpointing": "gradient_checkpointing",
    "schedule": "scheduler lr_scheduler lr_scheduler_type",
    "schedule.warmup": "warmup_steps warmup_ratio",
    "log.every_steps": "logging_steps log_every_n_steps",
    "eval.every_steps": "eval_steps val_check_interval",
    "eval.monitor": "metric_for_best_model",
    "eval.mode": "greater_is_better",
    "eval.patience": "early_stopping early_stopping_patience",
    "checkpoint.every_steps": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "save_top_k",
    "run_dir": "output_dir default_root_dir",
    "--debug, on the command line": "fast_dev_run",
    "--processes on the command line, or slurm.gpus_per_node": "devices gpus num_gpus num_processes",
    "slurm.nodes": "num_nodes",
}
_ACCUMULATION = "Set data.batch_size (samples per update) and data.micro_batch_size; accumulation follows from them."

FOREIGN_KEYS = {theirs: f"Here it is {ours}." for ours, names in _OURS.items() for theirs in names.split()}
FOREIGN_KEYS |= dict.fromkeys(("gradient_accumulation_steps", "accumulate_grad_batches"), _ACCUMULATION)

# Only where the nearest spelling would mislead, as tf32 would for 32.
FOREIGN_VALUES = {
    **dict.fromkeys(("32", "32-true", "float32"), "fp32"),
    **dict.fromkeys(("16", "16-mixed", "float16"), "fp16"),
    **dict.fromkeys(("bf16-mixed", "bfloat16"), "bf16"),
    "gpu": "cuda",
    "deepspeed": "zero2",
}


def describe(error: ValidationError, document: Document, references: Mapping[KeyPath, str]) -> list[str]:
    """One message for each key that pydantic refused. A value from the environment is shown as its reference."""
    printable = redact(map_scalars(references.get, document.data))
    by_path: dict[KeyPath, list[str]] = {}
    messages: list[str] = []
    for item in error.errors():
        path = path_in(document.data, item["loc"])
        if item["type"] in ("extra_forbidden", "invalid_key"):
            messages += _unknown(path, document)
        elif item["type"] == "missing":
            messages.append(f"{document.place(path)}: {dotted(path)} needs the key {item['loc'][-1]}. Add it.")
        else:
            by_path.setdefault(path, []).append(_expectation(dict(item), path))
    for path, expectations in by_path.items():
        value = value_at(printable, path)
        shown = document.spellings.get(path) if isinstance(value, Thousands) else repr(value)[:80]
        advice = " Or: ".join(dict.fromkeys(expectations))
        messages.append(f"{document.place(path)}: {dotted(path)} cannot be {shown}. {advice}")
    return messages


def contradictions(config: Config) -> Problems:
    """Values that are each fine alone."""
    data, slurm = config.data, config.slurm
    for key in ("init_skip", "init_progress"):
        if getattr(config.train, key) and not config.train.init_from:
            yield ("train", key), f"train.{key} is about train.init_from, which is not set. Set it, or remove {key}."
    if config.train.init_progress and config.train.tokens:
        yield ("train", "init_progress"), "another trainer's tokens so far are not known. End the run by train.steps."
    if config.data.predict and "_target_" not in config.data.predict:
        yield ("data", "predict"), "data.predict has no _target_. Give it that of one set."
    if not (config.train.epochs or config.train.steps or config.train.tokens):
        yield ("train",), "the run has no length. Set train.epochs, train.steps or train.tokens."
    if config.optimizers and config.optimizer != Config().optimizer:
        yield ("optimizers",), "optimizer and optimizers are both given. Keep one."
    if data.batches_per_step and (data.batch_size or data.micro_batch_size or data.collate):
        yield ("data",), "ready-made batches are not cut or collated. Remove batch_size, micro_batch_size and collate."
    if isinstance(slurm.nodes, str) and not (data.micro_batch_size or data.batches_per_step):
        yield ("slurm", "nodes"), "on a range of nodes the model is the same only with data.micro_batch_size. Set it."
    if config.train.exact and not (data.micro_batch_size or data.batches_per_step):
        yield (
            ("train", "exact"),
            "the bits are the same only if every layout cuts a batch alike. Set data.micro_batch_size.",
        )
    yield from _mirror(config)
    yield from _schedule_counts(config)
    if slurm.time and 0 < slurm_seconds(slurm.time) <= slurm.warning_seconds:
        cause = f"SLURM reads {slurm.time} as {slurm_seconds(slurm.time)} seconds, within slurm.warning_seconds"
        yield ("slurm", "time"), f"{cause} ({slurm.warning_seconds}). Change one of them; an hour is 1:00:00."
    if slurm.gpus_per_node and (slurm.processes_per_node or 0) > slurm.gpus_per_node:
        yield ("slurm", "processes_per_node"), "there are more processes than GPUs. Lower it, or set gpus_per_node."
    for key in ("sbatch_options", "srun_options"):
        for index, option in enumerate(getattr(slurm, key)):
            name = option.partition("=")[0]
            if not (name.startswith("--") and name[2:].replace("-", "").isalnum()):
                yield ("slurm", key, index), f"{option} is not an option. Write --name or --name=value."


def _schedule_counts(config: Config) -> Problems:
    """The length of a schedule's phase is a count or a share, so its type does not settle what 2.000 means."""
    schedules: dict[KeyPath, ScheduleSection | None] = {("schedule",): config.schedule}
    schedules |= {("optimizers", name, "schedule"): section.schedule for name, section in config.optimizers.items()}
    for path, schedule in schedules.items():
        for key in ("warmup", "decay"):
            if schedule and isinstance(value := schedule.arguments.get(key), Thousands):
                yield (*path, key), f"for {dotted((*path, key))}, {value.advice}."


def _mirror(config: Config) -> Problems:
    key, url = ("checkpoint", "mirror"), config.checkpoint.mirror or ""
    if re.search(r"://[^/]*:[^/]*@|://.*\?.*=|://[^/@:]*:[^/@0-9][^@]*@", url):
        advice = "Give them to the client in its own way, such as AWS_ACCESS_KEY_ID or ~/.config/fsspec."
        yield key, f"checkpoint.mirror has a password or a query, and a config is copied to the run folder. {advice}"
    elif url and ("://" not in url or url.startswith("file://")):
        copy, run_dir = Path(str(config.work_dir), url.removeprefix("file://")), Path(str(config.run_dir))
        if copy.resolve().is_relative_to(run_dir.resolve()):
            yield key, "checkpoint.mirror is within run_dir, and would be lost with it. Give a place elsewhere."
    if url and config.checkpoint.mirror_seconds > config.guard.grace_seconds:
        message = "checkpoint.mirror_seconds is more than guard.grace_seconds, for which the other processes wait."
        yield ("checkpoint", "mirror_seconds"), f"{message} Raise that too."


_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # as a path, it has lost its second slash


def urls(config: Config) -> Problems:
    """URLs where training needs a path. A run that has checkpoints is local already, and needs no other start."""
    assert config.run_dir and config.work_dir, "the config is not resolved"
    download = "Download it, and give its path."
    for path, value, way_out in (
        (("run_dir",), config.run_dir.removeprefix(f"{config.work_dir.rstrip('/')}/"), "Give a folder on a disk."),
        (("train", "resume"), config.train.resume, download),
        (("train", "init_from"), config.train.init_from or "", download),
    ):
        is_local = path != ("run_dir",) and os.path.exists(Path(config.work_dir, value))  # noqa: PTH110
        if _URL.match(value) and not is_local and not RunFolder(Path(config.run_dir)).checkpoint_steps():
            yield path, f"{dotted(path)} is a URL, and Lockstep takes only a path there. {way_out}"


def job_processes(config: Config) -> tuple[int, int]:
    """The fewest and the most processes that the `slurm` section asks for."""
    slurm = config.slurm
    nodes, per_node = str(slurm.nodes).split("-"), slurm.processes_per_node or slurm.gpus_per_node or 1
    return int(nodes[0]) * per_node, int(nodes[-1]) * per_node


def idle_processes(config: Config) -> Iterator[str]:
    """A warning, if a batch has fewer micro-batches than the job has processes."""
    data, (_, processes) = config.data, job_processes(config)
    if data.batches_per_step:
        busy, way_out = data.batches_per_step, "Raise data.batches_per_step"
    elif data.batch_size:
        size = data.micro_batch_size or -(-data.batch_size // processes)
        busy = -(-data.batch_size // size)
        way_out = "Lower data.micro_batch_size" if size > 1 else "Raise data.batch_size"
    else:
        return
    if busy < processes:
        yield (
            f"slurm asks for {processes} processes, but a batch has work for {busy}, so {processes - busy} "
            f"will be idle. {way_out}, or ask for fewer."
        )


def path_in(data: Any, location: KeyPath) -> KeyPath:
    """pydantic's location of an error, less the parts that name a member of a union."""
    path: KeyPath = ()
    for part in location:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            path, data = (*path, part), value_at(data, (part,))
    return path


def value_at(data: Any, path: KeyPath) -> Any:
    """What nested dicts and lists hold at `path`."""
    for part in path:
        data = data[part]
    return data


def _unknown(path: KeyPath, document: Document) -> Iterator[str]:
    yield f"{document.place(path)}: unknown key {dotted(path)}. {_advice(path)}"
    section = value_at(document.data, path)
    for key in section if isinstance(section, dict) and "_target_" not in section else ():
        if key in FOREIGN_KEYS:  # or each of them would take another round
            yield f"{document.place((*path, key))}: unknown key {dotted((*path, key))}. {FOREIGN_KEYS[key]}"


def _expectation(error: dict[str, Any], path: KeyPath) -> str:
    if error["type"] == "literal_error":
        typed, choices = str(error["input"]), re.findall(r"'(.*?)'", error["ctx"]["expected"])
        return f"Here it is {ours}." if (ours := FOREIGN_VALUES.get(typed)) in choices else suggest(typed, choices)
    if error["type"] in ("model_type", "dict_type"):
        keys = [other[-1] for other in all_keys(Config) if other[:-1] == path] or ["_target_"]
        return f"Give a section of keys, such as {{{keys[0]}: ...}}."
    text: str = error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    return f"{text[0].upper()}{text[1:]}."


def _advice(path: KeyPath) -> str:
    key = str(path[-1])
    if key in FOREIGN_KEYS:
        return FOREIGN_KEYS[key]
    keys = list(all_keys(Config))
    if elsewhere := [dotted(other) for other in keys if other[-1] == key]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(key, [str(other[-1]) for other in keys if other[:-1] == path[:-1]] + ["extends"] * (len(path) == 1))


def all_keys(model: type[BaseModel], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """The path of every key and section in the schema."""
    for name, field in model.model_fields.items():
        yield (*prefix, field.alias or name)
        kind = field.annotation
        if not get_args(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from all_keys(kind, (*prefix, name))
