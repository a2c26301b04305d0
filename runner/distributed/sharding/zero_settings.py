"""The config that DeepSpeed is given.

DeepSpeed is told that it trains in fp32 and does not clip. Autocast, loss scaling and clipping are the same code as
under the other strategies, because DeepSpeed's own would change the arithmetic.
"""

import copy
from typing import Any

import torch
from torch import nn

from runner.config.external.setting import OFFLOAD_SECTIONS
from runner.config.schema import TrainSection
from runner.runtime import console

# In elements. DeepSpeed's own buckets are 2 GB each, and its stage 3 keeps a billion parameters gathered.
_BUCKET = 2**23
_KEPT = 100_000  # stage 3 keeps a parameter of up to this many elements gathered, as it does by default
_USED_IF_EXACT = ("stage", "allgather_partitions", "allgather_bucket_size")


def engine_settings(train: TrainSection, device: torch.device, task: nn.Module) -> dict[str, Any]:
    """Return Lockstep's defaults, overlaid with the user's JSON, and then with what must not be changed."""
    assert not isinstance(train.deepspeed, str)
    users = _without_auto(copy.deepcopy(train.deepspeed or {}))
    users_zero = users.get("zero_optimization") or {}
    zero: dict[str, Any] = {"stage": int(train.strategy[-1])}
    if train.exact:
        zero |= _without_gradient_settings(users_zero)
    else:
        zero |= _defaults(train, task) | users_zero
    for section in OFFLOAD_SECTIONS[train.offload]:
        zero[section] = {"device": "cpu", "pin_memory": device.type == "cuda"} | (zero.get(section) or {})
    return users | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the engine owns the accumulation window
        "gradient_accumulation_steps": 2,  # at 1, an offloaded gradient is overwritten, not added to
        "gradient_clipping": 0,  # DeepSpeed clips at 1.0 unless told 0
        "timers": {"throughput": {"enabled": False}},  # nothing reads it, and it waits for the GPU in every pass
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _defaults(train: TrainSection, task: nn.Module) -> dict[str, Any]:
    sizes = [parameter.numel() for parameter in task.parameters()]
    defaults = {"overlap_comm": True, "reduce_bucket_size": min(_BUCKET, sum(sizes))}
    if train.strategy != "zero3":
        return defaults
    largest_module = max(
        sum(parameter.numel() for parameter in module.parameters(recurse=False)) for module in task.modules()
    )
    kept = sum(size for size in sizes if size <= _KEPT)
    return defaults | {
        "stage3_param_persistence_threshold": _KEPT,
        "stage3_prefetch_bucket_size": _BUCKET,
        # Stage 3 prefetches only what this limit leaves beside the weights in use, and the small ones that it keeps.
        "stage3_max_live_parameters": kept + largest_module + 2 * _BUCKET,
        "stage3_max_reuse_distance": _BUCKET,
        "sub_group_size": _BUCKET,
        # Its own linear function would round differently under autocast, where `casts_not_saved` does the same job.
        "memory_efficient_linear": train.precision in ("fp32", "tf32"),
    }


def _without_gradient_settings(zero: dict[str, Any]) -> dict[str, Any]:
    unused = [key for key in zero if key not in _USED_IF_EXACT]
    if unused:
        console.warn(f"train.exact moves the gradients itself, so DeepSpeed's {', '.join(unused)} will do nothing.")
    return {key: value for key, value in zero.items() if key in _USED_IF_EXACT}


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value)
        elif value != "auto":
            kept[key] = value
    return kept
