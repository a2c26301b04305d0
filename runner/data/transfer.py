"""From the host to the device, one micro-batch at a time."""

import copy
from collections.abc import Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.data.nested import map_leaves


class Transfer:
    """For a CPU, where there is nothing to copy."""

    def to_device(self, data: Any) -> Any:
        """One micro-batch on the device."""
        return data

    def one_by_one(self, items: list[Any]) -> Iterator[Any]:
        """A step's micro-batches on the device. Each is copied only when it is asked for."""
        return iter(items)

    def all_at_once(self, items: list[Any]) -> list[Any]:
        """A step's micro-batches on the device, all together."""
        return items


class CudaTransfer(Transfer):
    """The host runs ahead of the GPU, so on a stream of their own these copies overlap the micro-batch before.

    A step's micro-batches are pinned in a thread of their own. A single one is not pinned, and the driver stages it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pinner = ThreadPoolExecutor(1, "lockstep-pin", torch.cuda.set_device, (device,))
        self._queued: torch.cuda.Event | None = None  # ends the work that was queued before the latest copy

    def to_device(self, data: Any) -> Any:
        compute = torch.cuda.current_stream(self._device)
        data = map_leaves(partial(self._copied_leaf, compute), data)
        compute.wait_stream(self._stream)
        return data

    def one_by_one(self, items: list[Any]) -> Iterator[Any]:
        for data in self._pinner.map(pinned, items):
            # The host waits for all but the latest micro-batch's work. Else it would fill the GPU with inputs.
            if self._queued:
                self._queued.synchronize()
            self._queued = torch.cuda.current_stream(self._device).record_event()
            yield self.to_device(data)

    def all_at_once(self, items: list[Any]) -> list[Any]:
        return [self.to_device(data) for data in self._pinner.map(pinned, items)]

    def _copied_leaf(self, compute: torch.cuda.Stream, leaf: Any) -> Any:
        if not _is_dense_on_host(leaf):
            return moved_without_waiting(leaf, self._device)
        with torch.cuda.stream(self._stream):
            leaf = leaf.to(self._device, non_blocking=True)
        leaf.record_stream(compute)
        return leaf


def transfer_to(device: torch.device) -> Transfer:
    """What copies micro-batches to this device."""
    return CudaTransfer(device) if device.type == "cuda" else Transfer()


def pinned(data: Any) -> Any:
    """`data` with its dense tensors in page-locked memory, from which a GPU copies without the host's help."""
    return map_leaves(_pinned_leaf, data)


def _pinned_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        # `pin_memory` would keep the gaps in a slice. This drops them, and keeps an order such as channels_last.
        needs_it = _is_dense_on_host(leaf) and not leaf.is_pinned()
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf) if needs_it else leaf
    if isinstance(leaf, MutableMapping):  # such as a tokenizer's BatchEncoding
        leaf = copy.copy(leaf)
        for key in list(leaf):
            leaf[key] = pinned(leaf[key])
    return leaf


def moved_without_waiting(leaf: Any, device: torch.device) -> Any:
    """`leaf.to(device)`, with none of the copies in it blocking. It runs on the current stream, as it may compute."""
    if isinstance(leaf, Tensor):
        return leaf.to(device)
    with _NonBlockingCopies():
        # Many objects move in place, and the step's batch would then hold them on the device until its end.
        return (copy.copy(leaf) if hasattr(leaf, "__dict__") else leaf).to(device)


class _NonBlockingCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and _is_dense_on_host(args[0]) and not any(isinstance(each, bool) for each in args):
            target = kwargs.get("device", args[1] if args[1:] else None)
            if isinstance(target, torch.device | str) and torch.device(target).type == "cuda":
                return func(_pinned_leaf(args[0]), *args[1:], **kwargs | {"non_blocking": True})
        return func(*args, **kwargs)


def _is_dense_on_host(leaf: Any) -> bool:
    is_plain = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return is_plain and leaf.is_cpu
