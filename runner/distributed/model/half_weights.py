"""Weights in 16 bits: which may be gathered or stored so, and how to keep autocast's copies of the others short-lived.

Under bf16 and fp16 the reference is autocast over fp32 weights. It rounds the weights of a matrix product anyway, so
rounding those earlier changes no result, and halves the bytes that are sent or held.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.distributed.cuda_operators import suits_grouped_bf16
from runner.runtime.torch_internals import base_of, grouped_mm, in_func_transform

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCT_PARAMETERS = ("weight", "bias", "in_proj_weight", "in_proj_bias")
_SMALL = 2**17  # elements. Gains, position tables and a state-space model's rates are below this, and need their bits

# The functions whose arguments autocast rounds.
_PRODUCTS = {
    functional.linear,
    torch.matmul,
    torch.mm,
    torch.bmm,
    torch.addmm,
    torch.baddbmm,
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    Tensor.matmul,
    Tensor.mm,
    Tensor.bmm,
    Tensor.addmm,
    Tensor.baddbmm,
    torch.conv1d,
    torch.conv2d,
    torch.conv3d,
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
}
# The functions of which it rounds only some steps.
_COMPOSITES = {functional.multi_head_attention_forward, torch.einsum}


# Which weights may be rounded


def multiplied_weights(task: nn.Module) -> set[nn.Parameter]:
    """Return the fp32 parameters that belong only to layers whose weights autocast rounds, such as `nn.Linear`."""
    return _accepted_by_all_owners(task, _multiplies)


def gatherable_in_half(task: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that a sharding sends in 16 bits: the multiplied weights, and large tables."""
    tolerant = _accepted_by_all_owners(task, _tolerates_half)
    large = {parameter for parameter in tolerant if not is_small(parameter)}
    return multiplied_weights(task) | large


def is_small(parameter: Tensor) -> bool:
    """Return whether a parameter is too small to be worth rounding or sharding."""
    return parameter.ndim < 2 or parameter.numel() <= _SMALL


def _accepted_by_all_owners(task: nn.Module, accepts: Callable[[nn.Module, str], bool]) -> set[nn.Parameter]:
    """Return the fp32 parameters for which `accepts(module, name)` holds in every module that has them."""
    accepted = set()
    refused = set()
    for module in task.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if accepts(module, name) and parameter.dtype == torch.float32:
                accepted.add(parameter)
            else:
                refused.add(parameter)
    return accepted - refused


def _multiplies(module: nn.Module, name: str) -> bool:
    """Return whether the module's parameter of this name goes only into a product that autocast rounds."""
    is_layer = isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS))
    is_gpt2_layer = _is_from_transformers(module) and type(module).__name__ == "Conv1D"
    return (is_layer or is_gpt2_layer) and name in _PRODUCT_PARAMETERS


def _tolerates_half(module: nn.Module, name: str) -> bool:
    # transformers' modules are written to run with 16-bit weights, the stacked matrices of a mixture of experts too.
    return _multiplies(module, name) or _is_embedding(module) or _is_from_transformers(module)


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


# Holding weights in 16 bits


