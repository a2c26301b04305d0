"""What accelerate and a DeepSpeed JSON were told: honoured where the config is silent, refused where it differs."""

import itertools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from runner.config.schema import Config
from runner.config.text import read_file
from runner.errors import InputError

_UNSET = (None, "auto", "none", False)
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}


class Told(NamedTuple):
    key: str
    value: Any
    by: str


def under_accelerate() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def check_process_count() -> None:
    """Given several processes but no way to start them, accelerate starts one without a word."""
    if "WORLD_SIZE" in os.environ or not under_accelerate():
        return
    asked = _launcher_flag("num_processes")
    set_by_accelerate = "MASTER_ADDR" in os.environ and "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
    if set_by_accelerate or int(asked or 1) > 1:
        raise InputError(
            f"accelerate was asked for {asked or 'several'} processes, but started one. Add --multi_gpu, which works "
            "on CPUs too, and leave out --cpu. Or use `lockstep run CONFIG --processes N`."
        )


def reconcile(config: Config, processes: int) -> Config:
    """The config with no `auto` left in its strategy and precision."""
    told = _from_accelerate(config)
    accumulation = _number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"), "accelerate's gradient_accumulation_steps"
    settings, source = _deepspeed_settings(config)
    if settings is not None:
        told += _from_deepspeed(settings, source)
        if (count := settings.pop("gradient_accumulation_steps", "auto")) != "auto":
            accumulation = count, f"gradient_accumulation_steps in {source}"
    config = config.replacing({"train.deepspeed": settings})
    for each in told:
        config = _adopt(config, each)
    if accumulation[0] and config.data.batch_size:
        config = _adopt_accumulation(config, int(accumulation[0]), accumulation[1], processes)

    train = config.train
    wants_deepspeed = settings is not None or _enabled("ACCELERATE_USE_DEEPSPEED")
    strategy = train.strategy if train.strategy != "auto" else "zero2" if wants_deepspeed else "ddp"
    stage_zero = any(each[:2] == ("train.strategy", "ddp") for each in told)
    if wants_deepspeed and not strategy.startswith("zero") and not stage_zero:
        by = source if settings is not None else "accelerate"
        raise InputError(f"The config has train.strategy={strategy}, but {by} asks for DeepSpeed. Drop one of them.")
    if train.offload != "none" and strategy not in (
        ["zero3"] if train.offload == "all" else ["zero1", "zero2", "zero3"]
    ):
        raise InputError(f"train.offload={train.offload} does not work under {strategy}. Use train.strategy=zero3.")
    precision = "fp32" if train.precision == "auto" else train.precision
    return config.replacing({"train.strategy": strategy, "train.precision": precision})


def _adopt(config: Config, told: Told) -> Config:
    section, key = told.key.split(".")
    current = getattr(getattr(config, section), key)
    if current in _UNSET:
        return config.replacing({told.key: told.value})
    if current == told.value or (current, told.value) == ("tf32", "fp32") or told.value is True:
        return config
    raise InputError(
        f"The config has {told.key}={current}, but {told.by} means {told.value}. Make them agree, or drop one."
    )


def _adopt_accumulation(config: Config, count: int, by: str, processes: int) -> Config:
    batch_size, micro_batch_size = config.data.batch_size or 1, config.data.micro_batch_size
    if micro_batch_size is None:
        return config.replacing({"data.micro_batch_size": math.ceil(batch_size / processes / count)})
    if (ours := math.ceil(math.ceil(batch_size / micro_batch_size) / processes)) != count:
        raise InputError(
            f"The config has data.batch_size={batch_size} and data.micro_batch_size={micro_batch_size}, which is "
            f"{ours} passes per step on {processes} processes, but {by} is {count}. Set that to auto."
        )
    return config


