"""Every use of a name that torch does not document. pyproject.toml bounds torch's version for this file."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Base classes.
BatchNorm = _BatchNorm
Dropout = _DropoutNd
DispatchMode = TorchDispatchMode

# One kernel for a whole list of tensors.
foreach_copy_, foreach_div_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_div_, torch._foreach_lerp_
foreach_add_, foreach_norm, foreach_zero_ = torch._foreach_add_, torch._foreach_norm, torch._foreach_zero_


def fused_adam_kernel(decoupled_weight_decay: bool) -> Callable[..., None]:
    """The kernel that a fused `AdamW` or `Adam` calls in its `step`."""
    return torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_


def operator_named(name: str) -> Any:
    """Return one overload of an aten operator, such as `sum` or `sum.dim_IntList`."""
    operator, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, operator), overload or "default")


@contextmanager
def kernels_replaced(dispatch_key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within it, torch calls these functions for the aten operators of these names, under one dispatch key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                library.impl(name, kernel, dispatch_key, allow_override=True)
        yield


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether something has asked to be called before or after this optimizer's `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def share_gradient_hooks(source: Tensor, target: Tensor, after_accumulation: bool = False) -> None:
    """Have `target` call what `source` has from `register_hook`, or from `register_post_accumulate_grad_hook`."""
    key = "_post_accumulate_grad_hooks" if after_accumulation else "_backward_hooks"
    if (hooks := getattr(source, key)) and hooks is not getattr(target, key):
        setattr(target, key, hooks)


def in_func_transform() -> bool:
    """Whether this is within `vmap` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def plain_name(name: str) -> str:
    """A parameter's name, less what `torch.compile` puts into it."""
    return name.replace("_orig_mod.", "")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether this is what `torch.compile` puts around a module."""
    return "_orig_mod" in module._modules


def import_compiler() -> None:
    """Import now what the first optimizer would import later."""
    import torch._dynamo  # noqa: F401


def compile_options(mode: str) -> dict[str, Any]:
    """The inductor options that one of `torch.compile`'s modes stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def more_recompiles(factor: int) -> AbstractContextManager[Any]:
    """Within it, a function may be compiled `factor` times as often before it is left to run eagerly."""
    return torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.recompile_limit * factor)  # type: ignore[no-any-return]


def is_compiled_node(node: Any) -> bool:
    """Whether a node of the autograd graph is the backward pass of compiled code."""
    return bool(node.name() == "CompiledFunctionBackward")


def recompiles_or_failure(limit: int) -> AbstractContextManager[Any]:
    """Within it, a function that has been compiled `limit` times raises, and is not left to run eagerly."""
    limits = {"recompile_limit": limit, "accumulated_recompile_limit": 16 * limit}
    return torch._dynamo.config.patch(limits | {"fail_on_recompile_limit_hit": True})  # type: ignore[no-any-return]


def will_run(node: Any) -> bool:
    """Whether the backward pass that is under way reaches this node of the autograd graph."""
    return torch._C._will_engine_execute_node(node)


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """What torch's FLOP counter calls with an operator's arguments, and its result as `out_val`."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator)


def without_buffer_broadcast() -> dict[str, Any]:
    """The argument of DDP that leaves the buffers alone. It was renamed after torch 2.11."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def remove_ddp_hooks(ddp: DistributedDataParallel) -> None:
    """Have DDP let go of the parameters now, and not when it is collected."""
    ddp._remove_autograd_hooks()


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts in which a module holds its own parameters, buffers and children, in the order that torch goes by."""
    return module._parameters, module._buffers, module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that are not in its `state_dict`. The set follows the module."""
    return module._non_persistent_buffers_set


def takes_mean(node: Any) -> bool:
    """Whether a node of the autograd graph is a mean, or one of torch's losses with `reduction="mean"`."""
    return bool(node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == 1)


def fake_tensors() -> Any:
    """A mode whose new tensors have a shape, a type and a device, and no values. They may be mixed with real ones."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(value: Any) -> bool:
    """Whether a tensor is one of those."""
    return isinstance(value, torch._subclasses.FakeTensor)


def in_fake_mode() -> bool:
    """Whether any such mode is on."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def join_fake_group(processes: int) -> None:
    """Become rank zero of a process group whose other members do not exist, and whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)


def signature_of(operator: Any) -> tuple[list[str], bool]:
    """The names of an operator's arguments, and whether it returns anything."""
    return [each.name for each in operator._schema.arguments], bool(operator._schema.returns)


