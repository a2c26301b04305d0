"""A loss over the whole batch, in the memory of one micro-batch.

The micro-batches are first run without gradients. Every process then computes the loss of all their outputs, and its
gradient with respect to them. In the update each micro-batch is run again, and its rows of that gradient go backward.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.engine import Engine
from runner.distributed.model.blocks import blocks_of
from runner.distributed.objective import Forward, Objective
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.seeds import mix, seed_host_and_device
from runner.tasks.outputs import loss_of, read_output
from runner.tasks.task import RENAME_GLOBAL_LOSS, forbid_global_loss_calls

_LOSS = 2**41  # in place of a micro-batch's index, for what the loss draws
_ADVICE = f"With global_loss, forward must return a dict of tensors with a row for each sample. {RENAME_GLOBAL_LOSS}"

_Shapes = dict[str, tuple[list[int], torch.dtype]]  # the shape and type of each output of a micro-batch


class Joined(NamedTuple):
    """The outputs of all processes' micro-batches, in the batch's order."""

    outputs: dict[str, Tensor]
    rows: dict[int, slice]  # by the micro-batch's index


class GlobalLoss:
    """Runs a task's `global_loss`. Its public methods are collective.

    Args:
        task: The user's module.
        loss: Its `global_loss`.
        engine: Runs the micro-batches.
        world: The processes.
    """

    def __init__(self, task: nn.Module, loss: Forward, engine: Engine, world: World) -> None:
        self._task = task
        self._loss = loss
        self._engine = engine
        self._world = world
        self._sharded_blocks = blocks_of(task) if engine.sharding.shards_weights else []

    def objective(self, batch: SyncedBatch, plain: Objective) -> Objective:
        """Return an objective whose micro-batches' gradients add up to that of the whole batch's loss."""
        with forbid_global_loss_calls(self._task):
            joined = self.join(self._engine.rehearse(batch, plain))
        seed = mix(plain.seed, _LOSS)

        def differentiate(_: None) -> tuple[dict[str, Any], dict[str, Tensor]]:
            return self._values_and_gradients(joined, seed, plain.guard.loss_scale)

        with self._engine.inference():
            values, gradients = self._engine.infer(differentiate, None)

        def to_loss(micro: MicroBatch | None, outputs: Mapping[str, Tensor]) -> Any:
            if micro is None:  # a dummy, whose backward pass only has to reach the same parameters
                return sum(output.sum() for output in outputs.values() if output.requires_grad)
            rows = joined.rows[micro.index]
            # This has the gradient that the batch's loss has by way of this micro-batch's outputs.
            surrogate: Any = sum((outputs[name] * gradient[rows]).sum() for name, gradient in gradients.items())
            if rows.start == 0:  # the loss's own parameters get their gradient once
                surrogate = surrogate + self._call_loss(joined.outputs, seed)["loss"]
            # The value is the batch's, and the engine will multiply the gradient by the micro-batch's share.
            only_gradient = (surrogate - surrogate.detach()) * (batch.weight / micro.weight)
            return values | {"loss": values["loss"] + only_gradient}

        return plain._replace(to_loss=to_loss)

    def _values_and_gradients(
        self, joined: Joined, seed: int, scale: Tensor | None
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return what `global_loss` gives for the whole batch, and the loss's gradient for each output that it uses."""
        leaves = {}
        for name, output in joined.outputs.items():
            if output.is_floating_point():
                leaves[name] = output.detach().requires_grad_()
        with torch.enable_grad(), _calls_refused(self._sharded_blocks):
            values = self._call_loss(joined.outputs | leaves, seed)
            loss = loss_of(values)
            if scale is not None:
                loss = loss * scale

        gradients = {}
        if leaves:
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            for name, gradient in zip(leaves, found, strict=True):
                if gradient is not None:
                    gradients[name] = gradient if scale is None else gradient.float() / scale
        torch.clear_autocast_cache()

        detached = dict(values)
        for name, value in values.items():
            if isinstance(value, Tensor):
                detached[name] = value.detach()
        return detached, gradients

    def _call_loss(self, outputs: dict[str, Tensor], seed: int) -> dict[str, Any]:
        """Return what `global_loss` gives for these outputs, with the random numbers that follow from `seed`."""
        seed_host_and_device(seed, self._world.device)
        copies = {name: output.clone() for name, output in outputs.items()}  # it may change them
        return read_output(self._loss(copies))

    def join(self, results: list[tuple[MicroBatch, Any]]) -> Joined:
        """Return the whole batch's outputs, given this process's micro-batches, each with what `forward` returned."""
        described = [(micro.index, _describe(outputs)) for micro, outputs in results]
        described_by_rank = self._world.gather(described)
        descriptions: dict[int, Any] = {}  # what `_describe` gave, by the micro-batch's index
        for described_of_rank in described_by_rank:
            descriptions.update(described_of_rank)
        counts = _row_counts(descriptions)

        # Each process sends as many rows as the one that has most. `sent_rows` says where a micro-batch's arrive.
        indices_by_rank = [[index for index, _ in described_of_rank] for described_of_rank in described_by_rank]
        totals_by_rank = [sum(counts[index] for index in indices) for indices in indices_by_rank]
        most_rows = max(totals_by_rank)
        sent_rows: dict[int, slice] = {}
        for rank, indices in enumerate(indices_by_rank):
            sent_rows |= _consecutive_rows(indices, counts, start=rank * most_rows)
        missing_rows = most_rows - sum(counts[micro.index] for micro, _ in results)

        joined = {}
        first_shapes: _Shapes = next(iter(descriptions.values()))
        for name, (shape, dtype) in first_shapes.items():
            parts = [outputs[name] for _, outputs in results]
            parts.append(torch.zeros((missing_rows, *shape[1:]), dtype=dtype, device=self._world.device))
            sent = torch.cat(parts)
            if self._world.data.size > 1:
                sent = self._world.data.concatenate(sent.contiguous().view(torch.uint8)).view(dtype)
            joined[name] = torch.cat([sent[sent_rows[index]] for index in counts])
        return Joined(joined, _consecutive_rows(counts.keys(), counts, start=0))


