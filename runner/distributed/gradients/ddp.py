"""Gradients that torch's DistributedDataParallel averages, in the last micro-batch's backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.gradients.base import GradientSum
from runner.distributed.gradients.reentrant import ReentrantCheckpoints
from runner.distributed.model.freezing import trainable
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.optim.optimizers import sparse_parameters
from runner.runtime.torch_internals import foreach_zero_, remove_ddp_hooks, without_buffer_broadcast


class DdpSum(GradientSum):
    """DDP waits for a gradient of every parameter, so `finish` gives it zeros for those that a process did not use.

    `find_unused_parameters` would cost a walk of the graph and another collective in every step. Here, which
    parameters were used anywhere travels with the gradients, as the gradient of one more parameter.
    """

    def __init__(self, model: PreparedModel, sharding: Sharding, world: World, undo: ExitStack) -> None:
        super().__init__(model, sharding, world)
        self._checkpoints = undo.enter_context(closing(ReentrantCheckpoints()))
        self._unwrap = undo.enter_context(ExitStack())
        self._wrap()

    def add_trainable(self) -> None:
        self._unwrap.close()
        self._wrap()

    def _wrap(self) -> None:
        """Build DDP for the parameters that are trainable now. The sets below hold their indices."""
        model = self._model
        trainable = {name: parameter for name, parameter in model.parameters.items() if parameter.requires_grad}
        self._experts = [parameter for name, parameter in trainable.items() if model.is_expert(name)]
        self._trainable = [parameter for name, parameter in trainable.items() if not model.is_expert(name)]
        self._sparse = sparse_parameters(self._model.task)
        self._all_used = torch.ones(len(self._trainable), device=self._world.device)
        self._usage = nn.Parameter(torch.zeros_like(self._all_used))
        self._model.root.register_parameter("usage", self._usage)
        for parameter in self._experts:  # they have other replicas, and DDP takes only what is trainable now
            parameter.requires_grad_(False)
        self._ddp = DistributedDataParallel(
            self._model.root,
            process_group=self._world.replicas.group,
            gradient_as_bucket_view=True,
            init_sync=False,
            **without_buffer_broadcast(),
        )
        for parameter in self._experts:
            parameter.requires_grad_(True)
        self._unwrap.callback(self._drop_ddp)

        self._is_armed = False  # whether DDP sends the gradients in the coming backward pass
        self._arrived: set[int] = set()  # in the latest backward pass
        self._has_repeated = False  # whether a gradient arrived twice in it
        self._used: set[int] = set()  # in any backward pass of this update
        self._zeroed: set[int] | None = None  # the gradients that began this update as zeros in their buckets
        self._bucket_views: list[Tensor | None] = []  # for each parameter with a dense gradient
        # They must be held, or autograd makes new ones without the hooks.
        self._accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in self._trainable]
        for index, node in enumerate(self._accumulators):
            self._unwrap.callback(node.register_hook(partial(self._note_arrival, index)).remove)
        self._fix_buckets()

    def _drop_ddp(self) -> None:
        remove_ddp_hooks(self._ddp)
        del self._ddp

    def _fix_buckets(self) -> None:
        """Have DDP lay out its buckets now, and not after its first step. The layout decides the order of additions.

        Left alone, the first step after a resume would round differently from the unbroken run's. So would one that
        did not accumulate in the buckets, since DDP then multiplies by 1/N where it would otherwise divide by N.
        """
        for _ in range(2):  # the first pass gives the layout, and the second the views of it
            self._arm()
            for parameter in (*reversed(self._trainable), self._usage):
                parameter.backward(self._zeros_like(parameter))
            self._note_bucket_views()
            self._model.root.zero_grad()
        self._used.clear()

    def forward(self, function: Forward, data: Any) -> Any:
        if not self._is_last_round and self._zeroed is None:
            self._accumulate_in_buckets()
        self._arrived.clear()
        self._has_repeated = False
        self._checkpoints.begin_pass()
        if not self._is_last_round:
            with self._ddp.no_sync():
                return self._ddp(function, data)

        with ExitStack() as stack:

            def call(data: Any) -> Any:
                output = function(data)
                # DDP sends a gradient when it first arrives. If more of it may come, `finish` sends them all.
                self._is_armed = not self._checkpoints.may_repeat_gradients()
                if not self._is_armed:
                    stack.enter_context(self._ddp.no_sync())
                return output

            return self._ddp(call, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super().backward(loss, only)
        self._checkpoints.end_pass(self._has_repeated)

    def finish(self) -> None:
        if not self._is_armed:  # this process had nothing to do, or has held its gradients back
            self._arrived.clear()
            self._arm()
        self._is_armed = False

        untouched = (self._zeroed or set()) - self._used
        used = [
            parameter.grad is not None and index not in untouched for index, parameter in enumerate(self._trainable)
        ]
        usage = self._all_used if all(used) else torch.tensor(used, dtype=torch.float32).to(self._world.device)
        missing = [parameter for index, parameter in enumerate(self._trainable) if index not in self._arrived]
        with trainable(missing):
            torch.autograd.backward([*missing, self._usage], [*map(self._zeros_like, missing), usage.clone()])

        self._note_bucket_views()
        self._zeroed = None
        self._used.clear()
        if not all(used):
            self._drop_unused(used)
        self._usage.grad = None
        self._reduce_experts()

    def _reduce_experts(self) -> None:
        wanted = set(self._wanted) if self._experts else set()
        gradients = [
            parameter.grad for parameter in self._experts if parameter in wanted and parameter.grad is not None
        ]
        replicas = self._world.expert_replicas
        for gradient in gradients:
            replicas.all_reduce(gradient.div_(replicas.size))
        self._average_experts(gradients)

    def _arm(self) -> None:
        """Have DDP expect a backward pass, without running the task."""
        self._ddp(lambda _: None, None)

    def _accumulate_in_buckets(self) -> None:
        """Start the gradients as zeros in their buckets. Else they would be a second copy until the last round."""
        empty = {}
        for index, view in enumerate(self._bucket_views):
            if view is not None and self._trainable[index].grad is None:
                empty[index] = view
        self._zeroed = set(empty)
        if empty:
            foreach_zero_(list(empty.values()))
        for index, view in empty.items():
            self._trainable[index].grad = view

    def _drop_unused(self, used_here: list[bool]) -> None:
        """Remove the zero gradients of the parameters that no process used, so that the optimizer leaves them alone."""
        assert self._usage.grad is not None
        wanted = set(self._wanted)
        is_in_doubt = any(
            parameter in wanted and not used for parameter, used in zip(self._trainable, used_here, strict=True)
        )
        used_anywhere = self._usage.grad.tolist() if is_in_doubt else used_here  # reading it waits for the device
        for parameter, used in zip(self._trainable, used_anywhere, strict=True):
            if not used:
                parameter.grad = None

    def _note_bucket_views(self) -> None:
        self._bucket_views = [None if parameter in self._sparse else parameter.grad for parameter in self._trainable]

    def _note_arrival(self, index: int, _: Any, gradients: tuple[Tensor | None, ...]) -> None:
        if index in self._arrived:
            self._has_repeated = True
        self._arrived.add(index)
        if gradients[0] is not None:
            self._used.add(index)

    def _zeros_like(self, parameter: nn.Parameter) -> Tensor:
        if parameter in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return parameter.new_zeros(()).expand(parameter.shape)
