"""Copying micro-batches from the host to the device."""

import copy
from collections.abc import Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.data.nested import is_dense, map_leaves


class Transfer:
    """Brings micro-batches to the device. This base class is for a CPU, where there is nothing to copy."""

    def to_device(self, data: Any) -> Any:
        """Return one micro-batch on the device."""
        return data

    def one_by_one(self, items: list[Any]) -> Iterator[Any]:
        """Yield a step's micro-batches on the device. Each is copied only when it is asked for."""
        return iter(items)

    def all_at_once(self, items: list[Any]) -> list[Any]:
        """Return all of a step's micro-batches on the device."""
        return items


class CudaTransfer(Transfer):
    """Copies micro-batches to a GPU, on a CUDA stream of its own.

    The host runs ahead of the GPU, so each copy overlaps the work on the micro-batch before. A step's micro-batches
    are pinned in a separate thread. One that is given to `to_device` directly is not pinned, and the driver stages it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device)
        self._pinning_thread = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="lockstep-pin",
            initializer=torch.cuda.set_device,
            initargs=(device,),
        )
        self._earlier_work: torch.cuda.Event | None = None  # ends the work that was queued before the latest copy

    def to_device(self, data: Any) -> Any:
        compute_stream = torch.cuda.current_stream(self._device)
        data = map_leaves(partial(self._copied_leaf, compute_stream), data)
        compute_stream.wait_stream(self._copy_stream)
        return data

    def one_by_one(self, items: list[Any]) -> Iterator[Any]:
        for data in self._pinning_thread.map(pinned, items):
            # The host waits for all but the latest micro-batch's work. Else it would fill the GPU with inputs.
            if self._earlier_work is not None:
                self._earlier_work.synchronize()
            self._earlier_work = torch.cuda.current_stream(self._device).record_event()
            yield self.to_device(data)

    def all_at_once(self, items: list[Any]) -> list[Any]:
        return [self.to_device(data) for data in self._pinning_thread.map(pinned, items)]

    def _copied_leaf(self, compute_stream: torch.cuda.Stream, leaf: Any) -> Any:
        if not _is_dense_on_host(leaf):
            return moved_without_waiting(leaf, self._device)
        with torch.cuda.stream(self._copy_stream):
            leaf = leaf.to(self._device, non_blocking=True)
        leaf.record_stream(compute_stream)
        return leaf


def transfer_to(device: torch.device) -> Transfer:
    """Return what copies micro-batches to this device."""
    if device.type == "cuda":
        return CudaTransfer(device)
    return Transfer()


def pinned(data: Any) -> Any:
    """Return `data` with its dense tensors in page-locked memory, from which a GPU copies without the host's help."""
    return map_leaves(_pinned_leaf, data)


def _pinned_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if not _is_dense_on_host(leaf) or leaf.is_pinned():
            return leaf
        # `pin_memory` would keep the gaps in a slice. This drops them, and keeps an order such as channels_last.
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf)
    if isinstance(leaf, MutableMapping):  # such as a tokenizer's BatchEncoding
        leaf = copy.copy(leaf)
        for key in list(leaf):
            leaf[key] = pinned(leaf[key])
    return leaf


def moved_without_waiting(leaf: Any, device: torch.device) -> Any:
    """Return `leaf.to(device)`, with none of the copies in it blocking.

    It runs on the current stream, since an object's `to` may also compute.
    """
    if isinstance(leaf, Tensor):
        return leaf.to(device)
    with _NonBlockingCopies():
        if hasattr(leaf, "__dict__"):
            # Many objects move in place, and the step's batch would then hold them on the device until its end.
            leaf = copy.copy(leaf)
        return leaf.to(device)


class _NonBlockingCopies(TorchFunctionMode):
    """Makes each `Tensor.to` from the host to a GPU a non-blocking copy from page-locked memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and _can_be_made_non_blocking(args, kwargs):
            args = (_pinned_leaf(args[0]), *args[1:])
            kwargs = kwargs | {"non_blocking": True}
        return func(*args, **kwargs)


def _can_be_made_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether `Tensor.to` with these arguments copies a dense tensor from the host to a GPU."""
    tensor, *positional = args
    if not _is_dense_on_host(tensor):
        return False
    if any(isinstance(argument, bool) for argument in positional):  # `non_blocking` is given by position
        return False

    if "device" in kwargs:
        target = kwargs["device"]
    elif positional:
        target = positional[0]
    else:
        return False
    return isinstance(target, torch.device | str) and torch.device(target).type == "cuda"


def _is_dense_on_host(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and is_dense(leaf) and not leaf.is_quantized and leaf.is_cpu
