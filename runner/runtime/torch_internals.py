"""Every use of a name that torch does not document. pyproject.toml bounds torch's version for this file.

Nothing here replaces a method of one of torch's classes: `FsdpGroup` changes only the object that it is given. Four
functions change the whole process, since torch has no narrower way:

- `kernels_replaced`, `more_recompiles` and `recompiles_or_failure` undo their change at the end of a `with` block,
  and may be nested.
- `join_fake_group` sets the default process group, and torch refuses it while there is one.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Base classes.
BatchNorm = _BatchNorm
DispatchMode = TorchDispatchMode

# A context in which no `TorchFunctionMode` sees a call.
without_function_modes = torch._C.DisableTorchFunction

# Operations that use one kernel for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_

# The product of some rows with one of a stack of matrices each, as a mixture's experts make it.
grouped_mm = torch._grouped_mm


def end_workers(batches: Any) -> None:
    """Ask the workers of a DataLoader's iterator to end. Deleting it is not enough while a traceback holds it."""
    batches._shutdown_workers()


# Operators and their kernels.


def fused_adam_kernel(decoupled_weight_decay: bool) -> Callable[..., None]:
    """Return the kernel that a fused `AdamW` or `Adam` calls in its `step`."""
    if decoupled_weight_decay:
        return torch._fused_adamw_
    return torch._fused_adam_


def operator_named(name: str) -> Any:
    """Return one overload of an aten operator, such as `sum` or `sum.dim_IntList`."""
    operator_name, _, overload_name = name.partition(".")
    overloads = getattr(torch.ops.aten, operator_name)
    return getattr(overloads, overload_name or "default")


def signature_of(operator: Any) -> tuple[list[str], bool]:
    """Return the names of an operator's arguments, and whether the operator returns anything."""
    schema = operator._schema
    return [argument.name for argument in schema.arguments], bool(schema.returns)


def writes_first_argument(operator: Any) -> bool:
    """Return whether an operator changes its first argument in place."""
    arguments = getattr(getattr(operator, "_schema", None), "arguments", None)
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """Return torch's formula for an operator's FLOPs. It takes the arguments, and the result as `out_val`."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator)


@contextmanager
def kernels_replaced(dispatch_key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace the kernels of aten operators in the whole process, within a `with` block.

    When blocks are nested the innermost kernel is used, and the one before it comes back at that block's end.

    Args:
        dispatch_key: The key under which they are replaced, such as `CUDA` or `AutocastCPU`.
        kernels: The functions that torch is to call, by the operators' names.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                library.impl(name, kernel, dispatch_key, allow_override=True)
        yield


# Tensors, modules and optimizers.


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or the tensor itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a count that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def share_gradient_hooks(source: Tensor, target: Tensor, after_accumulation: bool = False) -> None:
    """Make `target` call the gradient hooks of `source`.

    Those are the hooks of `register_hook`, or with `after_accumulation` those of `register_post_accumulate_grad_hook`.
    """
    attribute = "_post_accumulate_grad_hooks" if after_accumulation else "_backward_hooks"
    hooks = getattr(source, attribute)
    if hooks and hooks is not getattr(target, attribute):
        setattr(target, attribute, hooks)


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the dicts in which a module holds its own parameters, buffers and children, in torch's order."""
    return module._parameters, module._buffers, module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that are not in its `state_dict`. It is the live set, and no copy."""
    return module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    """Return whether a module has a hook of its own for its forward or its backward pass."""
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has a hook to call before or after its `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def last_phase_of(sequential: Any) -> tuple[int, Any]:
    """Return the count at which a `SequentialLR` hands over to its last scheduler, and that scheduler."""
    return max(sequential._milestones, default=0), sequential._schedulers[-1]


# The autograd graph.


def in_func_transform() -> bool:
    """Return whether the caller runs within `vmap` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def will_run(node: Any) -> bool:
    """Return whether the backward pass that is under way reaches this node of the autograd graph."""
    return torch._C._will_engine_execute_node(node)


def is_compiled_node(node: Any) -> bool:
    """Return whether a node of the autograd graph is the backward pass of compiled code."""
    return bool(node.name() == "CompiledFunctionBackward")


