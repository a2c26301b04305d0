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
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.data.nested import tensors_in
from runner.distributed.gradients.exact import grid
from runner.distributed.model import buffers
from runner.runtime.torch_internals import DispatchMode, fake_tensors, in_fake_mode, is_fake, registries, signature_of

# A new tensor with more elements than this is made fake.
_MOST_REAL_FLOATS = 2**16
_MOST_REAL_OTHERS = 2**24  # masks and positions stay real, since models look at their values

# A new storage's kind follows from the modules of the innermost frames on the stack.
_FRAMES_SEEN = 12
_COMMUNICATING = (fsdp.__name__, grid.__name__)
_COPYING_BUFFERS = buffers.__name__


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
    """Move each parameter to the meta device as it is registered. Constructors run as usual otherwise."""

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        attributes = vars(parameter)
        if "on_meta" not in attributes:  # a tied weight is registered twice, and must stay one parameter
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(attributes)
            attributes["on_meta"] = empty
        replacement: nn.Parameter = attributes["on_meta"]
        return replacement

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield


class Ledger(DispatchMode):
    """A dispatch mode in which whatever a weight reaches is fake, and each storage that comes or goes is noted.

    Each storage gets a number when it is first seen. The ledger lists the changes of their sizes in order, and `peak`
    goes through that list afterwards, when it is known which of them were gradients.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = fake_tensors()
        self._numbers: dict[int, int] = {}  # of the storages that are alive, by their ids
        self._kinds: list[Kind | None] = []  # by number. None is for a storage from before the step
        self._changes: list[tuple[int, int]] = []  # a storage's number, and its bytes from then on
        self._is_recording = False
        # What `train.parallel` gives to its collectives.
        self.bytes_summed = 0
        self.bytes_exchanged = 0

    def fake_copy(self, task: nn.Module) -> nn.Module:
        """Return a copy of a task that was built `without_weights`, with fake weights on the CPU."""
        task = copy.deepcopy(task)
        fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in task.modules():
            module_parameters, module_buffers, _ = registries(module)
            for registry in (module_parameters, module_buffers):
                for name, tensor in registry.items():
                    if tensor is None or not tensor.is_meta:
                        continue
                    if tensor not in fakes:
                        fakes[tensor] = self._fake_like(tensor)
                    registry[name] = fakes[tensor]
        vars(task)["to"] = lambda device: task  # it is on the CPU already, and torch cannot move fake parameters
        return task

    def _fake_like(self, tensor: Tensor) -> Tensor:
        with self._fake_mode:
            fake = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(fake, tensor.requires_grad)
            return fake

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Note the storages of the step that runs in the `with` block.

        FSDP frees and fills a gathered weight by resizing its storage. No mode sees that, so `resize_` is patched.
        """
        storage_class: Any = torch.UntypedStorage
        resize = storage_class.resize_

        def note_and_resize(storage: torch.UntypedStorage, size: int) -> Any:
            number = self._number_of(storage)
            self._kinds[number] = Kind.COMMUNICATION
            self._changes.append((number, size))
            return resize(storage, size)

        self._is_recording = True
        storage_class.resize_ = note_and_resize
        try:
            yield
        finally:
            del storage_class.resize_  # which brings back the inherited one
            self._is_recording = False

    def end_backward(self) -> None:
        """Stop recording, and count what the step has made and still holds as its gradients."""
        for number in self._numbers.values():
            if self._kinds[number] not in (None, Kind.BUFFER_COPIES):
                self._kinds[number] = Kind.GRADIENTS
        self._is_recording = False

    def hold(self, size: int) -> None:
        """Count `size` bytes of communication buffers, which the trace does not allocate, from this point on."""
        number = len(self._kinds)
        self._kinds.append(Kind.COMMUNICATION)
        self._changes.append((number, size))

    def peak(self, accumulates: bool) -> Counter[Kind]:
        """Return the bytes of each kind when their sum was highest.

        Args:
            accumulates: Whether all gradients are there from the start, as they are from a second micro-batch on.
        """
        held = Counter[Kind]()
        sizes = Counter[int]()  # by number
        highest = Counter[Kind]()
        for number, size in self._changes:
            kind = self._kinds[number]
            if kind is None:
                continue
            held[kind] += size - sizes[number]
            sizes[number] = size
            counted = held.copy()
            if accumulates:
                del counted[Kind.GRADIENTS]
            if counted.total() > highest.total():
                highest = counted
        if accumulates:
            highest[Kind.GRADIENTS] = held[Kind.GRADIENTS]
        return highest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on its local tensor
        kwargs = kwargs or {}
        if in_fake_mode():  # DTensor is working out a result's shape
            return func(*args, **kwargs)

        inputs = list(tensors_in([args, kwargs]))
        if self._is_recording and "c10d" in func.namespace and _kind_by_callers() is Kind.ACTIVATIONS:
            self._note_collective(func.__name__.replace("_", ""), inputs)
        has_fake_input = any(is_fake(tensor) for tensor in inputs)
        _, has_result = signature_of(func)
        if has_fake_input and func is torch.ops.aten.equal.default:  # there are no values to compare
            return True
        if has_fake_input and not has_result:  # it works in place, so it takes no memory
            return None

        if has_fake_input and func.__name__.startswith("_grouped_mm"):  # torch can only trace it in bf16
            result = _like_grouped_product(args[0], args[1], args[2] if len(args) > 2 else kwargs["offs"])
        elif not has_fake_input and _makes_large_tensor(func, args, kwargs, inputs):
            with self._fake_mode:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if self._is_recording:
            self._note_storages(inputs, result)
        return result

    def _note_collective(self, name: str, inputs: list[Tensor]) -> None:
        if name.startswith("allreduce"):
            self.bytes_summed += inputs[0].nbytes
        elif name.startswith("alltoall"):
            self.bytes_exchanged += inputs[0].nbytes

    def _note_storages(self, inputs: list[Tensor], result: Any) -> None:
        """Note the storages that an operation has made."""
        for tensor in inputs:
            if tensor.layout == torch.strided:
                self._number_of(tensor.untyped_storage())  # so that a view of it does not count as new
        for tensor in tensors_in(result):
            if tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self._numbers:
                number = self._number_of(storage)
                self._kinds[number] = _kind_by_callers()
                self._changes.append((number, storage.nbytes()))

    def _number_of(self, storage: torch.UntypedStorage) -> int:
        """Return a storage's number, and give it one if it has none."""
        if id(storage) not in self._numbers:
            self._numbers[id(storage)] = len(self._kinds)
            self._kinds.append(None)
            weakref.finalize(storage, self._note_freed, id(storage))
        return self._numbers[id(storage)]

    def _note_freed(self, storage_id: int) -> None:
        number = self._numbers.pop(storage_id)
        if self._is_recording:
            self._changes.append((number, 0))


