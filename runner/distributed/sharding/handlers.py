"""What a user's handler may do with weights that are sharded. Left alone, its changes could be lost without a word."""

import sys
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.checkpoint.shards import fill
from runner.data.nested import map_leaves, tensors_in
from runner.distributed.deepspeed_internals import whole_shape
from runner.distributed.sharding.base import Sharding
from runner.runtime.errors import InputError

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_GET_TRANSPOSE = Tensor.T.__get__  # type: ignore[attr-defined]
# Methods that neither read nor write a tensor's values.
_ABOUT_THE_TENSOR = {
    *("__get__", "__set__", "__hash__", "__len__", "__repr__", "__format__", "__dir__", "requires_grad_"),
    *("register_hook", "numel", "nelement", "size", "dim", "register_post_accumulate_grad_hook", "element_size"),
    *("stride", "data_ptr", "is_floating_point", "is_complex", "is_contiguous"),
}
# Through these, a change could reach a copy, since a part of a sharded tensor may be on another process.
_VIEWS = {
    *("__getitem__", "__setitem__", "view", "view_as", "reshape", "flatten", "narrow", "select", "split", "chunk"),
    *("unbind", "diagonal", "fill_diagonal_", "t", "transpose", "permute", "renorm_"),
}


def _uses_values(function: Any) -> bool:
    return function in (_GET_DATA, _SET_DATA, _GET_TRANSPOSE) or function.__name__ not in _ABOUT_THE_TENSOR


class WholeWhereNeeded(TorchFunctionMode):
    """Lets a handler treat FSDP's parameters as plain ones. Enter it around each handler.

    What torch can do with the shards, such as `clamp_`, it does. For anything else the parameter is gathered, which all
    processes must do alike, and this process's part of it is written back when the handler ends.

    Args:
        sharding: Gathers a parameter, and knows this process's part.
        sharded: The parameters that it has sharded.
    """

    def __init__(self, sharding: Sharding, sharded: list[nn.Parameter]) -> None:
        super().__init__()
        self._sharding = sharding
        self._sharded = {id(parameter): parameter for parameter in sharded}
        self._aliases: dict[int, tuple[Tensor, nn.Parameter]] = {}  # what `data` and `detach` have given, by id
        self._wholes: dict[nn.Parameter, Tensor] = {}
        self._is_busy = False  # with operations of its own

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        self.write_back()
        self._aliases.clear()

    def write_back(self) -> None:
        """Bring what has been done to gathered parameters into their shards. Not collective."""
        self._is_busy = True
        while self._wholes:
            parameter, whole = self._wholes.popitem()
            fill(self._sharding.local(parameter), whole, self._sharding.start(parameter))
        self._is_busy = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in((args, kwargs)))
        parameters = [parameter for parameter in map(self._parameter_of, tensors) if parameter is not None]
        if self._is_busy or not parameters or not _uses_values(function):
            return function(*args, **kwargs)

        if function in (_GET_DATA, Tensor.detach):
            alias = function(*args)
            self._aliases[id(alias)] = (alias, parameters[0])
            return alias
        if function == _SET_DATA and self._parameter_of(args[0]) is not None:
            function = Tensor.copy_  # FSDP would go on with the old memory
            if args[0].shape != args[1].shape:
                raise InputError("A handler has given a weight another shape, which fsdp cannot. Use ddp.")
            args = (self._alias_of(args[0]), args[1].detach() if args[1].requires_grad else args[1])

        has_plain_operand = any(type(tensor) in (Tensor, nn.Parameter) and tensor.ndim for tensor in tensors)
        is_view = function.__name__ in _VIEWS or function == _GET_TRANSPOSE
        if is_view or has_plain_operand or any(parameter in self._wholes for parameter in parameters):
            args, kwargs = map_leaves(self._whole, (args, kwargs))
        return function(*args, **kwargs)

    def _parameter_of(self, tensor: Tensor) -> nn.Parameter | None:
        if id(tensor) in self._aliases:
            return self._aliases[id(tensor)][1]
        return self._sharded.get(id(tensor))

    def _alias_of(self, tensor: Tensor) -> Tensor:
        alias = tensor.detach()
        parameter = self._parameter_of(tensor)
        assert parameter is not None
        self._aliases[id(alias)] = (alias, parameter)
        return alias

    def _whole(self, tensor: Any) -> Any:
        """Return the plain, whole form of a parameter or of something that was computed from one. Collective."""
        parameter = self._parameter_of(tensor)
        if parameter is None:
            return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if parameter not in self._wholes:
            self._wholes[parameter] = self._sharding.gather(parameter)
        return self._wholes[parameter]


class RefuseReleased(TorchFunctionMode):
    """Refuses a handler's use of the weights that ZeRO-3 has released, and shows as empty. Enter it around each.

    Args:
        parameters: The task's, by name.
        changed: Returns those of some whole parameters that differ from their shards.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], changed: Callable[[Mapping[str, Tensor]], list[str]]
    ) -> None:
        super().__init__()
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._changed = changed
        self._used: set[str] = set()  # while they were whole, as the small ones stay between steps

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        still_whole = {name: self._parameters[name] for name in self._used if self._parameters[name].numel()}
        self._used.clear()
        changed = [] if error else self._changed(still_whole)
        if changed:
            raise _released_error(min(changed))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = [self._names[id(tensor)] for tensor in tensors_in((args, kwargs)) if id(tensor) in self._names]
        if names and _uses_values(function) and not _is_called_by_library():
            for name in names:
                parameter = self._parameters[name]
                if parameter.numel() != whole_shape(parameter).numel():
                    raise _released_error(name)
                self._used.add(name)
        return function(*args, **kwargs)


def _is_called_by_library() -> bool:
    """Return whether DeepSpeed or Lockstep is at work within the handler, as in `run.infer`."""
    frame = sys._getframe(2)
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module == "runner.runtime.events":
            return False
        if module.startswith(("deepspeed.", "runner.distributed.")):
            return True
        frame = frame.f_back
    return False


def _released_error(name: str) -> InputError:
    return InputError(
        f"A handler uses the weight {name}, of which zero3 gives it no whole or lasting copy. Use train.strategy=fsdp, "
        "or do it within deepspeed.zero.GatheredParameters on every process."
    )
