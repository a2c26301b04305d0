"""A strategy runs a batch on the processes.

`Strategy` itself is the one for a single process. The others override the methods under "What a strategy overrides",
here and in `Placement`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import TrainSection
from runner.data.batch import Batch, MicroBatch, SyncedBatch
from runner.data.nested import copied, moved
from runner.data.transfer import transfer_to
from runner.distributed.forward_timer import ForwardTimer
from runner.distributed.model.blocks import ReplacedForwards, checkpoint_activations
from runner.distributed.model.buffers import SharedBuffers
from runner.distributed.model.compiler import Compiler
from runner.distributed.model.freezing import trainable
from runner.distributed.model.half_weights import HalvedFrozenWeights, casts_not_saved
from runner.distributed.probe import Probe
from runner.distributed.sharding.base import Placement
from runner.distributed.world import World
from runner.optim.elementwise import placed
from runner.optim.fused_adam import FusedAdam
from runner.optim.optimizers import parameters_of
from runner.optim.stepping import GradGuard, StepDecision, divide_gradients, gradient_norm, step_optimizer
from runner.runtime.errors import InputError
from runner.runtime.seeds import mix, seed_host_and_device
from runner.tasks.outputs import Term, is_surely_mean, loss_of, read_output, terms_of
from runner.tasks.task import members_of, metric_modules

Forward = Callable[[Any], Any]  # a task, or a function like its `forward`
ALL = ""  # in place of an optimizer's name: all of them at once
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective(NamedTuple):
    """What one update minimises, and how."""

    function: Forward
    optimizer: str  # its name, or ALL
    guard: GradGuard
    seed: int  # from which each micro-batch's is derived
    to_loss: Callable[[MicroBatch | None, Any], Any] | None = None  # for a function that gives no loss. None: a dummy


class Root(nn.Module):
    """The module that a strategy wraps. It calls any function of the task at the run's precision."""

    def __init__(self, task: nn.Module, train: TrainSection, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.dtype, self._device_type = _AUTOCAST.get(train.precision), device.type
        self.caches_casts = train.strategy not in ("zero3", "fsdp")  # the cache lasts for the whole forward call
        self.saves_no_casts = False  # for sharded weights that reach autocast in fp32
        self._exact = train.exact

    def forward(self, function: Forward, data: Any) -> Any:
        if self.dtype is None:
            output = function(data)
        else:
            sparing = casts_not_saved(self._exact) if self.saves_no_casts else nullcontext()
            with torch.autocast(self._device_type, self.dtype, cache_enabled=self.caches_casts), sparing:
                output = function(data)
        # The sharded strategies hook the tensors that they find in the output, and do not look into objects.
        return {"loss": output.loss} if torch.is_grad_enabled() and hasattr(output, "loss") else output


class Strategy(Placement):
    """Runs batches. Public methods are collective unless they say otherwise.

    Args:
        task: It is moved to the device, and sharded where the strategy shards.
        optimizers: By name. Without any, the strategy can only evaluate and infer.
        train: The config's `train`.
        world: The processes.
    """

    shards_weights = False  # then all processes must make the same forward calls, also in validation
    _communicates_per_micro_batch = False  # then a process with fewer micro-batches than others must run dummies
    _averages_gradients = True  # over the processes. Else they are summed
    _rounds_weights_early = True  # whether weights may be held or sent in 16 bits, where autocast would round them
    _buffers_class = SharedBuffers

    def __init__(self, task: nn.Module, optimizers: Mapping[str, Optimizer], train: TrainSection, world: World) -> None:
        super().__init__(task, optimizers, world, train.shard_size)
        self._train = train
        self._root, self._buffers = Root(task, train, world.device), self._buffers_class(task, world)
        self._unfreeze_hooks: list[Callable[[], None]] = []
        self._is_dummy = False  # whether the micro-batch that is running is one
        self._needs_closure = any(map(needs_closure, optimizers.values()))
        self._needs_dummies = self._communicates_per_micro_batch or (train.sync_batchnorm and world.size > 1)
        self._transfer = transfer_to(world.device)
        self._annotate = members_of(task).annotate_on_host
        self.parameter_count = sum(each.numel() for each in task.parameters())
        self.trainable_count = sum(each.numel() for each in task.parameters() if each.requires_grad)
        self.loss_is_surely_mean: bool | None = None  # going by the graph of this process's first loss
        self.timer, self.probe = ForwardTimer(world.device), Probe()
        self.current: MicroBatch | None = None  # in a forward call, unless that is a dummy's or only a trial
        self.outputs: dict[str, Any] = {}  # the scalars of this process's latest training micro-batch
        for buffer in (each for each in task.buffers() if each.layout == torch.strided):
            if world.size > 1:
                buffer.data = world.from_rank_zero(buffer)
            elif 0 in buffer.stride():  # an expanded one cannot be written to
                buffer.data = buffer.contiguous()
        with ExitStack() as self._undo:
            self._undo.callback(self.freezing.close)
            self._forwards = forwards = self._undo.enter_context(closing(ReplacedForwards()))
            self._compiler = self._undo.enter_context(closing(Compiler(task, train, forwards)))
            checkpoint_activations(task, train.activation_checkpointing, forwards)
            self._compiler.attach([each for each in task.parameters() if each.requires_grad], forwards)
            self._halving = self._undo.enter_context(ExitStack())
            self._halve_frozen()
            self._wrap()
            for metric in metric_modules(task):
                metric.to(world.device)
            self._undo = self._undo.pop_all()
        self._note_held()

    def _halve_frozen(self) -> None:
        never_saved = not members_of(self._task).save_frozen and not self._train.init_from
        if self._root.dtype and never_saved and self._rounds_weights_early and not self.shards_weights:
            self._halving.callback(HalvedFrozenWeights(self._task, self._root.dtype, self._world.device).close)

    def _note_held(self) -> None:
        self._held = {key: [self._parameters[name] for name in self.freezing.held_by(key)] for key in self._optimizers}
        self._held[ALL] = [parameter for held in self._held.values() for parameter in held]
        self._kernels = {optimizer: FusedAdam(optimizer) for optimizer in self._optimizers.values()}

    def _join(self, names: list[str]) -> None:
        """Train these parameters, which began frozen, from now on."""
        self.freezing.join(names)
        with trainable(self._parameters[name] for name in self.freezing.joined):
            self._halving.close()
            self._halve_frozen()
            self._take_in(names)
            self._compiler.attach([self._parameters[name] for name in names], self._forwards)
            self._note_held()
            self._keep_untrained(names)
            for callback in self._unfreeze_hooks:
                callback()

    def close(self) -> None:
        """Let go of the task."""
        self._undo.close()

    def register_unfreeze_hook(self, hook: Callable[[], None]) -> None:
        """Have `hook` called when parameters that began frozen have joined the training. Not collective."""
        self._unfreeze_hooks.append(hook)

    # Running a batch

    def update(
        self, batch: SyncedBatch, objective: Objective, on_gradients: Callable[[], None]
    ) -> tuple[list[Term], StepDecision]:
        """Make one update on the weighted mean loss of the global batch.

        `on_gradients` is called when the gradients are whole, before they are clipped. Returns this process's values
        to log, and what the guard decided.
        """
        if unfrozen := self.freezing.unfrozen():
            self._join(unfrozen)
        if self._needs_closure:
            self.keep_on_device(batch.local)
        name = objective.optimizer
        optimizers = list(self._optimizers.values()) if name == ALL else [self._optimizers[name]]
        buffers = self._buffers.begin_update()
        terms = self._accumulate(batch, objective, self._buffers.end_micro_batch)
        if unfrozen := self.freezing.unfrozen():
            raise InputError(
                f"{unfrozen[0]} began frozen and was unfrozen in a forward call, which is too late for that step. "
                "Unfreeze it in before_step, or build the task with it trainable and freeze it in before_run."
            )
        on_gradients()
        if self._needs_closure:
            decision = self._line_search(lambda: self._accumulate(batch, objective), optimizers, objective)
        else:
            decision = self._step(optimizers, objective.guard)
        self._buffers.end_update(buffers, decision.skipped, batch.local.rounds)
        self.probe.after_update(name, decision)
        return terms, decision

    def evaluate(
        self, batch: SyncedBatch, function: Forward, seed_of: Callable[[MicroBatch], int]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """Each of this process's micro-batches, with what `function` gives for it. Within `inference` only."""
        own = batch.local
        needs_dummies = batch.weight and (self.shards_weights or (self._train.sync_batchnorm and self._task.training))
        dummy = self._dummy_input(batch) if needs_dummies else None
        for micro, data in zip(own.micro_batches, own.inputs(self._transfer), strict=True):
            seed_host_and_device(seed_of(micro), self._world.device)
            with self._counted(micro):
                output = self._evaluated(function, data)
            yield micro, output
        for _ in range(own.rounds - len(own.micro_batches) if dummy is not None else 0):
            self._evaluated(function, copied(dummy))

    def rehearse(self, batch: SyncedBatch, objective: Objective) -> list[tuple[MicroBatch, Any]]:
        """What the forward calls of an update will give, with the same random numbers, and to no effect."""

        def on_copy(data: Any) -> Any:
            return copied(self._compiler.compiled(objective.function)(copied(data)))

        with self.inference():
            return list(self.evaluate(batch, on_copy, lambda micro: mix(objective.seed, micro.index)))

    @contextmanager
    def _counted(self, micro: MicroBatch) -> Iterator[None]:
        self.current = micro
        try:
            yield
        finally:
            self.current = None

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Within it there are no gradients, and what is done to the buffers is undone at its end."""
        with torch.no_grad(), self._buffers.preserved():
            yield

    def infer(self, function: Forward, data: Any) -> Any:
        """`function(data)`, which may call any part of the task. Within `inference` only."""
        return self._forward(function, data)

    def dry_run(self, batch: SyncedBatch, function: Forward) -> float:
        """Call `function` on a copy of one micro-batch, to no effect. Returns its weight, or 0 on an idle process."""
        own, data = batch.local.micro_batches, self._dummy_input(batch)
        if own:
            data = self._transfer.to_device(own[0].data)
        if own or (self._needs_dummies and batch.weight):
            with self.inference():
                self._forward(function, copied(data))
            self._drop_gathered()  # `function` may have stopped half way
        return own[0].weight if own else 0.0

    def keep_on_device(self, batch: Batch) -> None:
        """Move all of a batch now, for code that changes it or reads it more than once. Not collective."""
        batch.keep_on_device(self._transfer)

    def _accumulate(
        self, batch: SyncedBatch, objective: Objective, after_each: Callable[[int], None] | None = None
    ) -> list[Term]:
        """Leave the gradient of the global batch's weighted mean loss in the parameters."""
        scale, only = objective.guard.loss_scale, self._only(objective)
        terms: list[Term] = []
        for micro, data, is_last in self._turns(batch, objective):
            seed_host_and_device(mix(objective.seed, micro.index), self._world.device)
            function = self.probe.before_forward(micro, self._function_for(objective, micro))
            self.timer.start()
            with self._counted(micro):
                outputs = read_output(self._forward(function, data, is_last))
            if self._communicates_per_micro_batch:  # then the backward pass waits for the others, so it is not timed
                self.timer.stop()
            share = micro.weight / batch.weight
            # The shares already sum to one, so an average over the processes must be undone.
            loss, factor = loss_of(outputs), share * (self._world.size if self._averages_gradients else 1)
            if self.loss_is_surely_mean is None:
                self.loss_is_surely_mean = is_surely_mean(loss)
                self._compiler.warn_if_mostly_eager(loss)
            weighted = loss if factor == 1 else loss * factor
            self._backward(weighted if scale is None else weighted * scale, only)
            self.timer.stop()
            self.probe.after_backward(micro, loss, factor, scale)
            if after_each:
                after_each(micro.index)
            latest = terms_of(outputs, share, copy=self._compiler.enabled)
            self.outputs = {name: value for name, value, _ in latest}
            terms += latest
        self._reduce(self._held[objective.optimizer])
        return terms

    def _function_for(self, objective: Objective, micro: MicroBatch | None) -> Forward:
        function, to_loss = self._compiler.compiled(objective.function), objective.to_loss
        return (lambda data: to_loss(micro, function(data))) if to_loss else function

    def _only(self, objective: Objective) -> list[nn.Parameter] | None:
        """The parameters that an objective's gradient is wanted for, unless that is all of them."""
        return None if objective.optimizer == ALL else self._held[objective.optimizer]

    def _unused_everywhere(self, unused: set[str], any_used_all: bool) -> set[str]:
        """Of the parameters that this process left `unused`, those that all did. As a rule, it needs no collective."""
        return set() if any_used_all else set.intersection(*self._world.gather(unused))

    def _dummy_input(self, batch: SyncedBatch) -> Any:
        """Real data to run at weight zero, or None if this process needs none. An empty batch would give NaN."""
        world, own = self._world, batch.local.micro_batches
        if not (self._needs_dummies and batch.weight):
            return None
        data = own[0].data if own else None
        if batch.any_idle:
            lender = 0 if batch.main_is_busy else world.gather(bool(own)).index(True)
            lent = world.broadcast(moved(copied(data), "cpu") if world.rank == lender else None, lender)
            data = data if own else lent
        return self._transfer.to_device(copied(data)) if len(own) < batch.local.rounds else None

    def _line_search(
        self, accumulate: Callable[[], list[Term]], optimizers: Sequence[Optimizer], objective: Objective
    ) -> StepDecision:
        """The step of an optimizer such as LBFGS, which evaluates the batch several times."""
        held = self._held[objective.optimizer]
        decision = objective.guard.decide(self._norm(held))

        def closure() -> Any:
            self._task.zero_grad()
            with self._buffers.preserved():
                losses = [float(value) * share for key, value, share in accumulate() if key == "loss"]
            divide_gradients(held, decision.divisor)
            return torch.tensor(self._world.total(losses))

        if not decision.skipped.item():
            for optimizer in optimizers:
                optimizer.step(closure)
        self._task.zero_grad()
        return decision

    # What the updates have left behind

    def gather_history(self) -> dict[str, Any]:
        """What the updates so far have changed, besides tensors. Any strategy can load it. Not collective."""
        return self.freezing.state_dict()

    def load_history(self, history: Mapping[str, Any]) -> None:
        """Take what `gather_history` gave, before the tensors are loaded."""
        if joined := self.freezing.restore(history):
            self._join(joined)

    def buffers_following_process_count(self) -> list[str]:
        """The names of the buffers that the updates so far have shown to depend on how many processes there are."""
        return self._buffers.following_process_count()

    # What a strategy overrides

    def receivers(self) -> Mapping[str, Tensor]:
        """The tensors that a backward pass leaves its gradients in, by name. Not collective."""
        return self._parameters

    def _wrap(self) -> None:
        """Put the task on the device, and set up whatever synchronises it."""
        self._task.to(self._world.device)
        for optimizer in self._optimizers.values():  # Adagrad makes its state at once
            for parameter, state in optimizer.state.items():
                state.update(placed(state, parameter, optimizer))

    def _take_in(self, names: list[str]) -> None:
        """Have the optimizers hold these parameters too, and synchronise them from now on."""
        self.freezing.fill_groups(self._parameters)

    def _turns(self, batch: SyncedBatch, objective: Objective) -> Iterator[tuple[MicroBatch, Any, bool]]:
        """This process's micro-batches, each with its input and whether it is the last. Any dummies follow them."""
        own, dummy = batch.local, self._dummy_input(batch)
        rounds = own.rounds if self._needs_dummies else len(own.micro_batches)
        self._is_dummy = False
        inputs = own.inputs(self._transfer, self._annotate)
        for number, (micro, data) in enumerate(zip(own.micro_batches, inputs, strict=True), 1):
            yield micro, data, number == rounds
        for number in range(len(own.micro_batches) + 1, rounds + 1):
            self._is_dummy = True
            with self._buffers.preserved():
                output = self._forward(self._function_for(objective, None), copied(dummy), number == rounds)
                self._backward(loss_of(read_output(output)) * 0, self._only(objective))

    def _evaluated(self, function: Forward, data: Any) -> Any:
        """Run one micro-batch of several without gradients."""
        return self._forward(function, data)

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        """Run one micro-batch. Gradients are synchronised in the backward pass that follows the `last` one."""
        return self._root.forward(function, data)

    def _backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        """Add to the gradients of all parameters, or `only` some."""
        if only is None:
            torch.autograd.backward(loss)
        elif wanted := [parameter for parameter in only if parameter.requires_grad]:
            torch.autograd.backward(loss, inputs=wanted)

    def _reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        """Finish averaging these parameters' gradients over the processes."""

    def _step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        """Step the optimizers as the guard decides, and clear the gradients."""
        held = parameters_of(*optimizers)
        decision = guard.decide(self._norm(held))
        for optimizer in optimizers:
            self._step_one(optimizer, decision)
        for parameter in held:
            parameter.grad = None
        return decision

    def _step_one(self, optimizer: Optimizer, decision: StepDecision) -> None:
        if not self._kernels[optimizer].step(decision.divisor, decision.skipped):
            step_optimizer(optimizer, decision)

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        """The norm of the whole gradient."""
        return gradient_norm(parameters, self._world.device)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the batch several times in a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
