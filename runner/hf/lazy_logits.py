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
from runner.tasks.losses import linear_cross_entropy
from runner.tasks.task import IGNORED

_LOSS_ARGUMENTS = {"num_items_in_batch", "ignore_index", "shift_labels"}  # that would make it another loss


@contextmanager
def lazy_logits(model: Any) -> Iterator[None]:
    """Within it, a model with a plain output layer and the usual loss computes its logits only if it needs them."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    own_loss = getattr(model, "loss_function", None)
    is_plain = type(head) is nn.Linear and "forward" not in vars(head)
    if head is None or not is_plain or getattr(own_loss, "__name__", "") != "ForCausalLMLoss":
        yield
        return
    # Methods, since compiled code would take each new partial for another function, and be compiled again.
    head.forward, model.loss_function = MethodType(_stand_in, head), MethodType(_loss, own_loss)
    try:
        yield
    finally:
        del head.forward
        model.loss_function = own_loss


class _Logits:
    def __init__(self, head: nn.Linear, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden

    @cached_property
    def computed(self) -> Tensor:
        return functional.linear(self.hidden, self.head.weight, self.head.bias)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_computed, (args, kwargs or {}), leaf_type=cls)
        return function(*args, **kwargs)


def _stand_in(head: nn.Linear, hidden: Tensor) -> _Logits:
    return _Logits(head, hidden)


def _computed(value: Any) -> Any:
    return value.computed if isinstance(value, _Logits) else value


def _operator(name: str) -> Callable[..., Any]:
    return lambda logits, *others: getattr(logits.computed, name)(*others)


_ARITHMETIC = [f"{side}{name}" for name in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r")]
for _name in (*_ARITHMETIC, "neg", "lt", "le", "gt", "ge", "len", "getitem", "setitem"):
    setattr(_Logits, f"__{_name}__", _operator(f"__{_name}__"))


def _loss(own_loss: Any, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_untouched = isinstance(logits, _Logits) and "computed" not in vars(logits)
    if not is_untouched or len(args) > 1 or any(kwargs.get(name) is not None for name in _LOSS_ARGUMENTS):
        return own_loss(_computed(logits), labels, *args, **kwargs)
    return linear_cross_entropy(logits.hidden, logits.head, functional.pad(labels[..., 1:], (0, 1), value=IGNORED))
