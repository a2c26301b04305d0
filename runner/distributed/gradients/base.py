"""What every way of adding up gradients does."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward, Objective
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.optim.optimizers import parameters_of
from runner.optim.stepping import GradGuard, StepDecision, gradient_norm
from runner.runtime.torch_internals import foreach_div_, foreach_norm


class GradientSum:
    """Adds up the gradients of a batch's micro-batches. This class does it for one process, and subclasses for more.

    In an update, the engine calls `begin`. For each round it calls `begin_round`, and then `forward` and `backward`,
    or else `join_idle_round`. It ends with `finish` and `clip_and_step`. All of these are collective.
    """

    averages = True  # whether the processes' gradients are averaged. Else they are summed
    needs_dummies = False  # whether a process with fewer micro-batches than the others must still run both passes
    waits_in_backward = False  # whether every backward pass waits for the other processes
    may_repeat = False  # whether `finish` may ask for an update's passes to be made again
    must_repeat = False  # whether it has
    is_manual = False  # whether the task's forward call makes the backward passes and the steps

    def __init__(self, model: PreparedModel, sharding: Sharding, world: World) -> None:
        self._model = model
        self._sharding = sharding
        self._world = world
        self._wanted: Sequence[nn.Parameter] = ()  # the parameters that this update steps
        self._is_last_round = False
        self._is_idle_round = False
        self.needs_dummies |= world.expert.size > 1

    def begin(
        self, batch: SyncedBatch, objective: Objective, wanted: Sequence[nn.Parameter], with_dummies: bool
    ) -> list[MicroBatch | None]:
        """Begin an update of the `wanted` parameters, and return this process's micro-batch for each round.

        None stands for a round in which this process is idle, and still has to take part.
        """
        self._wanted = wanted
        rounds: list[MicroBatch | None] = list(batch.local.micro_batches)
        if with_dummies:
            rounds += [None] * (batch.local.rounds - len(rounds))
        return rounds

    def begin_round(self, is_last: bool, is_idle: bool) -> None:
        self._is_last_round = is_last
        self._is_idle_round = is_idle

    def forward(self, function: Forward, data: Any) -> Any:
        """Return `function(data)`, whose backward pass comes next."""
        return self._sharding.forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        """Add to the gradients of all parameters, or `only` of some."""
        if only is None:
            torch.autograd.backward(loss)
            return
        inputs = [parameter for parameter in only if parameter.requires_grad]
        if inputs:
            torch.autograd.backward(loss, inputs=inputs)

    def join_idle_round(self) -> None:
        """Take part in a round without running the task."""

    def finish(self) -> None:
        """Complete the sum. As in plain torch, a parameter that no micro-batch has used is left without a gradient."""

    def norm(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the norm of the whole gradient. `parameters` are the tensors that the optimizers hold."""
        if not self._model.splits:
            return gradient_norm(parameters, self._world.device)
        name_of = self._sharding.name_of
        gradients = {name_of(parameter): parameter.grad for parameter in parameters if parameter.grad is not None}
        norms = foreach_norm(list(gradients.values())) if gradients else []
        return self._norm_of_pieces(dict(zip(gradients, norms, strict=True)))

    def _norm_of_pieces(self, norms: Mapping[str, Tensor]) -> Tensor:
        """Return the whole gradient's norm, from those of this process's pieces by name. It adds in one order."""
        splits = self._model.splits
        world = self._world
        zero = torch.zeros((), device=world.device)
        parts = [norm.float() for name, norm in norms.items() if name not in splits]
        for axis in (world.tensor, world.expert):
            if axis.size > 1:
                own = [norm.float() for name, norm in norms.items() if name in splits and splits[name].axis is axis]
                parts += axis.concatenate(torch.linalg.vector_norm(torch.stack([zero, *own]))[None]).unbind()
        return torch.linalg.vector_norm(torch.stack([zero, *parts]))  # type: ignore[no-any-return]

    def _average_experts(self, gradients: Sequence[Tensor]) -> None:
        """Complete the average of experts' gradients over their replicas. Each has the tokens of several processes."""
        if gradients:
            foreach_div_(list(gradients), self._world.expert.size)

    def clip_and_step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        """Have the guard decide from the gradient's norm whether to clip or skip, and step the optimizers so."""
        decision = guard.decide(self.norm(parameters_of(*optimizers)))
        self._sharding.step(optimizers, decision)
        return decision

    def add_trainable(self) -> None:
        """Add up the gradients of the parameters that have just joined the training, too."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs to add as an unbroken run does."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave, under this way of adding or another."""

    def gather_gradients(self, but: Container[str] = ()) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name, whole value and whole gradient of each parameter that has one. Call it before the step."""
        for name, parameter in self._model.parameters.items():
            if name in self._model.freezing.joined and name not in but:
                gradient = self._gather_gradient(name)
                if gradient is not None:
                    yield name, self._sharding.gather_whole(parameter), self._sharding.join_pieces(name, gradient)

    def _gather_gradient(self, name: str) -> Tensor | None:
        return self._sharding.gather_gradient(name)

    def _unused_everywhere(self, unused_here: set[str], any_used_all: bool) -> set[str]:
        """Return the parameters that got no gradient on any rank. It needs no collective if some rank used them all."""
        if any_used_all:
            return set()
        return set.intersection(*self._world.gather(unused_here))