def is_split_node(node: Any) -> bool:
    """Return whether a node of the autograd graph is where a tensor became a `DTensor`, or went to other processes."""
    return node.name() in ("_FromTorchTensorBackward", "_AllToAllBackward")


def weight_uses(loss: Tensor, stops_at: Callable[[Any], bool] | None = None) -> Iterator[tuple[nn.Parameter, Any]]:
    """Yield each use of a trainable weight on the way to `loss`, with its node. The search `stops_at` some nodes."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if stops_at and stops_at(node):
            continue
        for source, _ in node.next_functions:
            weight = getattr(source, "variable", None)
            if isinstance(weight, nn.Parameter):
                yield weight, node
            elif source is not None and source not in seen:
                seen.add(source)
                pending.append(source)


# torch.compile.


def plain_name(name: str) -> str:
    """Return a parameter's name without what `torch.compile` puts into it."""
    return name.replace("_orig_mod.", "")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether a module is the wrapper that `torch.compile` puts around another."""
    return "_orig_mod" in module._modules


def import_compiler() -> None:
    """Import torch's compiler, which the first optimizer would otherwise import later."""
    import torch._dynamo  # noqa: F401


def compile_options(mode: str) -> dict[str, Any]:
    """Return the inductor options that one of `torch.compile`'s modes stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


@contextmanager
def more_recompiles(factor: int) -> Iterator[None]:
    """Let a function be compiled `factor` times as often before it is left to run eagerly, within a `with` block."""
    limit = torch._dynamo.config.recompile_limit
    with torch._dynamo.config.patch(recompile_limit=limit * factor):
        yield


@contextmanager
def recompiles_or_failure(limit: int) -> Iterator[None]:
    """Make a function raise after `limit` compilations, in place of running eagerly, within a `with` block."""
    with torch._dynamo.config.patch(
        recompile_limit=limit,
        accumulated_recompile_limit=16 * limit,
        fail_on_recompile_limit_hit=True,
    ):
        yield


# Fake tensors and processes, for `lockstep plan`.


def fake_tensors() -> Any:
    """Return a mode whose new tensors have a shape, a type and a device, but no values. They mix with real tensors."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(value: Any) -> bool:
    """Return whether a value is a fake tensor."""
    return isinstance(value, torch._subclasses.FakeTensor)


def in_fake_mode() -> bool:
    """Return whether new tensors are fake."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def join_fake_group(processes: int) -> None:
    """Become rank zero of a process group whose other members do not exist, and whose collectives do nothing.

    The caller ends it with `destroy_process_group`.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)


# DDP and FSDP.


def without_buffer_broadcast() -> dict[str, Any]:
    """Return the keyword argument that makes DDP leave the buffers alone. It was renamed after torch 2.11."""
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        return {"forward_sync_buffers": False}
    return {"broadcast_buffers": False}


def remove_ddp_hooks(ddp: DistributedDataParallel) -> None:
    """Remove DDP's hooks from the parameters at once. DDP itself does that only when it is garbage collected."""
    ddp._remove_autograd_hooks()


