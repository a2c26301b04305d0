"""Read accelerate's flags. Most reach a process as environment variables, and some only stand on its command line."""

import itertools
import os

import psutil

from runner.config.external.setting import ACCUMULATION, PRECISIONS, ExternalSetting, offload_settings, stage_setting
from runner.runtime.errors import InputError


def check_process_count() -> None:
    """Raise if accelerate was asked for several processes and started one.

    It does that without a word when it is given no way to start them.
    """
    if "WORLD_SIZE" in os.environ or not _started_by_accelerate():
        return
    asked = _command_line_flag("num_processes")
    # If the count came from accelerate's config file, the only trace is a MASTER_ADDR that accelerate itself has set.
    has_set_address = "MASTER_ADDR" in os.environ and "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
    if has_set_address or int(asked or 1) > 1:
        raise InputError(
            f"accelerate was asked for {asked or 'several'} processes, but started one. Add --multi_gpu, which works "
            "on CPUs too, and leave out --cpu. Or use `lockstep run CONFIG --processes N`."
        )


def uses_deepspeed() -> bool:
    """Return whether accelerate was started with --use_deepspeed."""
    return _is_enabled("USE_DEEPSPEED")


def deepspeed_file() -> str | None:
    """Return the path of the DeepSpeed JSON that accelerate was given, if any."""
    return _variable("DEEPSPEED_CONFIG_FILE")


def settings() -> list[ExternalSetting]:
    """Return all that accelerate's flags and its config file ask for."""
    found = _precision_settings() + _compile_settings()
    if _is_enabled("USE_CPU"):
        found.append(ExternalSetting("train.device", "cpu", "accelerate's --cpu"))
    if _is_enabled("USE_FSDP"):
        found.append(ExternalSetting("train.strategy", "fsdp", "accelerate's --use_fsdp"))

    stage = _variable("DEEPSPEED_ZERO_STAGE")
    if stage:
        found.append(stage_setting(int(stage), f"accelerate's zero_stage {stage}"))
    clip_norm = float(_variable("GRADIENT_CLIPPING") or 0)
    if clip_norm:
        found.append(ExternalSetting("train.clip_grad_norm", clip_norm, "accelerate's gradient_clipping"))
    accumulation = _variable("GRADIENT_ACCUMULATION_STEPS")
    if accumulation:
        found.append(ExternalSetting(ACCUMULATION, int(accumulation), "accelerate's gradient_accumulation_steps"))

    optimizer_device = _variable("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE")
    parameter_device = _variable("DEEPSPEED_OFFLOAD_PARAM_DEVICE")
    return found + offload_settings(optimizer_device, parameter_device, "accelerate's offload device")


def _precision_settings() -> list[ExternalSetting]:
    precision = _variable("MIXED_PRECISION") or "no"
    source = f"accelerate's mixed_precision {precision}"
    if precision in PRECISIONS:
        return [ExternalSetting("train.precision", PRECISIONS[precision], source)]
    if precision != "no":
        raise InputError(f"accelerate's --mixed_precision {precision} is not supported. Use no, bf16 or fp16.")
    # The variable also says "no" when nothing was asked for.
    if _started_by_accelerate() and _command_line_flag("mixed_precision") == "no":
        return [ExternalSetting("train.precision", "fp32", source)]
    return []


def _compile_settings() -> list[ExternalSetting]:
    backend = (_variable("DYNAMO_BACKEND") or "no").lower()
    if backend == "no":
        return []
    if backend != "inductor":
        raise InputError(f"accelerate's --dynamo_backend {backend} is not supported. Use train.compile.")
    mode = _variable("DYNAMO_MODE") or "default"
    value = True if mode == "default" else mode
    return [ExternalSetting("train.compile", value, "accelerate's dynamo_mode")]


def _started_by_accelerate() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def _variable(name: str) -> str | None:
    """Return the value of `ACCELERATE_<name>`, or None if it is not set or leaves the choice open."""
    value = os.environ.get(f"ACCELERATE_{name}")
    if value is None or value.lower() in ("none", "auto"):
        return None
    return value


def _is_enabled(name: str) -> bool:
    value = _variable(name)
    return value is not None and value.lower() in ("true", "1")


def _command_line_flag(name: str) -> str | None:
    """Return the value of a flag on accelerate's own command line, which accelerate does not pass on."""
    words = []
    for word in psutil.Process(os.getppid()).cmdline():
        words += word.split("=", 1)
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    for flag, value in itertools.pairwise(words):
        if flag in spellings:
            return value
    return None
