"""torch's DistributedDataParallel: every process holds everything."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.freezing import trainable
from runner.distributed.strategy import Forward, Strategy
from runner.optim.optimizers import sparse_parameters
from runner.runtime.torch_internals import foreach_zero_, remove_ddp_hooks, without_buffer_broadcast


class Ddp(Strategy):
    """DDP waits for a gradient of every parameter. `_reduce` gives it zeros for those that a process did not use.

    `find_unused_parameters` would cost a walk of the graph and another collective in every step. Here, which
    parameters were used anywhere travels with the gradients, as the gradient of one more parameter.
    """

    def _wrap(self) -> None:
        super()._wrap()
        for parameter in self._parameters.values():  # DDP's own broadcast fails on a sparse buffer
            self._load(parameter, self._world.from_rank_zero(parameter))
        self._checkpoints = self._undo.enter_context(closing(ReentrantCheckpoints()))
        self._build()

    def _take_in(self, names: list[str]) -> None:
        super()._take_in(names)
        self._release()
        self._build()

    def _build(self) -> None:
        self._trainable = [parameter for parameter in self._parameters.values() if parameter.requires_grad]
        self._sparse = sparse_parameters(self._task)
        self._all_used = torch.ones(len(self._trainable), device=self._world.device)
        self._usage = nn.Parameter(torch.zeros_like(self._all_used))
        self._root.register_parameter("usage", self._usage)
        self._ddp = DistributedDataParallel(
            self._root, gradient_as_bucket_view=True, init_sync=False, **without_buffer_broadcast()
        )

        self._armed = False
        self._arrived: set[int] = set()  # in the latest backward pass
        self._repeated = False  # whether a gradient arrived twice in it
        self._used: set[int] = set()  # in any backward pass since the last reduction
        self._views: list[Tensor | None] = []  # of the buckets, for each parameter with a dense gradient
        self._zeroed: set[int] | None = None  # the gradients that began as zeros in their buckets
        self._accumulators = [torch.autograd.graph.get_gradient_edge(each).node for each in self._trainable]
        self._hooks = [node.register_hook(partial(self._note, index)) for index, node in enumerate(self._accumulators)]
        self._fix_buckets()

    def _fix_buckets(self) -> None:
        """DDP lays out its buckets after its first step, and the layout decides the order of additions.

        Left alone, the first step after a resume would round differently from the unbroken run's. So would one that
        did not accumulate in the buckets, since DDP then multiplies by 1/N where it would otherwise divide by N.
        """
        for _ in range(2):  # the first gives the layout, and the second the views of it
            self._ddp(lambda _: None, None)
            for parameter in (*reversed(self._trainable), self._usage):
                parameter.backward(self._zeros(parameter))
            self._note_views()
            self._root.zero_grad()
        self._used.clear()

    def _note_views(self) -> None:
        self._views = [None if each in self._sparse else each.grad for each in self._trainable]

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        remove_ddp_hooks(self._ddp)
        del self._ddp

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        if not torch.is_grad_enabled():
            return super()._forward(function, data)
        if not last and self._zeroed is None:
            self._accumulate_in_buckets()
        self._arrived.clear()
        self._repeated = False
        self._checkpoints.begin_pass()
        if not last:
            with self._ddp.no_sync():
                return self._ddp(function, data)
        with ExitStack() as stack:

            def call(data: Any) -> Any:
                output = function(data)
                # DDP sends a gradient when it first arrives. If more of it may come, `_reduce` sends them all.
                self._armed = not self._checkpoints.may_repeat_gradients()
                if not self._armed:
                    stack.enter_context(self._ddp.no_sync())
                return output

            return self._ddp(call, data)

    def _backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super()._backward(loss, only)
        self._checkpoints.end_pass(self._repeated)

    def _accumulate_in_buckets(self) -> None:
        """Gradients that begin as None would be a second copy, beside the buckets, until the last micro-batch."""
        empty = {
            index: view
            for index, view in enumerate(self._views)
            if view is not None and self._trainable[index].grad is None
        }
        self._zeroed = set(empty)
        if empty:
            foreach_zero_(list(empty.values()))
        for index, view in empty.items():
            self._trainable[index].grad = view

    def _reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        if not self._armed:  # this process had nothing to do, or has held its gradients back
            self._arrived.clear()
            self._ddp(lambda _: None, None)
        self._armed = False
        untouched = (self._zeroed or set()) - self._used
        used = [each.grad is not None and index not in untouched for index, each in enumerate(self._trainable)]
        late = [parameter for index, parameter in enumerate(self._trainable) if index not in self._arrived]
        usage = self._all_used if all(used) else torch.tensor(used, dtype=torch.float32).to(self._world.device)
        with trainable(late):
            torch.autograd.backward([*late, self._usage], [*map(self._zeros, late), usage.clone()])
        self._note_views()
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
        self._repeated |= index in self._arrived
        self._arrived.add(index)
        if gradients[0] is not None:
            self._used.add(index)

    def _zeros(self, parameter: nn.Parameter) -> Tensor:
        if parameter in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return parameter.new_zeros(()).expand(parameter.shape)
