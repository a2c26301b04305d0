"""Find what is wrong with a config, and say it in the words of its author, who may come from another trainer."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from runner.config.document import Document, KeyPath, Problems, dotted, value_at
from runner.config.literals import Thousands
from runner.config.references import map_scalars
from runner.config.schema import Config, ScheduleSection
from runner.config.values import slurm_seconds
from runner.runtime.errors import suggest
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder

NO_LENGTH = "the run has no length. Set train.epochs, train.steps or train.tokens."

# Our name for a setting, and the names that other trainers have for it.
_FOREIGN_NAMES = {
    "task": "model",
    "extends": "defaults",
    "task.trainer, beside task.module": "trainer",
    "seed": "seed_everything",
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


def _advice_by_foreign_key() -> dict[str, str]:
    advice = {"gradient_accumulation_steps": _ACCUMULATION, "accumulate_grad_batches": _ACCUMULATION}
    for ours, names in _FOREIGN_NAMES.items():
        for theirs in names.split():
            advice[theirs] = f"Here it is {ours}."
    return advice


FOREIGN_KEYS = _advice_by_foreign_key()

# Other trainers' values, and ours for them. These are only those where the nearest spelling would mislead, as tf32
# would for 32.
FOREIGN_VALUES = {
    "32": "fp32",
    "32-true": "fp32",
    "float32": "fp32",
    "16": "fp16",
    "16-mixed": "fp16",
    "float16": "fp16",
    "bf16-mixed": "bf16",
    "bfloat16": "bf16",
    "gpu": "cuda",
    "deepspeed": "zero2",
}

_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # a URL that was made a path has lost its second slash
_URL_WITH_CREDENTIALS = re.compile(r"://[^/]*:[^/]*@|://.*\?.*=|://[^/@:]*:[^/@0-9][^@]*@")


# Keys that the schema refuses.


def describe(error: ValidationError, document: Document, references: Mapping[KeyPath, str]) -> list[str]:
    """Return one message for each key that pydantic refused. A value from the environment is shown as its reference."""
    messages: list[str] = []
    expectations: dict[KeyPath, list[str]] = {}  # a key whose type is a union has one for each member
    for detail in error.errors():
        path = path_in(document.data, detail["loc"])
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            messages += _describe_unknown_key(path, document)
        elif detail["type"] == "missing":
            messages.append(f"{document.place(path)}: {dotted(path)} needs the key {detail['loc'][-1]}. Add it.")
        else:
            expectations.setdefault(path, []).append(_expectation(detail, path))

    with_references = map_scalars(lambda path, value: references.get(path, value), document.data)
    printable = redact(with_references)
    for path, sentences in expectations.items():
        value = value_at(printable, path)
        shown = document.spellings.get(path) if isinstance(value, Thousands) else repr(value)[:80]
        advice = " Or: ".join(dict.fromkeys(sentences))
        messages.append(f"{document.place(path)}: {dotted(path)} cannot be {shown}. {advice}")
    return messages


def _describe_unknown_key(path: KeyPath, document: Document) -> Iterator[str]:
    yield f"{document.place(path)}: unknown key {dotted(path)}. {_advice_for_unknown_key(path)}"
    # In an unknown section, name another trainer's keys at once. Otherwise each would cost the user another try.
    section = value_at(document.data, path)
    if not isinstance(section, dict) or "_target_" in section:
        return
    for key in section:
        if key in FOREIGN_KEYS:
            key_path = (*path, key)
            yield f"{document.place(key_path)}: unknown key {dotted(key_path)}. {FOREIGN_KEYS[key]}"


def _advice_for_unknown_key(path: KeyPath) -> str:
    key = str(path[-1])
    if key in FOREIGN_KEYS:
        return FOREIGN_KEYS[key]
    in_other_sections = [dotted(known) for known in all_keys(Config) if known[-1] == key]
    if in_other_sections:
        return f"Did you mean {' or '.join(in_other_sections)}?"
    choices = _keys_of_section(path[:-1])
    if len(path) == 1:
        choices.append("extends")
    return suggest(key, choices)


def _expectation(detail: Mapping[str, Any], path: KeyPath) -> str:
    """Return a sentence that says what a key takes, from one of pydantic's errors."""
    if detail["type"] == "literal_error":
        typed = str(detail["input"])
        choices = re.findall(r"'(.*?)'", detail["ctx"]["expected"])
        ours = FOREIGN_VALUES.get(typed)
        if ours in choices:
            return f"Here it is {ours}."
        return suggest(typed, choices)
    if detail["type"] in ("model_type", "dict_type"):
        keys = _keys_of_section(path)
        example = keys[0] if keys else "_target_"
        return f"Give a section of keys, such as {{{example}: ...}}."
    text: str = detail["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    return f"{text[0].upper()}{text[1:]}."


def _keys_of_section(section: KeyPath) -> list[str]:
    return [str(path[-1]) for path in all_keys(Config) if path[:-1] == section]


def all_keys(model: type[BaseModel], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of every key and section in the schema."""
    for name, field in model.model_fields.items():
        yield (*prefix, field.alias or name)
        kind = field.annotation
        if not get_args(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from all_keys(kind, (*prefix, name))


def path_in(data: Any, location: KeyPath) -> KeyPath:
    """Return the key that pydantic's location of an error means. A location also names the members of unions."""
    path: KeyPath = ()
    for part in location:
        is_key = isinstance(data, dict) and part in data
        is_position = isinstance(data, list) and isinstance(part, int)
        if is_key or is_position:
            path = (*path, part)
            data = data[part]
    return path


# Values that pass the schema, and are wrong all the same.


def contradictions(config: Config) -> Problems:
    """Yield the problems between values that are each fine alone."""
    yield from _init_problems(config)
    yield from _training_problems(config)
    yield from _batch_problems(config)
    yield from _mirror_problems(config)
    yield from _schedule_problems(config)
    yield from _slurm_problems(config)


def _init_problems(config: Config) -> Problems:
    train = config.train
    for key in ("init_skip", "init_progress"):
        if getattr(train, key) and not train.init_from:
            yield ("train", key), f"train.{key} is about train.init_from, which is not set. Set it, or remove {key}."
    if train.init_progress and train.tokens:
        yield ("train", "init_progress"), "another trainer's tokens so far are not known. End the run by train.steps."


def _training_problems(config: Config) -> Problems:
    if config.data.predict and "_target_" not in config.data.predict:
        yield ("data", "predict"), "data.predict has no _target_. Give it that of one set."
    if config.guard.audit_steps and not config.train.exact:
        yield (
            ("guard", "audit_steps"),
            "guard.audit_steps compares bits, which only an exact run repeats. Set train.exact.",
        )
    parallel = config.train.parallel
    if config.guard.audit_steps and parallel.least_processes > 1:
        yield ("guard", "audit_steps"), "an audit cannot repeat a micro-batch under train.parallel. Remove one of them."
    if isinstance(config.slurm.nodes, str):  # for one count of nodes, `reconcile` looks
        fewest, _ = job_processes(config)
        on_each_node = fewest // int(config.slurm.nodes.partition("-")[0])
        if on_each_node % parallel.least_processes:
            message = (
                f"each node of a range needs a multiple of {parallel.least_processes} processes for train.parallel."
            )
            yield ("slurm", "nodes"), f"{message} Give one count of nodes."
    if (config.train.shard_size or parallel.expert) % parallel.expert:
        yield ("train", "shard_size"), f"give a multiple of train.parallel.expert, which is {parallel.expert}."
    if config.optimizers and config.optimizer != Config().optimizer:
        yield ("optimizers",), "optimizer and optimizers are both given. Keep one."


def _batch_problems(config: Config) -> Problems:
    data = config.data
    if data.batches_per_step and (data.batch_size or data.micro_batch_size or data.collate):
        yield ("data",), "ready-made batches are not cut or collated. Remove batch_size, micro_batch_size and collate."
    yield from _batch_schedule_problems(config)

    if data.fixed_micro_batch_size or data.batches_per_step:
        return  # a batch is cut alike on any number of processes
    if isinstance(config.slurm.nodes, str) and not data.micro_batch_size:
        yield ("slurm", "nodes"), "on a range of nodes the model is the same only with data.micro_batch_size. Set it."
    if config.train.exact:
        message = "the bits are the same only if every layout cuts a batch alike. Set data.micro_batch_size"
        message += (
            " to a number, such as the one that auto finds without train.exact." if data.micro_batch_size else "."
        )
        yield ("train", "exact"), message


def _batch_schedule_problems(config: Config) -> Problems:
    stages = config.data.batch_schedule
    if stages and config.train.init_progress:
        yield ("data", "batch_schedule"), "another trainer's place in the data is not known under a batch_schedule."
    for index, stage in enumerate(stages):
        key = ("data", "batch_schedule", index)
        if bool(stage.until_step) == bool(stage.until_tokens):
            yield key, "a stage of data.batch_schedule needs one end. Give it until_step or until_tokens."
        next_size = stages[index + 1].batch_size if index + 1 < len(stages) else config.data.batch_size
        if next_size and next_size < stage.batch_size:
            yield (
                key,
                f"a batch of {stage.batch_size} is followed by one of {next_size}. Let it grow to data.batch_size.",
            )
        for end in ("until_step", "until_tokens"):
            last_end = max((getattr(earlier, end) or 0 for earlier in stages[:index]), default=0)
            if getattr(stage, end) and getattr(stage, end) <= last_end:
                yield key, f"{end} counts from the run's start, and an earlier stage lasts to {last_end}. Raise it."


def _mirror_problems(config: Config) -> Problems:
    url = config.checkpoint.mirror
    if not url:
        return
    key = ("checkpoint", "mirror")
    if _URL_WITH_CREDENTIALS.search(url):
        advice = "Give them to the client in its own way, such as AWS_ACCESS_KEY_ID or ~/.config/fsspec."
        yield key, f"checkpoint.mirror has a password or a query, and a config is copied to the run folder. {advice}"
    elif "://" not in url or url.startswith("file://"):
        mirror = Path(str(config.work_dir), url.removeprefix("file://")).resolve()
        run_dir = Path(str(config.run_dir)).resolve()
        if mirror.is_relative_to(run_dir):
            yield key, "checkpoint.mirror is within run_dir, and would be lost with it. Give a place elsewhere."

    if config.checkpoint.mirror_seconds > config.guard.grace_seconds:
        cause = "checkpoint.mirror_seconds is more than guard.grace_seconds, for which the other processes wait."
        yield ("checkpoint", "mirror_seconds"), f"{cause} Raise that too."


def _schedule_problems(config: Config) -> Problems:
    """Refuse 2.000 as the length of a schedule's phase. That is a count or a share, so its type does not settle it."""
    schedules: dict[KeyPath, ScheduleSection] = {("schedule",): config.schedule}
    for name, optimizer in config.optimizers.items():
        if optimizer.schedule:
            schedules["optimizers", name, "schedule"] = optimizer.schedule

    for schedule_path, schedule in schedules.items():
        for key in ("warmup", "decay"):
            value = schedule.arguments.get(key)
            if isinstance(value, Thousands):
                path = (*schedule_path, key)
                yield path, f"for {dotted(path)}, {value.advice}."


def _slurm_problems(config: Config) -> Problems:
    slurm = config.slurm
    if slurm.time:
        seconds = slurm_seconds(slurm.time)
        if 0 < seconds <= slurm.warning_seconds:
            cause = f"SLURM reads {slurm.time} as {seconds} seconds, within slurm.warning_seconds"
            yield ("slurm", "time"), f"{cause} ({slurm.warning_seconds}). Change one of them; an hour is 1:00:00."
    if slurm.gpus_per_node and slurm.processes_per_node and slurm.processes_per_node > slurm.gpus_per_node:
        yield ("slurm", "processes_per_node"), "there are more processes than GPUs. Lower it, or set gpus_per_node."
    for key in ("sbatch_options", "srun_options"):
        for index, option in enumerate(getattr(slurm, key)):
            name = option.partition("=")[0]
            is_option = name.startswith("--") and name.replace("-", "").isalnum()
            if not is_option:
                yield ("slurm", key, index), f"{option} is not an option. Write --name or --name=value."


def urls(config: Config) -> Problems:
    """Yield a problem for each URL that stands where training needs a path."""
    assert config.run_dir and config.work_dir, "the config is not resolved"
    found: list[tuple[KeyPath, str]] = []
    typed_run_dir = config.run_dir.removeprefix(f"{config.work_dir.rstrip('/')}/")
    if _URL.match(typed_run_dir):
        found.append((("run_dir",), "Give a folder on a disk."))
    for key in ("resume", "init_from"):
        value = getattr(config.train, key) or ""
        # `Path.exists` would raise for a URL that is too long to be a file's name.
        if _URL.match(value) and not os.path.exists(Path(config.work_dir, value)):  # noqa: PTH110
            found.append((("train", key), "Download it, and give its path."))

    # A run that has checkpoints is on a disk already, and needs no other start.
    if found and not RunFolder(Path(config.run_dir)).checkpoint_steps():
        for path, way_out in found:
            yield path, f"{dotted(path)} is a URL, and Lockstep takes only a path there. {way_out}"


def job_processes(config: Config) -> tuple[int, int]:
    """Return the fewest and the most processes that the `slurm` section asks for."""
    slurm = config.slurm
    node_counts = str(slurm.nodes).split("-")  # one count, or the two ends of a range
    per_node = slurm.processes_per_node or slurm.gpus_per_node or 1
    return int(node_counts[0]) * per_node, int(node_counts[-1]) * per_node


def idle_processes(config: Config) -> Iterator[str]:
    """Yield a warning if a batch has fewer micro-batches than the SLURM job has processes."""
    data = config.data
    _, all_processes = job_processes(config)
    team_size = config.train.parallel.team_size
    processes = max(1, all_processes // team_size)
    if data.batches_per_step:
        micro_batches = data.batches_per_step
        way_out = "Raise data.batches_per_step"
    elif data.batch_size:
        micro_batch_size = data.fixed_micro_batch_size or math.ceil(data.batch_size / processes)
        micro_batches = math.ceil(data.batch_size / micro_batch_size)
        way_out = "Lower data.micro_batch_size" if micro_batch_size > 1 else "Raise data.batch_size"
    else:
        return
    if micro_batches < processes:
        yield (
            f"slurm asks for {all_processes} processes, but a batch has work for {micro_batches * team_size}, "
            f"so {(processes - micro_batches) * team_size} will be idle. {way_out}, or ask for fewer."
        )
