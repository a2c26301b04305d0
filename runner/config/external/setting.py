"""A setting from outside the config, and the translations that accelerate's and DeepSpeed's have in common."""

from typing import Any, NamedTuple

from runner.runtime.errors import InputError

PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
OFFLOAD_SECTIONS = {"none": (), "optimizer": ("offload_optimizer",), "all": ("offload_optimizer", "offload_param")}
ACCUMULATION = "accumulation"  # micro-batches per step and process. No key holds it: it follows from the batch sizes


class ExternalSetting(NamedTuple):
    """A value for a config key, and where it came from."""

    key: str
    value: Any
    source: str


def stage_setting(stage: int, source: str) -> ExternalSetting:
    """The strategy that a ZeRO stage stands for."""
    # Stage 0 is DDP, less the skipping of non-finite updates.
    return ExternalSetting("train.strategy", f"zero{stage}" if stage else "ddp", source)


def offload_settings(optimizer_device: str | None, parameter_device: str | None, source: str) -> list[ExternalSetting]:
    """The `train.offload` that DeepSpeed's two offload devices stand for, if any."""
    for device in (optimizer_device, parameter_device):
        if device not in (None, "auto", "none", "cpu"):
            raise InputError(f"{source} cannot be {device!r}. Only cpu and none are supported.")
    if parameter_device == "cpu":
        return [ExternalSetting("train.offload", "all", source)]
    return [ExternalSetting("train.offload", "optimizer", source)] if optimizer_device == "cpu" else []
