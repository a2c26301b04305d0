"""torch's DistributedDataParallel: every process holds everything."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.backends.base import Backend, Forward


class Ddp(Backend):
    """DDP waits for a gradient of every parameter. `reduce` gives it zeros for those that a process did not use.

    `find_unused_parameters` would cost a walk of the graph and another collective in every step. Here, which
    parameters were used anywhere travels with the gradients, as the gradient of one more parameter.
    """

    def _wrap(self) -> None:
        super()._wrap()
        for parameter in self.parameters.values():  # DDP's own broadcast fails on a sparse buffer
            self.write(parameter, self.world.from_rank_zero(parameter))
        self._trainable = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        self._all_used = torch.ones(len(self._trainable), device=self.world.device)
        self._usage = nn.Parameter(torch.zeros_like(self._all_used))
        self.passes.register_parameter("usage", self._usage)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(self.passes, gradient_as_bucket_view=True, init_sync=False, **options)

        self._armed = False
        self._arrived: set[int] = set()  # in the latest pass
        self._used: set[int] = set()  # in any pass since the last reduction
        self._views: list[Tensor | None] = []  # of the buckets, for each parameter whose gradient has been in one
        self._zeroed: set[int] | None = None  # the gradients that began as zeros in their buckets
        self._accumulators = [torch.autograd.graph.get_gradient_edge(each).node for each in self._trainable]
        self._hooks = [node.register_hook(partial(self._note, index)) for index, node in enumerate(self._accumulators)]
        self._fix_buckets()

    def _fix_buckets(self) -> None:
        """DDP lays out its buckets after its first step, and the layout decides the order of additions.

        Left alone, the first step after a resume would round differently from the unbroken run's.
        """
        self._ddp(lambda _: None, None)
        for parameter in (*reversed(self._trainable), self._usage):
            parameter.backward(self._zeros(parameter))
        self.passes.zero_grad()
        self._used.clear()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        del self._ddp
        super().close()

    def forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(function, data)
        if not last and self._zeroed is None:
            self._accumulate_in_buckets()
        self._armed = last
        self._arrived.clear()
        with nullcontext() if last else self._ddp.no_sync():
            return self._ddp(function, data)

    def _accumulate_in_buckets(self) -> None:
        """Gradients that begin as None would be a second copy, beside the buckets, until the last pass."""
        empty = {
            index: view
            for index, view in enumerate(self._views)
            if view is not None and self._trainable[index].grad is None
        }
        self._zeroed = set(empty)
        if empty:
            torch._foreach_zero_(list(empty.values()))
        for index, view in empty.items():
            self._trainable[index].grad = view

    def reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        if not self._armed:  # this process had nothing to do
            self.forward(lambda _: None, None, last=True)
        self._armed = False
        untouched = (self._zeroed or set()) - self._used
        used = [each.grad is not None and index not in untouched for index, each in enumerate(self._trainable)]
        late = [parameter for index, parameter in enumerate(self._trainable) if index not in self._arrived]
        usage = self._all_used if all(used) else torch.tensor(used, dtype=torch.float32).to(self.world.device)
        torch.autograd.backward([*late, self._usage], [*map(self._zeros, late), usage.clone()])
        self._views = [None if id(each) in self.optimizers.sparse else each.grad for each in self._trainable]
        self._zeroed = None
        self._used.clear()
        if not all(used):
            self._drop_unused(used, {id(parameter) for parameter in parameters})
        self._usage.grad = None

    def _drop_unused(self, used_here: list[bool], wanted: set[int]) -> None:
        """As in plain torch, a parameter that nothing used has no gradient, so the optimizer leaves it alone."""
        assert self._usage.grad is not None
        in_doubt = any(id(each) in wanted and not used for each, used in zip(self._trainable, used_here, strict=True))
        used_anywhere = self._usage.grad.tolist() if in_doubt else used_here
        for parameter, used in zip(self._trainable, used_anywhere, strict=True):
            if not used:
                parameter.grad = None

    def _note(self, index: int, _: Any, gradients: tuple[Tensor | None, ...]) -> None:
        self._arrived.add(index)
        if gradients[0] is not None:
            self._used.add(index)

    def _zeros(self, parameter: nn.Parameter) -> Tensor:
        zeros = torch.zeros_like(parameter)
        return zeros.to_sparse(1) if id(parameter) in self.optimizers.sparse else zeros