class FsdpGroup:
    """The parameters that FSDP gathers and reduces together, and the two collectives that it makes for them.

    Args:
        group: FSDP's own `FSDPParamGroup`.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._reduce = group.post_backward  # FSDP's own method, which `watch` wraps
        self._open_calls: set[object] = set()  # forward calls whose backward pass has not ended yet

    @classmethod
    def of(cls, unit: Any) -> list["FsdpGroup"]:
        """Return the groups of a module that `fully_shard` was applied to."""
        state = unit._get_fsdp_state()
        # Some versions of torch have one group for a module, and others have several.
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        return [cls(group) for group in groups if group]

    def parameters(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Return each parameter as a pair of its sharded and its gathered form. It must have been gathered once."""
        return [(parameter.sharded_param, parameter._unsharded_param) for parameter in self._group.fsdp_params]

    def watch(
        self, before_gather: Callable[[], None], before_free: Callable[[], None], before_reduce: Callable[[], None]
    ) -> None:
        """Have FSDP call these functions before it gathers the parameters, frees them, and reduces their gradients.

        `before_reduce` is also called where there is no gradient, and so no collective.
        """
        group = self._group
        fsdp_unshard = group.unshard
        fsdp_reshard = group.reshard

        def unshard(*args: Any, **kwargs: Any) -> None:
            if group._all_gather_result is None and not group.is_unsharded:
                before_gather()
            fsdp_unshard(*args, **kwargs)

        def reshard() -> None:
            if group.is_unsharded:
                before_free()
            fsdp_reshard()

        def post_backward(*_: Any) -> None:
            before_reduce()
            self._reduce()

        group.unshard = unshard
        group.reshard = reshard
        group.post_backward = torch.compiler.disable(post_backward)

    def leave_graph_alone(self) -> None:
        """Learn from hooks when the backward pass is done with the group, and not from a node that FSDP adds.

        That node sums the gradients of an input's uses within the block, which changes the order of additions.
        """
        group = self._group
        open_calls = self._open_calls

        def register_hooks(args: Any, kwargs: Any) -> tuple[Any, Any]:
            leaves = tree_leaves((args, kwargs))
            inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
            if not torch.is_grad_enabled() or not inputs:
                return args, kwargs

            is_within_backward = torch._C._current_graph_task_id() != -1
            if is_within_backward:
                # An activation checkpoint is running the block again. A nested backward pass follows, or none does.
                engine = torch.autograd.Variable._execution_engine
                register_multi_grad_hook(inputs, lambda _: engine.queue_callback(group.post_backward), mode="any")
            else:
                # Nodes run latest first, so those of the block come before the node that made any of its inputs.
                call = object()
                open_calls.add(call)
                computed_inputs = [tensor for tensor in inputs if not tensor.is_leaf]
                register_multi_grad_hook(computed_inputs, lambda _: end_call(call), mode="any")
            return args, kwargs

        def end_call(call: object) -> None:
            open_calls.discard(call)
            if not open_calls:
                group.post_backward()

        group._register_post_backward_hook = register_hooks

    def send_shards(self) -> None:
        """Take part in the other processes' gather of this group, and discard the result. Collective."""
        group = self._group
        process_group = group._all_gather_process_group
        shards = []
        for parameter in group.fsdp_params:
            dtype = parameter.param_dtype or parameter.orig_dtype
            shards.append(parameter._sharded_param_data.detach().to(dtype))
        if len({shard.dtype for shard in shards}) > 1:  # FSDP sends mixed types as bytes
            shards = [shard.view(torch.uint8) for shard in shards]

        sent = torch.cat(shards)
        received = sent.new_empty(len(sent) * process_group.size())
        group._all_gather_comm(received, sent, process_group, async_op=False)

    def reduce_now(self) -> None:
        """Reduce the gradients that there are, and leave the group where it is in its pass. Collective."""
        group = self._group
        training_state = group._training_state
        reshard_after_backward = group.reshard_after_backward
        group.reshard_after_backward = False
        self._reduce()
        group._wait_for_post_backward()
        group._training_state = training_state
        group.reshard_after_backward = reshard_after_backward

    def awaits_all_reduce(self) -> bool:
        """Return whether the group holds gradients that are summed within this replica, but not yet across replicas."""
        return self._group._partial_reduce_output is not None

    def finish_backward(self) -> None:
        """End the group's backward pass, if FSDP has left it gathered.

        FSDP overlooks a group that a reentrant checkpoint gathers again after its gradients were reduced.
        """
        self._open_calls.clear()
        group = self._group
        if group.is_unsharded:
            training_state = group._training_state
            group.post_backward()
            group._wait_for_post_backward()
            group._training_state = training_state

    def note_trainable(self) -> None:
        """Tell FSDP that other parameters are trainable. It takes the gradients' types from those of its first call."""
        self._group._init_mp_dtypes()


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Return a scheduler, and those that it chains or runs one after another."""
    return [scheduler, *(inner for each in getattr(scheduler, "_schedulers", ()) for inner in inner_schedulers(each))]


def scale_last_rates(scheduler: Any, factor: float) -> None:
    """Scale what a scheduler's `get_last_lr` gives."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [rate * factor for rate in scheduler._last_lr]
