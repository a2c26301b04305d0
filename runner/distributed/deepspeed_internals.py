"""Every use of a name that DeepSpeed does not document. pyproject.toml bounds its version for this file."""

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.document import dotted
from runner.runtime import environment
from runner.runtime.errors import require, suggest

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "reduce")  # how their names begin


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed, set up for this device and made quiet."""
    with environment.default("DS_ACCELERATOR", device.type):  # read once, by the first import
        deepspeed = require("deepspeed", "ZeRO", "'deepspeed>=0.20.3,<0.21'")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # its calls, not the user's
    # On a CPU it would compile this at start-up, and a killed build leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def forget_process_group() -> None:
    """DeepSpeed keeps the process group that it first saw, also after that has been closed."""
    if "deepspeed.utils.groups" in sys.modules:
        vars(sys.modules["deepspeed.utils.groups"])["_WORLD_GROUP"] = None
        vars(sys.modules["deepspeed.comm.comm"])["cdb"] = None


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


def gather_after_queued_work(engine: Any) -> None:
    """Stage 3 gathers on a stream of its own, which does not wait for weights that were written outside its step."""
    stream = _coordinator(engine)._PartitionedParameterCoordinator__allgather_stream
    stream.wait_stream(torch.cuda.current_stream())


def _coordinator(engine: Any) -> Any:
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()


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


def places(engine: Any, optimizer: Optimizer, names: Mapping[Any, str]) -> dict[Tensor, dict[str, slice]]:
    """For each flat slice, where this process's part of each of its parameters lies in it."""
    zero, is_stage_3 = engine.optimizer, engine.zero_optimization_stage() == 3

    def place(parameter: Any) -> slice:
        if is_stage_3:
            _, start, size = zero.grad_position[zero.get_param_id(parameter)]
            return slice(start, start + size)
        if parameter._hp_mapping is None:
            return slice(0, 0)
        address = parameter._hp_mapping.get_hp_fragment_address()
        return slice(address.start, address.start + address.numel)

    groups = zip(flat_parameters(engine, optimizer), zero.fp16_groups if is_stage_3 else zero.bit16_groups, strict=True)
    return {flat: {names[each]: place(each) for each in group if each in names} for flat, group in groups}


def share_weights(engine: Any) -> None:
    """Have stages 1 and 2 bring the stepped flat slices into every process's weights."""
    engine.optimizer.update_lp_params()


def ignore_gradients(engine: Any) -> None:
    """Stop stages 1 and 2 from taking gradients as they come."""
    while engine.optimizer._grad_acc_hooks:
        engine.optimizer._grad_acc_hooks.pop().remove()


def take_over_gradients(engine: Any, before_last_bucket: Callable[[], None]) -> Callable[[nn.Parameter], None]:
    """Returns the function that gives stages 1 and 2 a parameter's gradient. They take none otherwise."""
    zero, finish = engine.optimizer, engine.allreduce_gradients
    ignore_gradients(engine)
    engine.allreduce_gradients = _preceded(finish, before_last_bucket)
    groups = {parameter: index for index, group in enumerate(zero.bit16_groups) for parameter in group}
    return lambda parameter: zero.process_gradients(parameter, groups[parameter])


def end_passes_without_waiting(engine: Any) -> None:
    """After each backward pass, DeepSpeed has the host wait for the reductions. Have the compute stream wait instead.

    That is enough only if the gradients stay on the GPU.
    """
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        waiter = stream = zero.reduce_and_partition_stream
    else:
        waiter = sys.modules["deepspeed"].get_accelerator()
        stream = zero.reduction_stream
    epilogue = zero.independent_gradient_partition_epilogue

    def epilogue_without_waiting() -> None:
        waiter.synchronize = lambda: torch.cuda.current_stream().wait_stream(stream)
        try:
            epilogue()
        finally:
            del waiter.synchronize

    zero.independent_gradient_partition_epilogue = epilogue_without_waiting


def reduce_again(engine: Any) -> None:
    """Have stages 1 and 2 add another round of gradients to those of the last backward pass."""
    engine.allreduce_gradients()


def reduce_bucket(engine: Any) -> None:
    """Have stage 3 reduce the gradients that wait in its bucket."""
    for dtype in engine.optimizer.ipg_buckets:
        engine.optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)


@contextmanager
def collectives_through(engine: Any, call: Callable[..., Any], note: Callable[[Any], None]) -> Iterator[None]:
    """Within it, stage 3 makes each collective by way of `call`, and first tells `note` the parameters it is for.

    `note` also gets each module that is recorded for prefetching, since the processes' records must be the same.
    """

    def note_all(parameters: Any, *_: Any, **__: Any) -> None:
        for parameter in sorted(parameters, key=lambda each: each.ds_id):  # they come in a set's order
            note(parameter)

    for each in engine.module.parameters():
        each.all_gather_coalesced = _preceded(each.all_gather_coalesced, note_all)
        each.all_gather = _preceded(each.all_gather, lambda *_, own=each, **__: note(own))
    coordinator = _coordinator(engine)
    coordinator.record_module = _preceded(coordinator.record_module, note)
    if hasattr(engine.optimizer, "_add_grad_to_ipg_bucket"):
        engine.optimizer._add_grad_to_ipg_bucket = _preceded(engine.optimizer._add_grad_to_ipg_bucket, note)
    backend = sys.modules["deepspeed.comm.comm"].cdb
    names = [
        name for name in dir(backend) if name.startswith(_COLLECTIVES) and inspect.ismethod(getattr(backend, name))
    ]
    vars(backend).update({name: partial(call, getattr(backend, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(backend)[name]


def _preceded(function: Callable[..., Any], first: Callable[..., None]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return function(*args, **kwargs)

    return both