def _describe(outputs: Any) -> _Shapes | str:
    """Return each output's shape and type, or a text that says what is wrong, so that all processes raise alike."""
    if not isinstance(outputs, Mapping) or not outputs:
        return f"The task returned a {type(outputs).__name__}."
    shapes = {}
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or output.ndim == 0:
            return f"The task's output {name} has no rows. Compute it in global_loss, which may use any parameter."
        shapes[name] = (list(output.shape), output.dtype)
    return shapes


def _row_counts(descriptions: Mapping[int, _Shapes | str]) -> dict[int, int]:
    """Return each micro-batch's number of rows, in the order of their indices. Raise if they cannot be joined."""
    first = next(iter(descriptions.values()))
    if isinstance(first, str):
        raise InputError(f"{first} {_ADVICE}")
    counts = {}
    for index in sorted(descriptions):
        shapes = descriptions[index]
        if isinstance(shapes, str):
            raise InputError(f"{shapes} {_ADVICE}")
        leading_shape, _ = next(iter(shapes.values()))
        count = leading_shape[0]
        expected = {name: ([count, *shape[1:]], dtype) for name, (shape, dtype) in first.items()}
        if shapes != expected:
            raise InputError(
                f"Two micro-batches' outputs, {_without_types(first)} and {_without_types(shapes)}, cannot be joined. "
                f"Pad the rows to one size and type. {_ADVICE}"
            )
        counts[index] = count
    return counts


def _without_types(shapes: _Shapes) -> dict[str, list[int]]:
    return {name: shape for name, (shape, _) in shapes.items()}


def _consecutive_rows(indices: Iterable[int], counts: Mapping[int, int], start: int) -> dict[int, slice]:
    """Return the rows of these micro-batches, if they lie one after another from the row `start` on."""
    rows = {}
    for index in indices:
        rows[index] = slice(start, start + counts[index])
        start += counts[index]
    return rows


@contextmanager
def _calls_refused(blocks: list[nn.Module]) -> Iterator[None]:
    """Raise if a `with` block calls one of these modules."""

    def refuse(block: nn.Module, _: Any) -> NoReturn:
        raise InputError(
            f"global_loss calls a {type(block).__name__}, which fsdp gathers on its own. Call it in forward, or use "
            "train.strategy=zero2."
        )

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(refuse, prepend=True))
        yield
