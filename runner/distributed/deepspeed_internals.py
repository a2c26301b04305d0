"""Every use of a name that DeepSpeed does not document. pyproject.toml bounds its version for this file."""

import logging
import os
import sys
import warnings
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.document import dotted
from runner.runtime.errors import require, suggest


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed, set up for this device and made quiet."""
    os.environ.setdefault("LOCAL_RANK", "0")
    if "deepspeed" not in sys.modules:
        os.environ.setdefault("DS_ACCELERATOR", device.type)
    deepspeed = require("deepspeed", "ZeRO", "'deepspeed>=0.20.3,<0.21'")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # its calls, not the user's
    # On a CPU it would compile this at start-up, and a killed build leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def rejected(settings: dict[str, Any], device: torch.device) -> list[str]:
    """What DeepSpeed's own parser has against these settings, each with a way out."""
    deepspeed = import_deepspeed(device)
    try:
        deepspeed.DeepSpeedConfig(settings)
    except ValidationError as error:
        zero = deepspeed.runtime.zero.config.DeepSpeedZeroConfig
        keys = [field.alias or name for name, field in zero.model_fields.items()]
        found = []
        for item in error.errors():
            # Each section has its own model, whose errors do not say which section that is.
            holders = [
                name for name, each in settings.items() if isinstance(each, dict) and each.keys() & item["loc"][:1]
            ]
            path = (*holders, *item["loc"]) if len(holders) == 1 else item["loc"]
            if item["type"] != "extra_forbidden":
                found.append(f"{dotted(path) or error.title}: {item['msg']}. Correct it.")
            elif path[:-1] == ("zero_optimization",):
                found.append(f"the key {dotted(path)}. {suggest(str(path[-1]), keys)}")
            else:
                found.append(f"the key {dotted(path)}. Correct or remove it.")
        return found
    except Exception as error:  # its older sections are checked with assertions, or not at all
        return [f"a setting: {str(error).rstrip('.')}. Correct or remove it."]
    return []


def keep_optimizer(engine: Any, optimizer: Optimizer) -> None:
    """The engine swaps an Adagrad for a new one, which would be stepped without clipping and never saved."""
    optimizer.state, engine.optimizer.optimizer = engine.optimizer.optimizer.state, optimizer


def gradient_norm(engine: Any) -> Tensor:
    """The global norm, from inside the engine's step. `get_global_grad_norm` has it only afterwards."""
    return torch.as_tensor(engine.optimizer._global_grad_norm, dtype=torch.float32)


def shard(parameter: nn.Parameter) -> Tensor:
    """This process's part under stage 3, padded so that all parts have one size."""
    return parameter.ds_tensor.data  # type: ignore[attr-defined, no-any-return]


def gather_in(dtype: torch.dtype, parameter: Any) -> None:
    """Have stage 3 send this parameter in 16 bits. The module still gets it as fp32, and its gradient is summed so."""
    if parameter.ds_persist:  # a small one, which is gathered once after each step
        return
    parameter.comm_dtype, all_gather = dtype, parameter.all_gather

    def rounded(*args: Any, **kwargs: Any) -> None:
        """The first use of a weight outside its own module gathers it in fp32. A resume must not change its value."""
        all_gather(*args, **kwargs)
        if torch.is_autocast_enabled(parameter.device.type):
            parameter.data.copy_(parameter.data.to(dtype))

    parameter.all_gather = rounded


def release_gathered(engine: Any) -> None:
    """Drop stage 3's whole copies of weights. The engine's own method also runs a full garbage collection."""
    engine.optimizer.empty_partition_cache()


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    """The shape that a parameter had before stage 3 sharded it."""
    return getattr(parameter, "ds_shape", parameter.shape)


def flat_parameters(engine: Any, optimizer: Optimizer) -> list[Tensor]:
    """The slices that the optimizer really steps."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [flat for group in optimizer.param_groups for flat in group["params"]]


def link_optimizer_state(engine: Any) -> None:
    """Stages 1 and 2 link state to parameters after the first group's first step, and so miss the other groups."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._relink_hp_params_optimizer_state()
