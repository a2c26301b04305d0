"""Follows the bytes that a step would hold, while its large tensors are fake."""

import copy
import itertools
import math
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.data.nested import tensors_in
from runner.runtime.torch_internals import DispatchMode, fake_tensors, in_fake_mode, is_fake, registries, signature_of

_MOST_REAL = 2**16  # elements of a new float tensor. Masks and positions stay real, since models look at their values
_COMMUNICATING = ("torch.distributed.fsdp", "runner.distributed.ordered_sum")
_COPYING_BUFFERS = "runner.distributed.model.buffers"


class Kind(StrEnum):
    """What memory is for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    AVERAGE = "moving average"
    ACTIVATIONS = "activations"
    COMMUNICATION = "gathered weights and buffers"
    BUFFER_COPIES = "copies of buffers, to undo a step"


@contextmanager
def without_weights() -> Iterator[None]:
    """Within it, each parameter goes to the meta device as it is registered. Constructors run as usual otherwise."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        if "on_meta" not in vars(parameter):  # a tied weight is registered twice
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            vars(parameter)["on_meta"] = empty
        return vars(parameter)["on_meta"]  # type: ignore[no-any-return]

    with register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


class Ledger(DispatchMode):
    """Within it, whatever a weight reaches is fake, and each storage that comes or goes is noted."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake = fake_tensors()
        self._numbers: dict[int, int] = {}  # of the storages that are alive, by their ids
        self._kinds: list[Kind | None] = []  # by number. None is for one from before the step
        self._sizes: list[tuple[int, int]] = []  # each time that one changed: its number, and its bytes from then on
        self._is_recording = False

    def fake_copy(self, task: nn.Module) -> nn.Module:
        """A copy of a task that was built `without_weights`, with fake ones on the CPU."""
        task, fakes = copy.deepcopy(task), dict[Tensor, Tensor]()
        for module in task.modules():
            for tensors in registries(module)[:2]:
                for name, each in tensors.items():
                    if each is not None and each.is_meta:
                        tensors[name] = fakes[each] = fakes[each] if each in fakes else self._like(each)
        vars(task)["to"] = lambda device: task  # it is there, and torch cannot move fake parameters
        return task

    def _like(self, tensor: Tensor) -> Tensor:
        with self._fake:
            fake = torch.empty_like(tensor, device="cpu")
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the step. FSDP frees and fills a gathered weight by resizing its storage, which no mode sees."""
        storages: Any = torch.UntypedStorage
        resize, self._is_recording = storages.resize_, True

        def noted(storage: torch.UntypedStorage, size: int) -> Any:
            number = self._number(storage)
            self._kinds[number] = Kind.COMMUNICATION
            self._sizes.append((number, size))
            return resize(storage, size)

        storages.resize_ = noted
        try:
            yield
        finally:
            del storages.resize_
            self._is_recording = False

    def end_backward(self) -> None:
        """What the step has made and still holds are its gradients."""
        for number in self._numbers.values():
            if self._kinds[number] not in (None, Kind.BUFFER_COPIES):
                self._kinds[number] = Kind.GRADIENTS
        self._is_recording = False

    def hold(self, size: int) -> None:
        """Count so many bytes of communication buffers from now on, which the trace does not allocate."""
        self._sizes.append((len(self._kinds), size))
        self._kinds.append(Kind.COMMUNICATION)

    def peak(self, accumulates: bool) -> Counter[Kind]:
        """The bytes of each kind when their sum was highest. Gradients that `accumulate` are there from the start."""
        held = Counter[Kind]()
        sizes = Counter[int]()
        most = Counter[Kind]()
        for number, size in self._sizes:
            kind = self._kinds[number]
            if kind is None:
                continue
            held[kind] += size - sizes[number]
            sizes[number] = size
            now = held.copy()
            if accumulates:
                del now[Kind.GRADIENTS]
            most = max(most, now, key=Counter.total)
        if accumulates:
            most[Kind.GRADIENTS] = held[Kind.GRADIENTS]
        return most

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on its local tensor
        kwargs = kwargs or {}
        if in_fake_mode():  # DTensor is working out a result's shape
            return func(*args, **kwargs)
        inputs, (names, returns) = list(tensors_in([args, kwargs])), signature_of(func)
        any_fake = any(map(is_fake, inputs))
        if any_fake and func is torch.ops.aten.equal.default:
            return True
        if any_fake and not returns:  # it works in place, so it takes no memory
            return None
        size = dict(zip(names, args, strict=False)).get("size") if not any_fake and not func.is_view else None
        dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.float32)
        if size and math.prod(size) > (_MOST_REAL if dtype.is_floating_point else _MOST_REAL**1.5):
            with self._fake:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if self._is_recording:
            self._note(inputs, result)
        return result

    def _note(self, inputs: list[Tensor], result: Any) -> None:
        for tensor in (each for each in inputs if each.layout == torch.strided):
            self._number(tensor.untyped_storage())
        for tensor in (each for each in tensors_in(result) if each.layout == torch.strided):
            if id(storage := tensor.untyped_storage()) not in self._numbers:
                self._kinds[self._number(storage)] = _kind_by_callers()
                self._sizes.append((self._number(storage), storage.nbytes()))

    def _number(self, storage: torch.UntypedStorage) -> int:
        if id(storage) not in self._numbers:
            self._numbers[id(storage)] = len(self._kinds)
            self._kinds.append(None)
            weakref.finalize(storage, self._forget, id(storage))
        return self._numbers[id(storage)]

    def _forget(self, key: int) -> None:
        number = self._numbers.pop(key)
        if self._is_recording:
            self._sizes.append((number, 0))


def _kind_by_callers() -> Kind:
    frames = itertools.islice(traceback.walk_stack(None), 12)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if _COPYING_BUFFERS in modules:
        return Kind.BUFFER_COPIES
    if any(module.startswith(_COMMUNICATING) for module in modules):
        return Kind.COMMUNICATION
    return Kind.ACTIVATIONS
