"""A setting from outside the config, and the translations that accelerate's and DeepSpeed's have in common."""

from typing import Any, NamedTuple

from runner.errors import InputError

PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
OFFLOAD_SECTIONS = {"none": (), "optimizer": ("offload_optimizer",), "all": ("offload_optimizer", "offload_param")}
PASSES = "passes"  # per step and process. No key holds it: it follows from the batch sizes


class Told(NamedTuple):
    key: str
    value: Any
    by: str


def told_stage(stage: int, by: str) -> Told:
    # Stage 0 is DDP, less the skipping of non-finite updates.
    return Told("train.strategy", f"zero{stage}" if stage else "ddp", by)


def told_offload(optimizer_device: str | None, parameter_device: str | None, by: str) -> list[Told]:
    for device in (optimizer_device, parameter_device):
        if device not in (None, "auto", "none", "cpu"):
            raise InputError(f"{by} cannot be {device!r}. Only cpu and none are supported.")
    if parameter_device == "cpu":
        return [Told("train.offload", "all", by)]
    return [Told("train.offload", "optimizer", by)] if optimizer_device == "cpu" else []
