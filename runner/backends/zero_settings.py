"""What DeepSpeed is told: that it trains in fp32, and does not clip.

Autocast, loss scaling and clipping are the same code as under the other strategies, because DeepSpeed's own would
change the arithmetic.
"""

import copy
from typing import Any

import torch
from torch import nn

from runner.config.schema import TrainSection
from runner.launch_settings.told import OFFLOAD_SECTIONS

# In elements. DeepSpeed's own buckets are 2 GB each, and its stage 3 keeps a billion parameters gathered.
_BUCKET = 2**23
_KEPT = 100_000  # stage 3 keeps a parameter of up to this many elements gathered, as it does by default


def engine_settings(train: TrainSection, device: torch.device, task: nn.Module) -> dict[str, Any]:
    assert not isinstance(train.deepspeed, str)
    own = _without_auto(copy.deepcopy(train.deepspeed or {}))
    zero: dict[str, Any] = {"stage": int(train.strategy[-1]), "reduce_bucket_size": _BUCKET, "overlap_comm": True}
    if train.strategy == "zero3":
        zero |= _gather_limits(task) | {"sub_group_size": _BUCKET}
        # Its own linear function would round differently under autocast, where `casts_not_saved` does the same job.
        zero["memory_efficient_linear"] = train.precision in ("fp32", "tf32")
    zero |= own.get("zero_optimization") or {}
    for section in OFFLOAD_SECTIONS[train.offload]:
        zero[section] = {"device": "cpu", "pin_memory": device.type == "cuda"} | (zero.get(section) or {})
    return own | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the loop owns the accumulation window
        "gradient_accumulation_steps": 2,  # at 1, an offloaded gradient is overwritten, not added to
        "gradient_clipping": 0,  # DeepSpeed clips at 1.0 unless told 0
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _gather_limits(task: nn.Module) -> dict[str, int]:
    """Stage 3 prefetches only what its limit leaves beside the weights in use, and the small ones that it keeps."""
    largest = max(sum(each.numel() for each in module.parameters(recurse=False)) for module in task.modules())
    kept = sum(each.numel() for each in task.parameters() if each.numel() <= _KEPT)
    return {
        "stage3_param_persistence_threshold": _KEPT,
        "stage3_prefetch_bucket_size": _BUCKET,
        "stage3_max_live_parameters": kept + largest + 2 * _BUCKET,
        "stage3_max_reuse_distance": _BUCKET,
    }


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