class Fp32Views:
    """Shows a module its 16-bit weights as fp32 wherever autocast would have left them so.

    That is in an embedding, whose output starts the residual stream, and in a layer that is called with autocast off.
    """

    def __init__(self, task: nn.Module, halved: Collection[nn.Parameter], device: torch.device) -> None:
        self._device_type = device.type
        self._hooks = []
        for module in task.modules():
            if any(parameter in halved for parameter in module.parameters(recurse=False)):
                self._hooks.append(module.register_forward_pre_hook(self._before_forward))
                self._hooks.append(module.register_forward_hook(self._after_forward))

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()

    def _before_forward(self, module: nn.Module, *_: Any) -> None:
        if _is_embedding(module) or not torch.is_autocast_enabled(self._device_type):
            _show_fp32_copies(module)

    def _after_forward(self, module: nn.Module, *_: Any) -> None:
        if _is_embedding(module) or not torch.is_autocast_enabled(self._device_type):
            _drop_fp32_copies(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _show_fp32_copies(module: nn.Module) -> None:
    # An instance's own attribute is found before a parameter of that name.
    for name, _ in module.named_parameters(recurse=False):
        vars(module)[name] = getattr(module, name).float()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop_fp32_copies(module: nn.Module) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


class HalvedFrozenWeights:
    """Holds frozen layers, such as the base of a LoRA model, in 16 bits, which spares a cast in every forward call."""

    def __init__(self, task: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._halved = {parameter for parameter in multiplied_weights(task) if not parameter.requires_grad}
        self._views = Fp32Views(task, self._halved, device)
        self._originals: dict[nn.Parameter, Tensor] = {}  # on the host, and only where rounding loses something
        for parameter in self._halved:
            original = parameter.data
            parameter.data = original.to(dtype)
            if not torch.equal(original, parameter.float()):
                self._originals[parameter] = original.cpu()

    def close(self) -> None:
        """Give the task its fp32 weights back, as far as the device has room for them."""
        with suppress(torch.OutOfMemoryError):
            for parameter in self._halved:
                original = self._originals.pop(parameter, parameter.data).to(parameter.device)
                if torch.equal(original.to(parameter.dtype), parameter):
                    parameter.data = original.float()
                else:  # init_from may have set it
                    parameter.data = parameter.data.float()
            self._views.close()


# Keeping autocast's copies out of the backward pass


@contextmanager
def casts_not_saved(exact: bool = False) -> Iterator[None]:
    """Keep no 16-bit copy of an fp32 weight for the backward pass of a `with` block, which casts it again instead.

    Autocast's copies would add up to the whole model on every process, however the weights themselves are sharded.
    With `exact`, this leaves out the functions of which autocast rounds only some steps.
    """
    functions = _PRODUCTS if exact else _PRODUCTS | _COMPOSITES
    with _MarkCasts(functions), torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        yield


class _View(NamedTuple):
    """How a tensor views the memory of another one, its base."""

    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, base: Tensor) -> "_View":
        offset = int(tensor.storage_offset() - base.storage_offset())
        return cls(tensor.shape, tensor.stride(), offset)

    def on(self, base: Tensor) -> Tensor:
        """Return the same view of another base."""
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)


class _Cast(NamedTuple):
    """How a tensor was made from a weight: it is a `view` of the `parameter`, cast to `dtype`."""

    parameter: Tensor
    view: _View
    dtype: torch.dtype

    def repeat(self) -> Tensor:
        """Make that tensor again."""
        return self.view.on(self.parameter.detach()).to(self.dtype)


class _MarkCasts(TorchFunctionMode):
    """Makes the casts that autocast is about to make for `functions`, and notes on each which weight it came from."""

    def __init__(self, functions: Collection[Any]) -> None:
        super().__init__()
        self._functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Under `vmap` a linear layer is several steps, of which autocast rounds only the product.
        is_rounded = func in self._functions or (func is grouped_mm and _rounds_grouped(args[1]))
        if is_rounded and torch.is_grad_enabled() and not in_func_transform():
            args = [_cast_if_weight(argument) for argument in args]
        return func(*args, **(kwargs or {}))


def _rounds_grouped(matrices: Tensor) -> bool:
    return torch.get_autocast_dtype(matrices.device.type) is torch.bfloat16 and suits_grouped_bf16(matrices)


def _cast_if_weight(argument: Any) -> Any:
    """Return autocast's copy of an fp32 weight or a view of one, with its `_Cast`. Anything else stays as it is."""
    if not isinstance(argument, Tensor):
        return argument
    base = base_of(argument)
    device_type = argument.device.type
    is_fp32_weight = isinstance(base, nn.Parameter) and argument.dtype == torch.float32
    if not (is_fp32_weight and torch.is_autocast_enabled(device_type)):
        return argument
    cast = argument.to(torch.get_autocast_dtype(device_type))
    vars(cast)["cast_from"] = _Cast(base, _View.of(argument, base), cast.dtype)
    return cast


def _pack(tensor: Tensor) -> Tensor | tuple[_Cast, _View]:
    """Return what autograd keeps of a tensor. For a view of a weight or of its cast, that is how to make it again."""
    base = base_of(tensor)
    is_weight = isinstance(base, nn.Parameter) and base.layout == torch.strided and base.dtype == tensor.dtype
    if is_weight:  # an alias would keep it gathered
        cast = _Cast(base, _View.of(base, base), base.dtype)
    elif "cast_from" in vars(base):
        cast = vars(base)["cast_from"]
    else:
        return tensor.detach()
    return cast, _View.of(tensor, base)


def _unpack(packed: Tensor | tuple[_Cast, _View]) -> Tensor:
    """Return the tensor that `_pack` was given."""
    if isinstance(packed, Tensor):
        return packed
    cast, view = packed
    return view.on(cast.repeat())
