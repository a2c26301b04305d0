"""ZeRO's stages 1 and 2 under `train.exact`. DeepSpeed shards the optimizer's state and shares the new weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.distributed import deepspeed_internals
from runner.distributed.gradients.exact.ordered_sum import aligned
from runner.distributed.gradients.exact.strategy import Exact
from runner.distributed.sharding.windows import Place, step_shards
from runner.distributed.sharding.zero import Zero
from runner.distributed.strategy import Forward, Strategy
from runner.optim.stepping import GradGuard, StepDecision
from runner.runtime import console

_STILL_USED = ("stage", "allgather_partitions", "allgather_bucket_size")


class ExactZero(Exact, Zero):
    """The exchange takes the gradients, so they are sharded under either stage. Parameters are stepped one by one."""

    _keeps_whole_gradients = False

    def _partition(self, settings: dict[str, Any]) -> None:
        """DeepSpeed lays the parameters end to end. Padding gives each the alignment that it has on its own."""
        super()._partition(settings)
        assert not isinstance(self._train.deepspeed, str)
        own = (self._train.deepspeed or {}).get("zero_optimization") or {}
        if unused := [key for key in own if key not in _STILL_USED]:
            console.warn(f"train.exact moves the gradients itself, so DeepSpeed's {', '.join(unused)} will do nothing.")
        settings["zero_optimization"] = {
            key: settings["zero_optimization"][key] for key in _STILL_USED if key in own
        } | {"stage": settings["zero_optimization"]["stage"]}
        paddings = nn.ParameterList()
        self._root.add_module("paddings", paddings)
        for group in self._optimizer.param_groups:
            padded = []
            for parameter in group["params"]:
                padded.append(parameter)
                if gap := aligned(parameter.numel()) - parameter.numel():
                    paddings.append(parameter.new_zeros(gap))
                    padded.append(paddings[-1])
            group["params"] = padded

    def _keep_in_step(self) -> None:
        deepspeed_internals.ignore_gradients(self._engine)
        self._parts = {name: self._stepped(name) for name in self._trained.values()}

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        return Strategy._forward(self, function, data)

    def _hand_over(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            flat, place = self._pieces.flats[name], self._pieces.place_of(name)
            if flat.grad is None:
                flat.grad = torch.zeros_like(flat)
            flat.grad[place] = gradient.view(-1)[self._parts[name]]

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        name = self._trained[parameter]
        if name in self._unused_names:
            return None
        whole, held = torch.zeros_like(parameter), self._pieces.flats[name].grad
        assert held is not None
        whole.view(-1)[self._parts[name]] = held[self._pieces.place_of(name)]
        dist.all_reduce(whole)  # each element is added only to zeros
        return whole

    def _step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        decision, pieces = guard.decide(self._whole_norm), self._pieces
        self._refresh_master()
        pieces.split()
        with pieces.in_place_of_flats(self._unused_names) as held:
            places = {
                each: Place(self._parts[name].start, self._parameters[name].numel()) for name, each in held.items()
            }
            step_shards(self._optimizer, decision, places)
        self._optimizer.zero_grad()
        deepspeed_internals.share_weights(self._engine)
        return decision
