"""Undoing what a forward call that does not count has done to the weights, such as a momentum teacher's update."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.nested import tensors_in
from runner.runtime.torch_internals import DispatchMode, writes_first_argument


class ForwardWrites:
    """Copies only the weights that forward calls are known to write to. Sharded ones are left out.

    Args:
        parameters: The task's, by name.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._written: set[str] = set()

    @contextmanager
    def undone(self, search: bool) -> Iterator[None]:
        """Undo a `with` block's changes. To `search` for new writes is slow, and changes which kernels run."""
        names = self._parameters if search else self._written
        views = {name: self._parameters[name].data for name in names if _is_plain(self._parameters[name])}
        copies = {name: views[name].clone() for name in self._written & views.keys()}
        by_storage: dict[int, list[str]] = {}
        for name, view in views.items():
            by_storage.setdefault(view.untyped_storage().data_ptr(), []).append(name)

        def before_write(target: Tensor) -> None:
            for name in by_storage.get(target.untyped_storage().data_ptr(), ()):
                view = views[name]
                if name not in copies and 0 <= target.data_ptr() - view.data_ptr() < view.nbytes:
                    copies[name] = view.clone()

        try:
            with _BeforeWrites(before_write) if search else nullcontext():
                yield
        finally:
            for name, view in views.items():
                parameter = self._parameters[name]
                if parameter.data_ptr() != view.data_ptr():  # its `data` was assigned
                    parameter.data = view
                    self._written.add(name)
            for name, copy in copies.items():
                views[name].copy_(copy)
                self._written.add(name)


class _BeforeWrites(DispatchMode):
    """Calls a function with each tensor that an operator is about to change in place."""

    def __init__(self, function: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._function = function

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if writes_first_argument(operator):
            for tensor in filter(_is_plain, tensors_in(args[0])):
                self._function(tensor)
        return operator(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
