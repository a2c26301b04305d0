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
from runner.distributed.model.buffers import set_buffer
from runner.distributed.objective import Forward, Objective
from runner.distributed.world import World
from runner.runtime.attributes import Place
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


class _Derivatives(NamedTuple):
    """What `global_loss` has given for the whole batch, and the gradients of its loss."""

    values: dict[str, Any]
    of_outputs: dict[str, Tensor]
    of_parameters: dict[str, Tensor]  # those that it uses itself, such as a temperature


class _Effects(NamedTuple):
    """What `global_loss` has done to the task, as when it fills a memory bank."""

    buffers: dict[str, tuple[Tensor | None, Tensor]]  # each one before and after
    attributes: dict[Place, Any]  # those that it has assigned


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
        self._may_have_teacher = any(not parameter.requires_grad for parameter in task.parameters())
        self._effects = _Effects({}, {})

    def objective(self, batch: SyncedBatch, plain: Objective) -> Objective:
        """Return an objective whose micro-batches' gradients add up to that of the whole batch's loss."""
        with forbid_global_loss_calls(self._task):
            if self._may_have_teacher:  # once, for the engine to learn which weights a forward call writes to
                self._may_have_teacher = False
                self._engine.dry_run(batch, plain.function)
            joined = self.join(self._engine.rehearse(batch, plain))
        seed = mix(plain.seed, _LOSS)

        def differentiate(_: None) -> _Derivatives:
            return self._differentiate(joined, seed, plain.guard.loss_scale)

        with torch.no_grad(), self._effects_put_off():
            values, gradients, own_gradients = self._engine.infer(differentiate, None)
        parameters = self._engine.sharding.gradient_receivers()

        def to_loss(micro: MicroBatch | None, outputs: Mapping[str, Tensor]) -> Any:
            if micro is None:  # a dummy, whose backward pass only has to reach the same parameters
                return sum(output.sum() for output in outputs.values() if output.requires_grad)
            rows = joined.rows[micro.index]
            # This has the gradient that the batch's loss has by way of this micro-batch's outputs.
            surrogate: Any = sum((outputs[name] * gradient[rows]).sum() for name, gradient in gradients.items())
            if rows.start == 0:  # the loss's own parameters get their gradient once
                for name, gradient in own_gradients.items():
                    surrogate = surrogate + (parameters[name] * gradient).sum()
            # The value is the batch's, and the engine will multiply the gradient by the micro-batch's share.
            only_gradient = (surrogate - surrogate.detach()) * (batch.weight / micro.weight)
            return values | {"loss": values["loss"] + only_gradient}

        return plain._replace(to_loss=to_loss)

    @contextmanager
    def _effects_put_off(self) -> Iterator[None]:
        """Keep for `finish` what a `with` block does to the task. The update's forward calls must not see it yet."""
        model = self._engine.model
        attributes = model.attributes.values()
        with model.buffers.preserved():
            before = {name: buffer.clone() for name, buffer in model.buffers.by_name().items()}
            yield
            buffers = {name: (before.get(name), now.clone()) for name, now in model.buffers.by_name().items()}
        assigned = {place: now for place, now in model.attributes.values().items() if now is not attributes.get(place)}
        model.attributes.assign({place: attributes[place] for place in assigned if place in attributes})
        self._effects = _Effects(buffers, assigned)

    def finish(self, skipped: Tensor) -> None:
        """Make the changes that `global_loss` made to the task. Those to buffers count only if the update does."""
        model = self._engine.model
        effects = self._effects
        self._effects = _Effects({}, {})
        model.attributes.assign(effects.attributes)
        buffers = model.buffers.by_name()
        for name, (before, after) in effects.buffers.items():
            if before is not None and before.shape == after.shape == buffers[name].shape:
                counts = (after != before).any() & (skipped == 0)
                buffers[name].data.copy_(torch.where(counts, after, buffers[name]))
            elif (before is None or before.shape != after.shape) and not skipped.item():
                set_buffer(self._task, name, after, self._world.device)

    def _differentiate(self, joined: Joined, seed: int, scale: Tensor | None) -> _Derivatives:
        """Call `global_loss` for the whole batch. It is the step's only call."""
        leaves = {}
        for name, output in joined.outputs.items():
            if output.is_floating_point():
                leaves[name] = output.detach().requires_grad_()
        with torch.enable_grad(), _calls_refused(self._sharded_blocks):
            values = self._call_loss(joined.outputs | leaves, seed)
            loss = loss_of(values)
            if scale is not None:
                loss = loss * scale

        receivers = self._engine.sharding.gradient_receivers()
        parameters = {name: parameter for name, parameter in receivers.items() if parameter.requires_grad}
        found = torch.autograd.grad(loss, [*leaves.values(), *parameters.values()], allow_unused=True)
        gradients = _unscaled(leaves, found[: len(leaves)], scale)
        own_gradients = _unscaled(parameters, found[len(leaves) :], scale)
        torch.clear_autocast_cache()

        detached = dict(values)
        for name, value in values.items():
            if isinstance(value, Tensor):
                detached[name] = value.detach()
        return _Derivatives(detached, gradients, own_gradients)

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


def _unscaled(names: Iterable[str], gradients: Iterable[Tensor | None], scale: Tensor | None) -> dict[str, Tensor]:
    """Return the gradients that there are by name, without the loss scale."""
    by_name = {}
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            by_name[name] = gradient if scale is None else gradient.float() / scale
    return by_name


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
