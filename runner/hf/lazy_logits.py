"""The loss of a `transformers` language model without its whole logits, wherever that is the model's own loss.

The output layer returns a stand-in. If the model hands that to its loss function untouched, the loss is computed in
chunks. If the model does anything else with it, as to cap, scale or penalise the logits, they are computed after all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from runner.data.nested import map_leaves
from runner.tasks.losses import SplitOutputLayer, linear_cross_entropy, logits_of
from runner.tasks.task import IGNORED

_LOSS_OPTIONS = {"num_items_in_batch", "ignore_index", "shift_labels"}  # any of these would make it another loss


@contextmanager
def lazy_logits(model: Any) -> Iterator[None]:
    """Make a model with a plain output layer and the usual loss compute its logits only if it needs them."""
    head = None
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
    model_loss = getattr(model, "loss_function", None)
    has_plain_head = (type(head) is nn.Linear or isinstance(head, SplitOutputLayer)) and "forward" not in vars(head)
    has_usual_loss = getattr(model_loss, "__name__", "") == "ForCausalLMLoss"
    if head is None or not has_plain_head or not has_usual_loss:
        yield
        return

    # These are methods, since compiled code would take each new partial for another function, and be compiled again.
    head.forward = MethodType(_lazy_forward, head)
    model.loss_function = MethodType(_lazy_loss, model_loss)
    try:
        yield
    finally:
        del head.forward
        model.loss_function = model_loss


def _on_computed(operator: str) -> Callable[..., Any]:
    """Return a method for `_LazyLogits` that applies one of a tensor's operators to the computed logits."""

    def method(logits: Any, *others: Any) -> Any:
        return getattr(logits.computed, operator)(*others)

    return method


class _LazyLogits:
    """Stands in for `head(hidden)`, and computes that when it is first used as a tensor."""

    def __init__(self, head: nn.Linear, hidden: Tensor) -> None:
        self.head = head
        self.hidden = hidden

    @cached_property
    def computed(self) -> Tensor:
        return logits_of(self.hidden, self.head)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_computed, (args, kwargs or {}), leaf_type=cls)
        return function(*args, **kwargs)

    # Python looks operators up on the class, without asking `__getattr__`.
    __add__ = _on_computed("__add__")
    __radd__ = _on_computed("__radd__")
    __sub__ = _on_computed("__sub__")
    __rsub__ = _on_computed("__rsub__")
    __mul__ = _on_computed("__mul__")
    __rmul__ = _on_computed("__rmul__")
    __truediv__ = _on_computed("__truediv__")
    __rtruediv__ = _on_computed("__rtruediv__")
    __pow__ = _on_computed("__pow__")
    __rpow__ = _on_computed("__rpow__")
    __matmul__ = _on_computed("__matmul__")
    __rmatmul__ = _on_computed("__rmatmul__")
    __neg__ = _on_computed("__neg__")
    __lt__ = _on_computed("__lt__")
    __le__ = _on_computed("__le__")
    __gt__ = _on_computed("__gt__")
    __ge__ = _on_computed("__ge__")
    __len__ = _on_computed("__len__")
    __getitem__ = _on_computed("__getitem__")
    __setitem__ = _on_computed("__setitem__")


def _computed(value: Any) -> Any:
    return value.computed if isinstance(value, _LazyLogits) else value


def _lazy_forward(head: nn.Linear, hidden: Tensor) -> _LazyLogits:
    return _LazyLogits(head, hidden)


def _is_untouched(logits: Any) -> bool:
    return isinstance(logits, _LazyLogits) and "computed" not in vars(logits)


def _lazy_loss(model_loss: Any, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return the value of `model_loss`, which is computed in chunks if nothing has touched the logits."""
    # The first of the other arguments is the vocabulary's size.
    has_options = len(args) > 1 or any(kwargs.get(name) is not None for name in _LOSS_OPTIONS)
    if not _is_untouched(logits) or has_options:
        return model_loss(_computed(logits), labels, *args, **kwargs)
    return linear_cross_entropy(logits.hidden, logits.head, next_labels(labels))


def next_labels(labels: Tensor) -> Tensor:
    """Return for each token the label of the one after it, which is what it predicts."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def cross_entropy_of(logits: Any, targets: Tensor, denominator: Tensor) -> Tensor:
    """Return the summed cross-entropy over `denominator`, of logits that a model has given within `lazy_logits`."""
    if _is_untouched(logits):
        return linear_cross_entropy(logits.hidden, logits.head, targets, denominator)
    flat = _computed(logits).flatten(0, -2).float()
    return functional.cross_entropy(flat, targets.flatten(), reduction="sum") / denominator
