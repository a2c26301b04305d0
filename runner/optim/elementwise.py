"""Which optimizers, and which pieces of their state, treat each element or each matrix alone, and so may be sharded.

No list of optimizers could be complete. So an optimizer is tried: small copies of it train the same few numbers in two
arrangements, and the results are compared.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.optim.optimizers import settings_of
from runner.runtime.collectives import collectives_refused

_TRIAL_ELEMENTS = 24
_TRIAL_STEPS = 12
# These hold one number each, so beside a parameter that is a scalar they have its shape by chance.
_SCALAR_STATE_KEYS = ("step", "mu_product", "eta", "mu")


class _Assignment(NamedTuple):
    """The parameters of one copy of an optimizer in a trial."""

    held: list[nn.Parameter]
    with_gradient: list[nn.Parameter]


class _Arrangement(NamedTuple):
    """One way to train a trial's numbers."""

    cut: Callable[[Tensor], Sequence[Tensor]]  # makes the parameters, or their gradients, of a flat tensor
    assign: Callable[[list[nn.Parameter]], list[_Assignment]]  # gives the parameters to copies of the optimizer


def is_elementwise(optimizer: Optimizer, across_processes: bool = True) -> bool:
    """Return whether an optimizer moves a matrix just as it moves the matrix's flat pieces.

    With `across_processes`, each piece has an optimizer of its own, which sees no sum over the other pieces.
    """
    whole = _Arrangement(_as_one_matrix, _one_optimizer_for_all)
    if across_processes:
        in_pieces = _Arrangement(_as_flat_pieces, _one_optimizer_for_each)
    else:
        in_pieces = _Arrangement(_as_flat_pieces, _one_optimizer_for_all)
    return _moves_alike(optimizer, whole, in_pieces)


def steps_each_alone(optimizer: Optimizer) -> bool:
    """Return whether an optimizer moves a whole matrix in one way, whichever others have a gradient beside it."""
    together = _Arrangement(_as_two_matrices, _one_optimizer_for_all)
    apart = _Arrangement(_as_two_matrices, _one_gradient_for_each_optimizer)
    return _moves_alike(optimizer, together, apart)


def _as_one_matrix(flat: Tensor) -> Sequence[Tensor]:
    return [flat.view(4, 6)]


def _as_two_matrices(flat: Tensor) -> Sequence[Tensor]:
    return [flat[:12].view(3, 4), flat[12:].view(6, 2)]


def _as_flat_pieces(flat: Tensor) -> Sequence[Tensor]:
    pieces: Sequence[Tensor] = flat.split(7)
    return pieces


def _one_optimizer_for_all(parameters: list[nn.Parameter]) -> list[_Assignment]:
    return [_Assignment(held=parameters, with_gradient=parameters)]


def _one_optimizer_for_each(parameters: list[nn.Parameter]) -> list[_Assignment]:
    return [_Assignment(held=[parameter], with_gradient=[parameter]) for parameter in parameters]


def _one_gradient_for_each_optimizer(parameters: list[nn.Parameter]) -> list[_Assignment]:
    """Give every optimizer all parameters, and the gradient of one. A last one gets no gradient at all."""
    assignments = [_Assignment(held=parameters, with_gradient=[parameter]) for parameter in parameters]
    assignments.append(_Assignment(held=parameters, with_gradient=[]))
    return assignments


def _moves_alike(optimizer: Optimizer, first: _Arrangement, second: _Arrangement) -> bool:
    """Return whether copies of an optimizer move the same numbers equally far in two arrangements."""
    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in settings_of(optimizer.defaults).items() if key in accepted}
    options["lr"] = 1.0

    generator = torch.Generator().manual_seed(0)
    start, trend, *noises = torch.randn(2 + _TRIAL_STEPS, _TRIAL_ELEMENTS, generator=generator)
    start = start / 100  # so that the smallest steps show
    gradients = [trend + noise for noise in noises]

    try:
        with torch.random.fork_rng([]), collectives_refused(lambda _: RuntimeError()):
            expected = _train(kind, options, first, start, gradients) - start
            actual = _train(kind, options, second, start, gradients) - start
        largest_difference = (expected - actual).abs().max()
        return bool(largest_difference <= 1e-4 * expected.abs().max())
    except (ValueError, TypeError, RuntimeError, AssertionError, LookupError):  # Muon takes only matrices, and so on
        return False


def _train(
    kind: Callable[..., Any], options: dict[str, Any], arrangement: _Arrangement, start: Tensor, gradients: list[Tensor]
) -> Tensor:
    """Make one step for each gradient with new optimizers of this kind, and return the numbers as a flat tensor."""
    parameters = [nn.Parameter(piece.clone()) for piece in arrangement.cut(start)]
    assignments = arrangement.assign(parameters)
    optimizers = [kind(assignment.held, **options) for assignment in assignments]
    for optimizer in optimizers:
        if has_modes(optimizer):
            optimizer.train()

    for gradient in gradients:
        for optimizer, assignment in zip(optimizers, assignments, strict=True):
            with_gradient = set(assignment.with_gradient)
            for parameter, piece in zip(parameters, arrangement.cut(gradient), strict=True):
                parameter.grad = piece.clone() if parameter in with_gradient else None
            optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


def is_elementwise_state(key: str, value: Any, shape: Sequence[int]) -> bool:
    """Return whether a piece of optimizer state has a value for each element, and so is sharded with its parameter."""
    return isinstance(value, Tensor) and value.shape == tuple(shape) and key not in _SCALAR_STATE_KEYS


def placed(state: Mapping[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """Return a copy of a parameter's optimizer state, with each piece on the device where torch keeps it."""
    return {key: _placed_piece(key, value, parameter, optimizer) for key, value in state.items()}


def _placed_piece(key: str, value: Any, parameter: Tensor, optimizer: Optimizer) -> Any:
    if isinstance(value, list):
        return [_placed_piece(key, item, parameter, optimizer) for item in value]
    if not isinstance(value, Tensor):
        return value
    if is_elementwise_state(key, value, parameter.shape):
        # A fused kernel takes it to have the parameter's strides.
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    counts_steps_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    if key == "step" and not counts_steps_on_device:
        return value.to("cpu", copy=True)
    return value.to(parameter.device, copy=True)


def has_modes(optimizer: Any) -> bool:
    """Return whether an optimizer has `train()` and `eval()`, which switch the weights between two points."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
