"""accelerate's flags, which reach a process as environment variables, or not at all."""

import itertools
import os

import psutil

from runner.config.external.setting import ACCUMULATION, PRECISIONS, ExternalSetting, offload_settings, stage_setting
from runner.runtime.errors import InputError


def check_process_count() -> None:
    """Given several processes but no way to start them, accelerate starts one without a word."""
    if "WORLD_SIZE" in os.environ or not _is_launcher():
        return
    asked = _flag("num_processes")
    set_by_accelerate = "MASTER_ADDR" in os.environ and "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
    if set_by_accelerate or int(asked or 1) > 1:
        raise InputError(
            f"accelerate was asked for {asked or 'several'} processes, but started one. Add --multi_gpu, which works "
            "on CPUs too, and leave out --cpu. Or use `lockstep run CONFIG --processes N`."
        )


def uses_deepspeed() -> bool:
    """Whether accelerate was started with --use_deepspeed."""
    return _enabled("USE_DEEPSPEED")


def deepspeed_file() -> str | None:
    """The path of the DeepSpeed JSON that accelerate was given."""
    return _text("DEEPSPEED_CONFIG_FILE")


def settings() -> list[ExternalSetting]:
    """All that accelerate's flags and its config file ask for."""
    external = [*_precision(), *_compilation()]
    if _enabled("USE_CPU"):
        external.append(ExternalSetting("train.device", "cpu", "accelerate's --cpu"))
    if _enabled("USE_FSDP"):
        external.append(ExternalSetting("train.strategy", "fsdp", "accelerate's --use_fsdp"))
    if stage := _text("DEEPSPEED_ZERO_STAGE"):
        external.append(stage_setting(int(stage), f"accelerate's zero_stage {stage}"))
    if clip := float(_text("GRADIENT_CLIPPING") or 0):
        external.append(ExternalSetting("train.clip_grad_norm", clip, "accelerate's gradient_clipping"))
    if accumulation := _text("GRADIENT_ACCUMULATION_STEPS"):
        external.append(ExternalSetting(ACCUMULATION, int(accumulation), "accelerate's gradient_accumulation_steps"))
    devices = _text("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"), _text("DEEPSPEED_OFFLOAD_PARAM_DEVICE")
    return external + offload_settings(*devices, "accelerate's offload device")


def _precision() -> list[ExternalSetting]:
    precision = _text("MIXED_PRECISION") or "no"
    if precision not in ("no", *PRECISIONS):
        raise InputError(f"accelerate's --mixed_precision {precision} is not supported. Use no, bf16 or fp16.")
    # The variable also says "no" when nothing was asked for.
    if precision == "no" and not (_is_launcher() and _flag("mixed_precision") == "no"):
        return []
    return [
        ExternalSetting(
            "train.precision", PRECISIONS.get(precision, "fp32"), f"accelerate's mixed_precision {precision}"
        )
    ]


def _compilation() -> list[ExternalSetting]:
    compiler, mode = (_text("DYNAMO_BACKEND") or "no").lower(), _text("DYNAMO_MODE") or "default"
    if compiler == "no":
        return []
    if compiler != "inductor":
        raise InputError(f"accelerate's --dynamo_backend {compiler} is not supported. Use train.compile.")
    return [ExternalSetting("train.compile", True if mode == "default" else mode, "accelerate's dynamo_mode")]


def _is_launcher() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def _text(name: str) -> str | None:
    text = os.environ.get(f"ACCELERATE_{name}", "none")
    return None if text.lower() in ("none", "auto") else text


def _enabled(name: str) -> bool:
    return (_text(name) or "").lower() in ("true", "1")


def _flag(name: str) -> str | None:
    """The value of a flag on accelerate's own command line, which it does not pass on."""
    words = [part for word in psutil.Process(os.getppid()).cmdline() for part in word.split("=", 1)]
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    return next((value for flag, value in itertools.pairwise(words) if flag in spellings), None)
