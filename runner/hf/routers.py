"""The loss that keeps the experts of a mixture equally busy."""

import sys
from typing import Any

from torch import Tensor


def router_loss(model: Any, logits: tuple[Tensor, ...], mask: Tensor | None) -> Tensor:
    """Return what the model adds to its loss for these router logits, which have a row for each token."""
    balance = sys.modules[type(model).__module__].load_balancing_loss_func
    unscaled: Tensor = balance(logits, model.num_experts, model.num_experts_per_tok, mask)
    return unscaled * float(model.router_aux_loss_coef)