def _like_grouped_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Return an empty result of the product of rows with their experts' matrices, or of those matrices' gradient."""
    groups = (len(offsets),) if left.ndim == right.ndim == 2 else ()
    fake = left if is_fake(left) else right
    return fake.new_empty(*groups, left.shape[-2], right.shape[-1])


def _makes_large_tensor(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    """Return whether an operator, such as `zeros`, is asked for a new tensor that is too large to make for real."""
    if operator.is_view:
        return False
    argument_names, _ = signature_of(operator)
    size = dict(zip(argument_names, args, strict=False)).get("size")
    if not size:
        return False
    dtype = kwargs.get("dtype")
    if dtype is None:
        dtype = inputs[0].dtype if inputs else torch.float32
    most_real = _MOST_REAL_FLOATS if dtype.is_floating_point else _MOST_REAL_OTHERS
    return bool(math.prod(size) > most_real)


def _kind_by_callers() -> Kind:
    """Return what the storage that is being made is for, going by the code that asked for it."""
    frames = itertools.islice(traceback.walk_stack(None), _FRAMES_SEEN)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if _COPYING_BUFFERS in modules:
        return Kind.BUFFER_COPIES
    if any(module.startswith(_COMMUNICATING) for module in modules):
        return Kind.COMMUNICATION
    return Kind.ACTIVATIONS
