"""Weights in 16 bits: which may be gathered or stored so, and how to keep autocast's copies of the others short-lived.

Under bf16 and fp16 the reference is autocast over fp32 weights. It rounds the weights of a matrix product anyway, so
rounding those earlier changes no result, and halves the bytes that are sent or held.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.runtime.torch_internals import base_of, in_func_transform

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCT_PARAMETERS = ("weight", "bias", "in_proj_weight", "in_proj_bias")
_SMALL = 2**17  # elements. Gains, position tables and a state-space model's rates are below this, and need their bits


def multiplied_weights(task: nn.Module) -> set[nn.Parameter]:
    """The fp32 parameters that belong only to layers whose weights autocast rounds, such as `nn.Linear`."""
    return _owned_only_by(task, _multiplies)


def gatherable_in_half(task: nn.Module) -> set[nn.Parameter]:
    """The parameters that a sharded strategy sends in 16 bits. Beyond the multiplied ones, these are large tables."""

    def tolerates(module: nn.Module, name: str) -> bool:
        return _multiplies(module, name) or _looks_up(module) or _is_from_transformers(module)

    return multiplied_weights(task) | {each for each in _owned_only_by(task, tolerates) if not is_small(each)}


def is_small(parameter: Tensor) -> bool:
    """Whether a parameter is too small to be worth rounding or sharding."""
    return parameter.ndim < 2 or parameter.numel() <= _SMALL


def _owned_only_by(task: nn.Module, accepts: Callable[[nn.Module, str], bool]) -> set[nn.Parameter]:
    answers = defaultdict(list)
    for module in task.modules():
        for name, parameter in module.named_parameters(recurse=False):
            answers[parameter].append(accepts(module, name))
    return {parameter for parameter, each in answers.items() if all(each) and parameter.dtype == torch.float32}


def _multiplies(module: nn.Module, name: str) -> bool:
    is_layer = isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS))
    is_gpt2_layer = _is_from_transformers(module) and type(module).__name__ == "Conv1D"
    return (is_layer or is_gpt2_layer) and name in _PRODUCT_PARAMETERS


def _looks_up(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_from_transformers(module: nn.Module) -> bool:
    """Its modules are written to run with 16-bit weights, the stacked matrices of a mixture of experts among them."""
    return type(module).__module__.startswith("transformers.")


class Fp32Views:
    """Shows a module its 16-bit weights as fp32 wherever autocast would have left them so.

    That is in an embedding, whose output starts the residual stream, and in a layer that is called with autocast off.
    """

    def __init__(self, task: nn.Module, halved: Collection[nn.Parameter], device: torch.device) -> None:
        self._device_type = device.type
        self._hooks = []
        for module in task.modules():
            if any(parameter in halved for parameter in module.parameters(recurse=False)):
                self._hooks.append(module.register_forward_pre_hook(self._before))
                self._hooks.append(module.register_forward_hook(self._after))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, module: nn.Module, *_: Any) -> None:
        if _looks_up(module) or not torch.is_autocast_enabled(self._device_type):
            _shadow(module, True)

    def _after(self, module: nn.Module, *_: Any) -> None:
        if _looks_up(module) or not torch.is_autocast_enabled(self._device_type):
            _shadow(module, False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _shadow(module: nn.Module, on: bool) -> None:
    """An instance's own attribute is found before a parameter of that name."""
    for name, parameter in module.named_parameters(recurse=False):
        if on:
            vars(module)[name] = parameter.float()
        else:
            vars(module).pop(name, None)


class HalvedFrozenWeights:
    """Holds frozen layers, such as the base of a LoRA model, in 16 bits, which spares a cast in every forward call."""

    def __init__(self, task: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._halved = {each for each in multiplied_weights(task) if not each.requires_grad}
        self._views = Fp32Views(task, self._halved, device)
        self._originals: dict[nn.Parameter, Tensor] = {}  # on the host, and only where rounding loses something
        for parameter in self._halved:
            original, parameter.data = parameter.data, parameter.data.to(dtype)
            if not torch.equal(original, parameter.float()):
                self._originals[parameter] = original.cpu()

    def close(self) -> None:
        """Give the task its fp32 weights back, as far as the device has room for them."""
        with suppress(torch.OutOfMemoryError):
            for parameter in self._halved:
                original = self._originals.pop(parameter, parameter.data).to(parameter.device)
                is_unchanged = torch.equal(original.to(parameter.dtype), parameter)  # init_from may have set it
                parameter.data = (original if is_unchanged else parameter.data).float()
            self._views.close()


@contextmanager
def casts_not_saved(exact: bool = False) -> Iterator[None]:
    """Within it, the backward pass keeps no 16-bit copy of an fp32 weight, and casts the weight again instead.

    Autocast's copies would add up to the whole model on every process, however the weights themselves are sharded.
    With `exact`, it leaves out the functions of which autocast rounds only some steps.
    """
    with (
        _MarkCasts(_PRODUCTS if exact else _PRODUCTS | _COMPOSITES),
        torch.autograd.graph.saved_tensors_hooks(_pack, _unpack),
    ):
        yield


class _View(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, base: Tensor) -> "_View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset() - base.storage_offset()))

    def on(self, base: Tensor) -> Tensor:
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)


class _Cast(NamedTuple):
    parameter: Tensor
    view: _View
    dtype: torch.dtype


_COMPOSITES = {functional.multi_head_attention_forward, torch.einsum}
_PRODUCTS = {
    *(functional.linear, Tensor.__matmul__, Tensor.__rmatmul__),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")),
    *(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)),
}


class _MarkCasts(TorchFunctionMode):
    """Makes the casts that autocast is about to make, and notes on each which weight it came from."""

    def __init__(self, products: Collection[Any]) -> None:
        super().__init__()
        self._products = products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Under `vmap` a linear layer is several steps, of which autocast rounds only the product.
        if func in self._products and torch.is_grad_enabled() and not in_func_transform():
            args = [_marked(each) if isinstance(each, Tensor) else each for each in args]
        return func(*args, **(kwargs or {}))


def _marked(tensor: Tensor) -> Tensor:
    base, kind = base_of(tensor), tensor.device.type
    if not (isinstance(base, nn.Parameter) and tensor.dtype == torch.float32 and torch.is_autocast_enabled(kind)):
        return tensor
    cast = tensor.to(torch.get_autocast_dtype(kind))
    vars(cast)["cast_from"] = _Cast(base, _View.of(tensor, base), cast.dtype)
    return cast


def _pack(tensor: Tensor) -> Any:
    base = base_of(tensor)
    is_weight = isinstance(base, nn.Parameter) and base.layout == torch.strided and base.dtype == tensor.dtype
    if is_weight:  # an alias would keep it gathered
        return _Cast(base, _View.of(base, base), base.dtype), _View.of(tensor, base)
    return (vars(base)["cast_from"], _View.of(tensor, base)) if "cast_from" in vars(base) else tensor.detach()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    cast, view = packed
    return view.on(cast.view.on(cast.parameter.detach()).to(cast.dtype))  # type: ignore[no-any-return]