def _from_accelerate(config: Config) -> list[Told]:
    told = []
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", *_PRECISIONS):
        raise InputError(f"accelerate's --mixed_precision {precision} is not supported. Use no, bf16 or fp16.")
    # The variable also says "no" when nothing was asked for.
    if precision != "no" or (under_accelerate() and _launcher_flag("mixed_precision") == "no"):
        told.append(
            Told("train.precision", _PRECISIONS.get(precision, "fp32"), f"accelerate's mixed_precision {precision}")
        )
    if _enabled("ACCELERATE_USE_CPU"):
        told.append(Told("train.device", "cpu", "accelerate's --cpu"))
    if _enabled("ACCELERATE_USE_FSDP"):
        told.append(Told("train.strategy", "fsdp", "accelerate's --use_fsdp"))
    if (stage := _number("ACCELERATE_DEEPSPEED_ZERO_STAGE")) is not None:
        told.append(Told("train.strategy", _strategy(int(stage)), f"accelerate's zero_stage {stage:g}"))
    if clip := _number("ACCELERATE_GRADIENT_CLIPPING"):
        told.append(Told("train.clip_grad_norm", clip, "accelerate's gradient_clipping"))
    devices = [os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE") for what in ("OPTIMIZER", "PARAM")]
    told += _offload(devices, "accelerate's offload device")
    compiler = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    if compiler not in ("no", "inductor"):
        raise InputError(f"accelerate's --dynamo_backend {compiler} is not supported. Use train.compile.")
    if compiler == "inductor":
        mode = os.environ.get("ACCELERATE_DYNAMO_MODE", "default")
        told.append(Told("train.compile", True if mode == "default" else mode, "accelerate's dynamo_mode"))
    return told


def _deepspeed_settings(config: Config) -> tuple[dict[str, Any] | None, str]:
    given, file = config.plain()["train"]["deepspeed"], os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if file != "none" and given is not None:
        raise InputError(f"The config has train.deepspeed, and accelerate was given {file}. Drop one of them.")
    if file == "none" and not isinstance(given, str):
        return given, "train.deepspeed"
    source = given or file
    document = read_file(Path(source), source)
    if document.problems or not isinstance(document.data, dict):
        raise InputError("\n".join(document.problems) or f"{source}: a DeepSpeed config is a JSON object.")
    return document.data, source


def _from_deepspeed(settings: dict[str, Any], source: str) -> list[Told]:
    """Take out of `settings` what the config has keys for. The rest goes to DeepSpeed."""
    for section, ours in (("optimizer", "optimizer"), ("scheduler", "schedule")):
        if section in settings:
            raise InputError(
                f"{source} has a section {section}. Move it to the config's {ours}, which all strategies share."
            )
    zero = settings.get("zero_optimization") or {}
    stage = zero.pop("stage", "auto")
    values = [
        ("train.strategy", "auto" if stage == "auto" else _strategy(stage), "zero_optimization.stage"),
        ("train.clip_grad_norm", settings.pop("gradient_clipping", "auto"), "gradient_clipping"),
        ("data.batch_size", settings.pop("train_batch_size", "auto"), "train_batch_size"),
        ("data.micro_batch_size", settings.pop(key := "train_micro_batch_size_per_gpu", "auto"), key),
    ]
    for name in (*_PRECISIONS, "torch_autocast"):
        if (section := settings.pop(name, {})).get("enabled") is True:
            values.append(("train.precision", _PRECISIONS.get(section.get("dtype", name), "fp16"), name))
    told = [Told(key, value, f"{theirs} in {source}") for key, value, theirs in values if value != "auto"]
    devices = [(zero.get(f"offload_{what}") or {}).get("device") for what in ("optimizer", "param")]
    return told + _offload(devices, f"the offload device in {source}")


def _offload(devices: list[str | None], by: str) -> list[Told]:
    if "nvme" in devices:
        raise InputError(f"{by} is nvme, which is not supported. Use cpu.")
    return [Told("train.offload", "all" if devices[1] == "cpu" else "optimizer", by)] if "cpu" in devices else []


def _strategy(stage: int) -> str:
    # Stage 0 is DDP, less the skipping of non-finite updates.
    return f"zero{stage}" if stage else "ddp"


def _enabled(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _number(variable: str) -> float | None:
    text = os.environ.get(variable, "none").lower()
    return None if text in ("none", "auto") else float(text)


def _launcher_flag(name: str) -> str | None:
    """The value of a flag on accelerate's own command line, which it does not pass on."""
    words = [part for word in psutil.Process(os.getppid()).cmdline() for part in word.split("=", 1)]
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    return next((value for flag, value in itertools.pairwise(words) if flag in spellings), None)
