"""Every use of a name that DeepSpeed does not document. pyproject.toml bounds its version for this file.

Here an `engine` is DeepSpeed's own, which `deepspeed.initialize` returns.
"""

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
    """Import and return DeepSpeed, set up for this device and made quiet."""
    with environment.default("DS_ACCELERATOR", device.type):  # read once, by the first import
        deepspeed = require("deepspeed", "ZeRO", "'deepspeed>=0.20.3,<0.21'")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # its calls, not the user's
    # On a CPU it would compile this at start-up, and a killed build leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def forget_process_group() -> None:
    """Have DeepSpeed forget the process group that it first saw, which it keeps also after that has been closed."""
    if "deepspeed.utils.groups" in sys.modules:
        vars(sys.modules["deepspeed.utils.groups"])["_WORLD_GROUP"] = None
        vars(sys.modules["deepspeed.comm.comm"])["cdb"] = None


def rejected(settings: dict[str, Any], device: torch.device) -> list[str]:
    """Return what DeepSpeed's own parser has against these settings, each objection with a way out."""
    deepspeed = import_deepspeed(device)
    try:
        deepspeed.DeepSpeedConfig(settings)
    except ValidationError as error:
        zero_fields = deepspeed.runtime.zero.config.DeepSpeedZeroConfig.model_fields
        zero_keys = [field.alias or name for name, field in zero_fields.items()]
        objections = []
        for fault in error.errors():
            path = _path_in(settings, fault["loc"])
            if fault["type"] != "extra_forbidden":
                objections.append(f"{dotted(path) or error.title}: {fault['msg']}. Correct it.")
            elif path[:-1] == ("zero_optimization",):
                objections.append(f"the key {dotted(path)}. {suggest(str(path[-1]), zero_keys)}")
            else:
                objections.append(f"the key {dotted(path)}. Correct or remove it.")
        return objections
    except Exception as error:  # its older sections are checked with assertions, or not at all
        return [f"a setting: {str(error).rstrip('.')}. Correct or remove it."]
    return []


