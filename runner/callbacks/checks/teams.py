"""Whether the processes that share a micro-batch under `train.parallel` read the same one, and learn the same."""

import torch
from torch import Tensor

from runner.checkpoint.renaming import listed
from runner.data.nested import tensors_in
from runner.distributed.engine import Engine
from runner.distributed.fingerprint import hash_of
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.runtime.torch_internals import is_compiled_node, is_split_node, weight_uses
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.run import Run

_COMPARED_UPDATES = 2  # in the first, half of a new adapter has no gradient
_TOLERANCE = 0.01  # of a gradient's norm, for kernels that are not deterministic
_NOISE = 1e-4  # as a share of the largest norm


class TeamsAgree(Callback):
    """Each process reads its team's samples itself. This compares them after a launch's 1st, 2nd, 4th... step."""

    def __init__(self, batch: CurrentBatch, world: World) -> None:
        self._batch = batch
        self._world = world
        self._steps_begun = 0
        self._is_due = False

    def before_step(self, run: Run) -> None:
        self._steps_begun += 1
        self._is_due = self._steps_begun.bit_count() == 1

    def after_step(self, run: Run) -> None:
        if not self._is_due:
            return
        tensors = tensors_in([micro.data for micro in self._batch.synced.local.micro_batches])
        hashes = self._world.gather(hash_of((str(number), tensor, 0) for number, tensor in enumerate(tensors)))
        team_size = self._world.data.stride
        for rank, value in enumerate(hashes):
            first = rank - rank % team_size
            if value != hashes[first]:
                raise InputError(
                    f"Ranks {first} and {rank} share a micro-batch under train.parallel, but have different tensors "
                    "for it. Have the data and the handlers draw only from torch's, NumPy's or Python's global "
                    "generator, and not look at the rank."
                )


class WholeWeightsAgree(Callback, Observer):
    """Under `tensor`, a weight that stays whole must get the same gradient on all processes that split the layers."""

    def __init__(self, engine: Engine, world: World) -> None:
        self._engine = engine
        self._world = world
        self._updates = 0

    def before_run(self, run: Run) -> None:
        self._engine.observers.append(self)

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        self._updates += 1
        if self._updates > _COMPARED_UPDATES:
            return
        gradients = self._engine.gradients.gather_gradients(but=self._engine.model.splits)
        own = {name: float(torch.linalg.vector_norm(gradient.float())) for name, _, gradient in gradients}
        first, *others = self._world.gather(own)[: self._world.tensor.size]
        noise = _NOISE * max(first.values(), default=0)
        differing = [
            name
            for name, norm in first.items()
            if any(abs(other.get(name, 0) - norm) > _TOLERANCE * norm + noise for other in others)
        ]
        if differing:
            raise InputError(
                f"Under train.parallel.tensor, {listed(differing)} stays whole, but each process has only its share of "
                "the gradient. Call runner.parallel.sum_gradients on that layer in parallelize, or set tensor to 1."
            )


class PiecesStayInside(Callback, Observer):
    """Refuses a loss that uses a split weight outside its layer, as a penalty does. It would count only one piece."""

    def __init__(self, engine: Engine, world: World) -> None:
        self._engine = engine
        self._world = world
        self._used: list[str] = []
        self._is_checked = False

    def before_run(self, run: Run) -> None:
        self._engine.observers.append(self)

    def forward_done(self, loss: Tensor) -> None:
        if self._is_checked:
            return
        model = self._engine.model
        uses = weight_uses(loss, stops_at=lambda node: is_split_node(node) or is_compiled_node(node))
        used_directly = {weight for weight, _ in uses}
        self._used = [name for name in model.splits if model.parameters[name] in used_directly]

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        if used := max(self._world.gather(self._used)):
            raise InputError(
                f"The loss uses {listed(used)} directly, of which train.parallel leaves each process only a piece. "
                "For a penalty, use optimizer.weight_decay."
            )
