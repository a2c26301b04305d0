"""A setting from outside the config, and the translations that accelerate's and DeepSpeed's have in common."""

from typing import Any, NamedTuple

from runner.runtime.errors import InputError

PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
# The sections of a DeepSpeed JSON that each value of `train.offload` turns on.
OFFLOAD_SECTIONS = {"none": (), "optimizer": ("offload_optimizer",), "all": ("offload_optimizer", "offload_param")}
# The micro-batches per step and process. The config has no key for that, since it follows from the batch sizes.
ACCUMULATION = "accumulation"


class ExternalSetting(NamedTuple):
    """A value for a config key, and where it came from."""

    key: str
    value: Any
    source: str


def stage_setting(stage: int, source: str) -> ExternalSetting:
    """Return the `train.strategy` that a ZeRO stage stands for."""
    if stage == 0:  # it does what DDP does, but would not skip non-finite updates
        return ExternalSetting("train.strategy", "ddp", source)
    return ExternalSetting("train.strategy", f"zero{stage}", source)


def offload_settings(optimizer_device: str | None, parameter_device: str | None, source: str) -> list[ExternalSetting]:
    """Return the `train.offload` that DeepSpeed's two offload devices stand for, if any."""
    for device in (optimizer_device, parameter_device):
        if device not in (None, "auto", "none", "cpu"):
            raise InputError(f"{source} cannot be {device!r}. Only cpu and none are supported.")
    if parameter_device == "cpu":
        return [ExternalSetting("train.offload", "all", source)]
    if optimizer_device == "cpu":
        return [ExternalSetting("train.offload", "optimizer", source)]
    return []