def _path_in(settings: dict[str, Any], location: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Return an error's location with the name of its section in front, if only one section has such a key.

    Each section has its own model, whose errors do not say which section that is.
    """
    if not location:
        return location
    sections = [name for name, section in settings.items() if isinstance(section, dict) and location[0] in section]
    if len(sections) == 1:
        return (sections[0], *location)
    return location


def keep_optimizer(engine: Any, optimizer: Optimizer) -> None:
    """Have DeepSpeed's engine step this very optimizer.

    It swaps an Adagrad for a new one, which would be stepped without clipping and never saved.
    """
    optimizer.state = engine.optimizer.optimizer.state
    engine.optimizer.optimizer = optimizer


def gradient_norm(engine: Any) -> Tensor:
    """Return the global norm, from inside the engine's step. `get_global_grad_norm` has it only afterwards."""
    return torch.as_tensor(engine.optimizer._global_grad_norm, dtype=torch.float32)


def shard(parameter: nn.Parameter) -> Tensor:
    """Return this process's part of a parameter under stage 3, padded so that all parts have one size."""
    return parameter.ds_tensor.data  # type: ignore[attr-defined, no-any-return]


def gather_in(dtype: torch.dtype, parameter: Any) -> None:
    """Have stage 3 send this parameter in 16 bits. The module still gets it as fp32, and its gradient is summed so."""
    if parameter.ds_persist:  # a small one, which is gathered once after each step
        return
    parameter.comm_dtype = dtype
    all_gather = parameter.all_gather

    # The first use of a weight outside its own module gathers it in fp32. A resume must not change its value.
    def gather_and_round(*args: Any, **kwargs: Any) -> None:
        all_gather(*args, **kwargs)
        if torch.is_autocast_enabled(parameter.device.type):
            parameter.data.copy_(parameter.data.to(dtype))

    parameter.all_gather = gather_and_round


def gather_after_queued_work(engine: Any) -> None:
    """Have stage 3's next gathers wait for the work that is queued on the GPU.

    It gathers on a stream of its own, which does not wait for weights that were written outside its step.
    """
    stream = _coordinator(engine)._PartitionedParameterCoordinator__allgather_stream
    stream.wait_stream(torch.cuda.current_stream())


def _coordinator(engine: Any) -> Any:
    """Return the object that gathers and releases parameters under stage 3."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    return offload.get_param_coordinator()


def release_gathered(engine: Any) -> None:
    """Drop stage 3's whole copies of weights. The engine's own method also runs a full garbage collection."""
    engine.optimizer.empty_partition_cache()


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    """Return the shape that a parameter had before stage 3 sharded it."""
    return getattr(parameter, "ds_shape", parameter.shape)


def flat_parameters(engine: Any, optimizer: Optimizer) -> list[Tensor]:
    """Return the flat slices that the optimizer really steps."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [flat for group in optimizer.param_groups for flat in group["params"]]


def places(engine: Any, optimizer: Optimizer, names: Mapping[Any, str]) -> dict[Tensor, dict[str, slice]]:
    """Return, for each flat slice, where this process's part of each parameter in `names` lies in it."""
    zero = engine.optimizer
    is_stage_3 = engine.zero_optimization_stage() == 3

    def place_of(parameter: Any) -> slice:
        if is_stage_3:
            _, start, size = zero.grad_position[zero.get_param_id(parameter)]
            return slice(start, start + size)
        if parameter._hp_mapping is None:  # this process has no part of it
            return slice(0, 0)
        address = parameter._hp_mapping.get_hp_fragment_address()
        return slice(address.start, address.start + address.numel)

    groups = zero.fp16_groups if is_stage_3 else zero.bit16_groups
    by_flat = {}
    for flat, group in zip(flat_parameters(engine, optimizer), groups, strict=True):
        by_flat[flat] = {names[parameter]: place_of(parameter) for parameter in group if parameter in names}
    return by_flat


def share_weights(engine: Any) -> None:
    """Have stages 1 and 2 bring the stepped flat slices into every process's weights."""
    engine.optimizer.update_lp_params()


def ignore_gradients(engine: Any) -> None:
    """Stop stages 1 and 2 from taking gradients as they come."""
    while engine.optimizer._grad_acc_hooks:
        engine.optimizer._grad_acc_hooks.pop().remove()


def take_over_gradients(engine: Any, before_last_bucket: Callable[[], None]) -> Callable[[nn.Parameter], None]:
    """Return the function that gives stages 1 and 2 a parameter's gradient. From here on they take none otherwise.

    `before_last_bucket` is called at the end of each backward pass, before what is left is reduced.
    """
    zero = engine.optimizer
    ignore_gradients(engine)
    engine.allreduce_gradients = _preceded(engine.allreduce_gradients, before_last_bucket)
    group_indices = {}
    for index, group in enumerate(zero.bit16_groups):
        for parameter in group:
            group_indices[parameter] = index

    def hand_on(parameter: nn.Parameter) -> None:
        zero.process_gradients(parameter, group_indices[parameter])

    return hand_on


def end_passes_without_waiting(engine: Any) -> None:
    """Have the compute stream wait for the reductions after each backward pass, where DeepSpeed has the host wait.

    That is enough only if the gradients stay on the GPU.
    """
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        stream = zero.reduce_and_partition_stream
        waiter = stream  # the object whose `synchronize` the epilogue calls
    else:
        stream = zero.reduction_stream
        waiter = sys.modules["deepspeed"].get_accelerator()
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
    """Have stage 3 make each collective of a `with` block by way of `call`.

    Args:
        engine: DeepSpeed's.
        call: Is given the collective and its arguments, and must make it.
        note: Is given each parameter that a collective is for, before that. It also gets each module that is recorded
            for prefetching, since the processes' records must be the same.
    """

    def note_all(parameters: Any, *_: Any, **__: Any) -> None:
        for parameter in sorted(parameters, key=lambda parameter: parameter.ds_id):  # they come in a set's order
            note(parameter)

    def note_one(parameter: Any, /, *_: Any, **__: Any) -> None:
        note(parameter)

    for parameter in engine.module.parameters():
        parameter.all_gather_coalesced = _preceded(parameter.all_gather_coalesced, note_all)
        parameter.all_gather = _preceded(parameter.all_gather, partial(note_one, parameter))
    coordinator = _coordinator(engine)
    coordinator.record_module = _preceded(coordinator.record_module, note)
    zero = engine.optimizer
    if hasattr(zero, "_add_grad_to_ipg_bucket"):
        zero._add_grad_to_ipg_bucket = _preceded(zero._add_grad_to_ipg_bucket, note)
    with _backend_through(call):
        yield


@contextmanager
def _backend_through(call: Callable[..., Any]) -> Iterator[None]:
    """Have DeepSpeed's backend, which serves the whole process, make its collectives by way of `call`.

    A handler may start a second engine within a run. Its `call` then takes the place of the first until its block ends.
    """
    backend = sys.modules["deepspeed.comm.comm"].cdb
    attributes = vars(backend)
    names = [name for name in dir(backend) if name.startswith(_COLLECTIVES)]
    outer = {}
    for name in names:
        if isinstance(attributes.get(name), partial):
            outer[name] = attributes.pop(name)
    routed = {}
    for name in names:
        collective = getattr(backend, name)
        if inspect.ismethod(collective):
            routed[name] = partial(call, collective)

    attributes.update(routed)
    try:
        yield
    finally:
        for name in routed:
            del attributes[name]
        attributes.update(outer)


def _preceded(function: Callable[..., Any], first: Callable[..., None]) -> Callable[..., Any]:
    """Return a function that calls `first` and then `function`, both with the same arguments."""

    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return function(*args, **kwargs)

    return both
