"""A loss over the whole batch, in the memory of one micro-batch.

The micro-batches are first run without gradients. Every process then computes the loss of all their outputs, and its
gradient with respect to them. In the update each micro-batch is run again, and its rows of that gradient go backward.
"""

import itertools
from collections.abc import Iterator, Mapping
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
from runner.tasks.task import forbid_global_loss_calls

_LOSS = 2**41  # in place of a micro-batch's index, for what the loss draws
_ADVICE = "With global_loss, forward must return a dict of tensors with a row for each sample."


class Joined(NamedTuple):
    """The outputs of all processes' micro-batches, in the batch's order."""

    outputs: dict[str, Tensor]
    rows: dict[int, slice]  # by the micro-batch's index


class GlobalLoss:
    """Runs a task's `global_loss`. Its public methods are collective."""

    def __init__(self, task: nn.Module, loss: Forward, engine: Engine, world: World) -> None:
        self._loss, self._engine, self._world = loss, engine, world
        self._task = task
        self._sharded_blocks = blocks_of(task) if engine.sharding.shards_weights else []

    def objective(self, batch: SyncedBatch, plain: Objective) -> Objective:
        """The objective whose micro-batches' gradients add up to that of the whole batch's loss."""
        with forbid_global_loss_calls(self._task):
            joined = self.join(self._engine.rehearse(batch, plain))
        seed = mix(plain.seed, _LOSS)
        with self._engine.inference():
            values, gradients = self._engine.infer(
                lambda _: self._gradients(joined, seed, plain.guard.loss_scale), None
            )

        def to_loss(micro: MicroBatch | None, outputs: Mapping[str, Tensor]) -> Any:
            if micro is None:
                return sum(each.sum() for each in outputs.values() if each.requires_grad)
            rows = joined.rows[micro.index]
            total: Any = sum((outputs[name] * gradient[rows]).sum() for name, gradient in gradients.items())
            if not rows.start:  # the loss's own parameters get their gradient once
                total = total + self._seeded(joined.outputs, seed)["loss"]
            # The value is the batch's, and the engine will multiply the gradient by the micro-batch's share.
            return values | {"loss": values["loss"] + (total - total.detach()) * (batch.weight / micro.weight)}

        return plain._replace(to_loss=to_loss)

    def _gradients(self, joined: Joined, seed: int, scale: Tensor | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
        leaves = {
            name: each.detach().requires_grad_() for name, each in joined.outputs.items() if each.is_floating_point()
        }
        with torch.enable_grad(), _not_called(self._sharded_blocks):
            values = self._seeded(joined.outputs | leaves, seed)
            loss = loss_of(values) if scale is None else loss_of(values) * scale
        found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True) if leaves else ()
        torch.clear_autocast_cache()
        gradients = {
            name: each if scale is None else each.float() / scale
            for name, each in zip(leaves, found, strict=True)
            if each is not None
        }
        return {name: each.detach() if isinstance(each, Tensor) else each for name, each in values.items()}, gradients

    def _seeded(self, outputs: dict[str, Tensor], seed: int) -> dict[str, Any]:
        seed_host_and_device(seed, self._world.device)
        return read_output(self._loss({name: each.clone() for name, each in outputs.items()}))  # it may change them

    def join(self, own: list[tuple[MicroBatch, Any]]) -> Joined:
        """From this process's micro-batches, each with what `forward` returned for it."""
        described = self._world.gather([(micro.index, _describe(outputs)) for micro, outputs in own])
        counts = _row_counts([each for theirs in described for each in theirs])
        most = max(sum(counts[index] for index, _ in theirs) for theirs in described)
        places: dict[int, slice] = {}
        for rank, theirs in enumerate(described):
            starts = itertools.accumulate((counts[index] for index, _ in theirs), initial=rank * most)
            places |= {
                index: slice(start, start + counts[index]) for (index, _), start in zip(theirs, starts, strict=False)
            }
        outputs = {}
        for name, (shape, dtype) in next(theirs for theirs in described if theirs)[0][1].items():
            padding = most - sum(counts[micro.index] for micro, _ in own), *shape[1:]
            part = torch.cat(
                [*(each[name] for _, each in own), torch.zeros(padding, dtype=dtype, device=self._world.device)]
            )
            if self._world.data.size > 1:
                part = self._world.data.concatenate(part.contiguous().view(torch.uint8)).view(dtype)
            outputs[name] = torch.cat([part[places[index]] for index in counts])
        ends = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
        return Joined(outputs, dict(zip(counts, itertools.starmap(slice, ends), strict=True)))


def _describe(outputs: Any) -> Any:
    """Each tensor's shape and type, or a text that says what is wrong. All processes then raise alike."""
    if not (isinstance(outputs, Mapping) and outputs):
        return f"The task returned a {type(outputs).__name__}."
    if others := [name for name, each in outputs.items() if not (isinstance(each, Tensor) and each.ndim)]:
        return f"The task's output {others[0]} has no rows. Compute it in global_loss, which may use any parameter."
    return {name: (list(each.shape), each.dtype) for name, each in outputs.items()}


def _row_counts(described: list[tuple[int, Any]]) -> dict[int, int]:
    counts, first = {}, described[0][1]
    for index, own in sorted(described, key=lambda each: each[0]):
        if faults := [each for each in (first, own) if isinstance(each, str)]:
            raise InputError(f"{faults[0]} {_ADVICE}")
        counts[index] = next(iter(own.values()))[0][0]
        if own != {name: ([counts[index], *shape[1:]], dtype) for name, (shape, dtype) in first.items()}:
            shapes = [{name: shape for name, (shape, _) in each.items()} for each in (first, own)]
            raise InputError(
                f"Two micro-batches' outputs, {shapes[0]} and {shapes[1]}, cannot be joined. {_ADVICE} Pad the rows "
                "to one size and type."
            )
    return counts


@contextmanager
def _not_called(blocks: list[nn.Module]) -> Iterator[None]:
    def refuse(block: nn.Module, _: Any) -> NoReturn:
        raise InputError(
            f"global_loss calls a {type(block).__name__}, which fsdp gathers on its own. Call it in forward, or use "
            "train.strategy=zero2."
        )

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(refuse, prepend=True))
        yield
