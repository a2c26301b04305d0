"""The loss of a `transformers` language model without its whole logits, wherever that is the model's own loss.

The output layer returns a stand-in, which also notes if the model scales or caps it. A loss is then computed from it in
chunks. If the model does anything else with it, as to penalise large logits, they are computed after all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.nested import map_leaves
from runner.runtime.torch_internals import is_fake
from runner.tasks.losses import SplitOutputLayer, in_chunks, linear_cross_entropy, logits_of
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


def _noted_if_by_number(operator: str) -> Callable[..., Any]:
    """Return a method for `_LazyLogits` that puts an operator off if its other operand is a number."""

    def method(logits: Any, other: Any) -> Any:
        if isinstance(other, int | float) and _is_lazy(logits):
            return _LazyLogits(logits.head, logits.hidden, (*logits.steps, (operator, other)))
        return getattr(logits.computed, operator)(other)

    return method


class _LazyLogits:
    """Stands in for `head(hidden)`, and computes that when it is first used as a tensor.

    Each of the `steps` is a method of a tensor that is yet to be applied to every element, with its arguments.
    """

    def __init__(self, head: nn.Linear, hidden: Tensor, steps: tuple[tuple[Any, ...], ...] = ()) -> None:
        self.head = head
        self.hidden = hidden
        self.steps = steps

    def of(self, hidden: Tensor) -> Tensor:
        """Return the logits of some of the hidden states."""
        logits = logits_of(hidden, self.head)
        for method, *arguments in self.steps:
            logits = getattr(logits, method)(*arguments)
        return logits

    @cached_property
    def computed(self) -> Tensor:
        return self.of(self.hidden)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs and _is_lazy(args[0]):
            return cls(args[0].head, args[0].hidden, (*args[0].steps, ("tanh",)))
        args, kwargs = map_leaves(_computed, (args, kwargs or {}), leaf_type=cls)
        return function(*args, **kwargs)

    # Python looks operators up on the class, without asking `__getattr__`.
    __add__ = _on_computed("__add__")
    __radd__ = _on_computed("__radd__")
    __sub__ = _on_computed("__sub__")
    __rsub__ = _on_computed("__rsub__")
    __mul__ = _noted_if_by_number("__mul__")
    __rmul__ = _noted_if_by_number("__rmul__")
    __truediv__ = _noted_if_by_number("__truediv__")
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


def _is_lazy(logits: Any) -> bool:
    return isinstance(logits, _LazyLogits) and "computed" not in vars(logits)


def _lazy_loss(model_loss: Any, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return the value of `model_loss`, which is computed in chunks if nothing has touched the logits."""
    # The first of the other arguments is the vocabulary's size.
    has_options = len(args) > 1 or any(kwargs.get(name) is not None for name in _LOSS_OPTIONS)
    if not _is_lazy(logits) or has_options:
        return model_loss(_computed(logits), labels, *args, **kwargs)
    targets = next_labels(labels)
    if logits.steps:
        return cross_entropy_of(logits, targets, (targets != IGNORED).sum())
    return linear_cross_entropy(logits.hidden, logits.head, targets)


def next_labels(labels: Tensor) -> Tensor:
    """Return for each token the label of the one after it, which is what it predicts."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def cross_entropy_of(logits: Any, targets: Tensor, denominator: Tensor) -> Tensor:
    """Return the summed cross-entropy over `denominator`, of logits that a model has given within `lazy_logits`."""
    if _is_lazy(logits) and not logits.steps:
        return linear_cross_entropy(logits.hidden, logits.head, targets, denominator)
    return -log_probabilities(logits, targets, skips_ignored=False).sum() / denominator


def log_probabilities(logits: Any, targets: Tensor, temperature: float = 1.0, skips_ignored: bool = True) -> Tensor:
    """Return the log-probability of each target, and 0 where that is ignored. See `for_each_target`."""

    def of_chunk(chunk_targets: Tensor, chunk: Tensor) -> Tensor:
        chunk = chunk if temperature == 1 else chunk / temperature
        return -functional.cross_entropy(chunk, chunk_targets, reduction="none")

    return for_each_target(of_chunk, targets, [logits], skips_ignored)


def for_each_target(
    function: Callable[..., Tensor], targets: Tensor, logits: list[Any], skips_ignored: bool = True
) -> Tensor:
    """Return what `function` gives for each token, and 0 where its target is ignored, without the whole logits.

    Args:
        function: Gets the targets of some tokens, and then each model's logits for them in fp32.
        targets: For each row and token.
        logits: What each of the models has given within `lazy_logits`.
        skips_ignored: Whether to leave those tokens out. The host then waits for the device, to learn which they are.
    """
    length = targets.shape[1]  # a learned prompt comes before these tokens
    inputs = [(one.hidden if _is_lazy(one) else _computed(one))[:, -length:].flatten(0, 1) for one in logits]
    makers = [one.of if _is_lazy(one) else Tensor.float for one in logits]
    words = sum(one.head.out_features if _is_lazy(one) else one.shape[-1] for one in logits)

    def of_chunk(chunk_targets: Tensor, *chunks: Tensor) -> Tensor:
        return function(chunk_targets, *(make(chunk).float() for make, chunk in zip(makers, chunks, strict=True)))

    flat = targets.flatten()
    if skips_ignored and not is_fake(flat):
        places = (flat != IGNORED).nonzero()[:, 0]
        values = in_chunks(of_chunk, [tensor[places] for tensor in (flat, *inputs)], words)
        values = values.new_zeros(len(flat), *values.shape[1:]).index_put((places,), values)
    else:
        values = in_chunks(of_chunk, [flat, *inputs], words)
        values = values * (flat != IGNORED).view(-1, *[1] * (values.ndim - 1))
    return values.view(*targets.shape, *values.shape[1:])