class FsdpGroup:
    """The parameters that FSDP gathers and reduces together, and the two collectives that it makes for them."""

    def __init__(self, group: Any) -> None:
        self._group, self._reduce = group, group.post_backward
        self._forget_calls: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, unit: Any) -> list["FsdpGroup"]:
        state = unit._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        return [cls(group) for group in groups if group]

    def parameters(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each one as it is sharded, and as it is gathered. The group must have been gathered once."""
        return [(each.sharded_param, each._unsharded_param) for each in self._group.fsdp_params]

    def watch(
        self, before_gather: Callable[[], None], before_free: Callable[[], None], before_reduce: Callable[[], None]
    ) -> None:
        """`before_reduce` is also called where there is no gradient, and so no collective."""
        group, gather, free = self._group, self._group.unshard, self._group.reshard

        def unshard(*args: Any, **kwargs: Any) -> None:
            if group._all_gather_result is None and not group.is_unsharded:
                before_gather()
            gather(*args, **kwargs)

        def reshard() -> None:
            if group.is_unsharded:
                before_free()
            free()

        def post_backward(*_: Any) -> None:
            before_reduce()
            self._reduce()

        group.unshard, group.reshard, group.post_backward = unshard, reshard, torch.compiler.disable(post_backward)

    def leave_graph_alone(self) -> None:
        """Learn from hooks when the backward pass is done with the group, and not from a node that FSDP adds.

        That node sums the gradients of an input's uses within the block, which changes the order of additions.
        """
        group, calls = self._group, set[object]()

        def register(args: Any, kwargs: Any) -> tuple[Any, Any]:
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.requires_grad]
            if not (torch.is_grad_enabled() and inputs):
                return args, kwargs
            call, engine = object(), torch.autograd.Variable._execution_engine
            if torch._C._current_graph_task_id() != -1:  # a checkpoint runs it again, for a pass that is nested or none
                on_first_gradient(inputs, lambda _: engine.queue_callback(group.post_backward))
            else:  # nodes run latest first, so those of the block come before the node that made any of its inputs
                calls.add(call)
                on_first_gradient([each for each in inputs if not each.is_leaf], lambda _: end(call))
            return args, kwargs

        def end(call: object) -> None:
            calls.discard(call)
            if not calls:
                group.post_backward()

        on_first_gradient = partial(torch.autograd.graph.register_multi_grad_hook, mode="any")
        group._register_post_backward_hook, self._forget_calls = register, calls.clear

    def send_shards(self) -> None:
        """Take part in a gather, and keep nothing of it."""
        group, processes = self._group, self._group._all_gather_process_group
        shards = [
            each._sharded_param_data.detach().to(each.param_dtype or each.orig_dtype) for each in group.fsdp_params
        ]
        is_mixed = len({each.dtype for each in shards}) > 1
        own = torch.cat([each.view(torch.uint8) if is_mixed else each for each in shards])
        group._all_gather_comm(own.new_empty(len(own) * processes.size()), own, processes, async_op=False)

    def reduce_now(self) -> None:
        """Reduce the gradients that there are, and leave the group where it is in its pass."""
        group = self._group
        earlier, group.reshard_after_backward = (group._training_state, group.reshard_after_backward), False
        self._reduce()
        group._wait_for_post_backward()
        group._training_state, group.reshard_after_backward = earlier

    def awaits_all_reduce(self) -> bool:
        """Whether, on a mesh with replicas, it holds gradients that have been added only within its own."""
        return self._group._partial_reduce_output is not None

    def finish_backward(self) -> None:
        """FSDP overlooks a group that a reentrant checkpoint gathers again after its gradients were reduced."""
        self._forget_calls()
        if (group := self._group).is_unsharded:
            state = group._training_state
            group.post_backward()
            group._wait_for_post_backward()
            group._training_state = state

    def note_trainable(self) -> None:
        """FSDP takes the gradients' types from the parameters that were trainable at its first call."""
        self._group._init_mp_dtypes()


def version_of(tensor: torch.Tensor) -> int:
    """A count that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version
