"""Makes the gradient of a mean over labels that of the whole batch, where the task has no `weight` to count them.

A micro-batch's count is known only after its forward call, and the batch's only after the last. So each gradient is
weighted by its own count, and the sum is divided by the batch's at the end, as a loss scale is. The host never waits.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.data.batch import MicroBatch
from runner.distributed.objective import Forward
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.tasks.cross_entropy import LabelCounts, call_counting_labels, scaled
from runner.tasks.outputs import Term


class _Counted(NamedTuple):
    """One of this process's micro-batches in the update that is under way."""

    weight: float
    counts: LabelCounts | None
    terms: list[Term]


class Denominator:
    """Keeps the counts for the updates of one optimizer. It is used only for batches of several micro-batches."""

    def __init__(self, world: World) -> None:
        self.is_needed: bool | None = None  # the run's first update shows whether the loss is such a mean
        self._world = world
        self._counts: LabelCounts | None = None  # of the latest forward call
        self._counted: list[_Counted] = []
        # A power of two near the last batch's labels for each sample. Dividing by it changes no bits, and keeps fp16
        # in its range.
        self._usual = torch.ones((), dtype=torch.float64, device=world.device)
        self._was_mixed = torch.zeros((), dtype=torch.bool, device=world.device)

    def for_a_repeat(self) -> "Denominator":
        """Return a denominator that gives the same factors, and whose counts nobody uses."""
        other = Denominator(self._world)
        other.load_state_dict(self.state_dict())
        return other

    def watched(self, micro: MicroBatch, function: Forward) -> Forward:
        """Return the function to call with this micro-batch."""

        def call(data: Any) -> Any:
            output, self._counts = call_counting_labels(function, data, micro.weight)
            return output

        return call

    def factor(self, micro: MicroBatch) -> Tensor:
        """Return what the gradient of the micro-batch that has just run is to be multiplied by, besides its share."""
        if self._counts is None:
            return 1 / self._usual
        return self._counts.denominator / micro.weight / self._usual

    def note(self, micro: MicroBatch, terms: list[Term]) -> None:
        """Take the values to log of the micro-batch that has just run."""
        self._counted.append(_Counted(micro.weight, self._counts, terms))

    def finish(self, batch_weight: float) -> tuple[Tensor, list[Term]]:
        """Return what the summed gradient is to be divided by, and this process's values to log. Collective."""
        counted = self._counted
        self._counted = []
        # These are whole numbers, or fp32 class weights, so their sums in fp64 do not depend on the order.
        sums = torch.zeros(3, dtype=torch.float64, device=self._world.device)
        for weight, counts, _ in counted:
            if counts:
                sums[0] += counts.denominator
                sums[1] += counts.labels
            else:
                sums += weight
        self._world.replicas.all_reduce(sums)
        denominator, count, weight_of_others = sums / (batch_weight * self._world.context.size)
        if self.is_needed is None:
            self.is_needed = bool(weight_of_others < 1)
        self._was_mixed |= (weight_of_others > 0) & (denominator != 1)

        terms: list[Term] = []
        for weight, counts, own_terms in counted:
            for name, value, share in own_terms:
                if counts and name not in counts.over_samples:
                    of_batch = denominator if name in counts.like_loss else count
                    value = scaled(value, (counts.of(name) / weight / of_batch).nan_to_num())
                terms.append((name, value, share))

        denominator = torch.where(denominator > 0, denominator, self._usual)  # with no labels, the gradient is zero
        divisor = denominator / self._usual
        self._usual = denominator / (2 * torch.frexp(denominator).mantissa)
        return divisor.float(), terms

    def check(self) -> None:
        """Raise if a batch has had micro-batches with such a loss and others without. It waits for the device."""
        if self._was_mixed:
            raise InputError(
                "In one batch, some micro-batches' loss was a mean cross-entropy over their labels, and that of others "
                "was not. Say how much each is to count, with a method weight(batch) of the task."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"is_needed": self.is_needed, "usual": self._usual}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_needed = state["is_needed"]
        self._usual = torch.full_like(self._usual, float(state["usual"]))
