"""The engine runs a batch on the processes: one update, or forward calls without gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import TrainSection
from runner.data.batch import Batch, MicroBatch, SyncedBatch
from runner.data.nested import copied, moved
from runner.data.transfer import transfer_to
from runner.distributed.denominators import Denominator
from runner.distributed.gradients.base import GradientSum
from runner.distributed.model.forward_writes import ForwardWrites
from runner.distributed.model.freezing import trainable
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import ALL, Forward, Objective
from runner.distributed.observer import Observer
from runner.distributed.refusals import needs_closure
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.optim.stepping import StepDecision, divide_gradients
from runner.parallel.mesh import Mesh
from runner.runtime.errors import InputError
from runner.runtime.seeds import mix, seed_host_and_device
from runner.tasks.cross_entropy import scaled
from runner.tasks.outputs import Term, loss_of, read_output, terms_of
from runner.tasks.task import members_of

_AFTER_ALL = 2**40  # in place of a micro-batch's index, for the seed of what the optimizer draws


class Engine:
    """The one accumulation loop, for every strategy. Its methods are collective unless they say otherwise.

    A strategy is a pair of the two objects below, and `build_engine` chooses it.

    Args:
        model: The task, at the run's precision.
        sharding: Knows where the weights and the optimizers' state live.
        gradients: Adds up the micro-batches' gradients over the processes.
        train: The config's `train`.
        world: The processes.
    """

    def __init__(
        self, model: PreparedModel, sharding: Sharding, gradients: GradientSum, train: TrainSection, world: World
    ) -> None:
        self.model = model
        self.sharding = sharding
        self.gradients = gradients
        self.observers: list[Observer] = []
        self.current: MicroBatch | None = None  # while it runs, unless it is a dummy, a repeat or a dry run
        self.is_batch_cut = False  # whether the latest update's batch has several micro-batches
        self.outputs: dict[str, Any] = {}  # the scalars of this process's latest training micro-batch
        self._world = world
        self._syncs_batch_norm = train.sync_batchnorm and world.data.size > 1
        self._searches_line = not gradients.is_manual and any(map(needs_closure, model.optimizers.values()))
        self._transfer = transfer_to(world.device)
        self._annotate = members_of(model.task).annotate_on_host
        self._has_run = False
        self._states_denominator = members_of(model.task).states_denominator
        self._denominators = {name: Denominator(world) for name in (ALL, *model.optimizers)}
        self._forward_writes = ForwardWrites({} if sharding.shards_weights else model.parameters)
        self._held = self._parameters_by_optimizer()

    # Training

    def update(self, batch: SyncedBatch, objective: Objective) -> tuple[list[Term], StepDecision]:
        """Make one update on the weighted mean loss of the global batch. It may be repeated on the same batch.

        Returns:
            This process's values to log, unless another has the same, and what the objective's guard decided.
        """
        self._add_trainable(self.model.freezing.unfrozen())
        self.is_batch_cut = batch.micro_batch_count > 1
        uses_closure = self._uses_closure(objective)
        if uses_closure:
            self.keep_on_device(batch.local)

        for observer in self.observers:
            observer.update_begins(batch, objective)

        buffers = self.model.buffers
        buffers_before = buffers.begin_update()
        terms = self._accumulate(batch, objective)
        self._check_none_unfrozen()
        for observer in self.observers:
            observer.gradients_ready(objective.guard.gradient_scale)

        # All that needs the other processes comes first, so that losing one does not tear an update.
        if not uses_closure:
            buffers.combine(batch.local.rounds)
        for observer in self.observers:
            observer.optimizers_begin(terms)

        if self._world.size > 1 or self._world.exact:  # so that an optimizer which draws keeps the replicas equal
            seed_host_and_device(mix(objective.seed, _AFTER_ALL), self._world.device)
        optimizers = self._optimizers_of(objective)
        if uses_closure:
            decision = self._step_with_closure(batch, objective, optimizers, terms)
            buffers.combine(batch.local.rounds)
        else:
            decision = self.gradients.clip_and_step(optimizers, objective.guard)
        buffers.undo_if(decision.skipped, buffers_before)
        for observer in self.observers:
            observer.update_done(objective.optimizer, decision)
        return (terms if self._world.tensor.rank == 0 else []), decision

    def _accumulate(self, batch: SyncedBatch, objective: Objective, is_repeat: bool = False) -> list[Term]:
        """Add up the gradient of the global batch's weighted mean loss, and return this process's values to log."""
        terms = self._run_rounds(batch, objective, is_repeat)
        while self.gradients.must_repeat:
            with self.model.attributes.preserved():  # an exact run puts the buffers back after each micro-batch
                self._run_rounds(batch, objective, is_repeat=True)
        return terms

    def _run_rounds(self, batch: SyncedBatch, objective: Objective, is_repeat: bool) -> list[Term]:
        """Run all of a batch's passes. A repeat's micro-batches do not count for BatchNorm, or for a task's hooks."""
        buffers = self.model.buffers
        needs_dummies = self.gradients.needs_dummies or self._syncs_batch_norm
        dummy = self._dummy_input(batch) if needs_dummies else None
        rounds = self.gradients.begin(batch, objective, self._held[objective.optimizer], needs_dummies)
        inputs = batch.local.inputs(self._transfer, self._annotate)

        denominator = None
        if self.is_batch_cut and self.counts_labels(objective):
            denominator = self._denominators[objective.optimizer]

        terms: list[Term] = []
        for number, micro in enumerate(rounds):
            self.gradients.begin_round(is_last=number + 1 == len(rounds), is_idle=micro is None)
            if micro is not None:
                buffers.begin_micro_batch(number)
                share = micro.weight / batch.weight
                data = next(inputs)
                if self.gradients.may_repeat or self._uses_closure(objective):  # `forward` may change what it is given
                    data = copied(data)
                with self._as_current(None if is_repeat else micro):
                    terms += self._run_micro_batch(micro, data, objective, share, denominator)
                buffers.end_micro_batch(micro.index, counts=not is_repeat)
            elif needs_dummies:
                self._run_dummy(dummy, objective)
            else:
                self.gradients.join_idle_round()
        self.gradients.finish()
        objective.guard.sum_scale = None
        if denominator:
            objective.guard.sum_scale, terms = denominator.finish(batch.weight)
        return terms

    def _run_micro_batch(
        self, micro: MicroBatch, data: Any, objective: Objective, share: float, denominator: Denominator | None
    ) -> list[Term]:
        """Run the forward and backward pass of a micro-batch that has this `share` of the batch's weight."""
        seed_host_and_device(mix(objective.seed, micro.index), self._world.device)
        function = self._loss_function(objective, micro)
        if denominator:
            function = denominator.watched(micro, function)
        for observer in self.observers:
            function = observer.wrap_forward(micro, function)
        outputs = read_output(self.gradients.forward(function, data))
        loss = loss_of(outputs)
        for observer in self.observers:
            observer.forward_done(loss)
        if not self._has_run:
            self._has_run = True
            self.model.compiler.warn_if_mostly_eager(loss)

        # The shares already sum to one, so an average over the processes must be undone.
        # The processes that split a sequence are to be averaged.
        factor = share * self._world.data.size if self.gradients.averages else share / self._world.context.size
        scale = objective.guard.loss_scale
        weighted = loss if factor == 1 else loss * factor
        if denominator:
            scale = denominator.factor(micro) * (1 if scale is None else scale)
            weighted = scaled(weighted, scale)
        elif scale is not None:
            weighted = weighted * scale
        self.gradients.backward(weighted, self._only_parameters(objective))
        for observer in self.observers:
            observer.backward_done(micro, loss, factor, scale)

        terms = terms_of(outputs, share, copy=self.model.compiler.enabled)
        self.outputs = {name: value for name, value, _ in terms}
        if denominator:
            denominator.note(micro, terms)
        return terms

    def repeat(self, batch: SyncedBatch, objective: Objective) -> None:
        """Run each process's one micro-batch just as the update that is beginning would, but unobserved.

        The gradient sum must have been told to drop the gradients. Nothing else is left of the passes.
        """
        (micro,) = batch.local.micro_batches
        denominator = None
        if self.is_batch_cut and self.counts_labels(objective):
            denominator = self._denominators[objective.optimizer].for_a_repeat()
        observers, self.observers = self.observers, []
        outputs = self.outputs
        try:
            with self.state_preserved():
                self.gradients.begin(batch, objective, self._held[objective.optimizer], with_dummies=False)
                self.gradients.begin_round(is_last=True, is_idle=False)
                data = next(batch.local.inputs(self._transfer, self._annotate))
                self._run_micro_batch(micro, data, objective, micro.weight / batch.weight, denominator)
        finally:
            self.observers = observers
            self.outputs = outputs

    def counts_labels(self, objective: Objective) -> bool:
        """Return whether a micro-batch's weight is to come from its cross-entropy, if it has one. Not collective."""
        if self._states_denominator or objective.to_loss is not None or self.gradients.is_manual:
            return False
        return self._denominators[objective.optimizer].is_needed is not False

    def check_denominators(self) -> None:
        """Raise if some batch's micro-batches could not be weighed against each other. Not collective."""
        for denominator in self._denominators.values():
            if denominator.is_needed:
                denominator.check()

    def _run_dummy(self, data: Any, objective: Objective) -> None:
        """Run both passes at weight zero, to take part in the collectives of the other processes' micro-batches."""
        # A task that steps itself may count its steps, which an idle process makes too.
        preserved = self.model.buffers.preserved() if self.gradients.is_manual else self.state_preserved()
        with preserved, self._idling():
            output = self.gradients.forward(self._loss_function(objective, None), copied(data))
            self.gradients.backward(loss_of(read_output(output)) * 0, self._only_parameters(objective))

    def _uses_closure(self, objective: Objective) -> bool:
        return self._searches_line or objective.stepper is not None

    def _step_with_closure(
        self, batch: SyncedBatch, objective: Objective, optimizers: Sequence[Optimizer], terms: list[Term]
    ) -> StepDecision:
        """Step by a closure. Its first call gives the gradients that are there, and a later one evaluates the batch."""
        task = self.model.task
        parameters = self._held[objective.optimizer]
        decision = objective.guard.decide(self.gradients.norm(parameters))
        unused = [(parameter, parameter.grad) for parameter in parameters]
        task.zero_grad()

        def closure() -> Tensor:
            task.zero_grad()
            evaluated = terms
            if not unused:
                with torch.enable_grad(), self.model.buffers.preserved():
                    evaluated = self._accumulate(batch, objective, is_repeat=True)
            while unused:
                parameter, gradient = unused.pop()
                parameter.grad = gradient
            divide_gradients(parameters, decision.divisor)
            losses = [float(value) * share for name, value, share in evaluated if name == "loss"]
            return torch.tensor(self._world.total(losses))

        if not decision.skipped.item():
            (objective.stepper or _step_each)(optimizers, closure)
        task.zero_grad()
        return decision

    def _loss_function(self, objective: Objective, micro: MicroBatch | None) -> Forward:
        function = self.model.compiler.compiled(objective.function)
        to_loss = objective.to_loss
        if to_loss is None:
            return function
        return lambda data: to_loss(micro, function(data))

    def _optimizers_of(self, objective: Objective) -> list[Optimizer]:
        if objective.optimizer == ALL:
            return list(self.model.optimizers.values())
        return [self.model.optimizers[objective.optimizer]]

    def _only_parameters(self, objective: Objective) -> list[nn.Parameter] | None:
        """Return the parameters that the objective's gradient is wanted for, or None for all of them."""
        return None if objective.optimizer == ALL else self._held[objective.optimizer]

    # Running without gradients

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turn gradients off for a `with` block, and undo at its end what was done to the buffers."""
        with torch.no_grad(), self.model.buffers.preserved():
            yield

    @contextmanager
    def state_preserved(self) -> Iterator[None]:
        """Undo, at the end of a `with` block, what it did to the task's buffers and attributes. Not collective."""
        with self.model.buffers.preserved(), self.model.attributes.preserved():
            yield

    def infer(self, function: Forward, data: Any) -> Any:
        """Return `function(data)`, which may call any part of the task. Call it within `inference`."""
        return self.sharding.infer(function, data)

    def evaluate(
        self, batch: SyncedBatch, function: Forward, seed_of: Callable[[MicroBatch], int]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """Yield each of this process's micro-batches, with what `function` gives for it. Call it within `inference`."""
        local = batch.local
        needs_dummies = self.sharding.calls_together or (self._syncs_batch_norm and self.model.task.training)
        dummy = self._dummy_input(batch) if needs_dummies else None
        for micro, data in zip(local.micro_batches, local.inputs(self._transfer), strict=True):
            seed_host_and_device(seed_of(micro), self._world.device)
            with self._as_current(micro), self.model.buffers.around_evaluation():
                output = self.infer(function, data)
            if self._world.tensor.rank == 0:  # the others have the same
                yield micro, output
        if dummy is not None:
            for _ in range(local.rounds - len(local.micro_batches)):
                with self.model.buffers.around_evaluation(), self._idling():
                    self.infer(function, copied(dummy))

    def rehearse(self, batch: SyncedBatch, objective: Objective) -> list[tuple[MicroBatch, Any]]:
        """Return what the forward calls of an update will give, with the same random numbers. It changes nothing."""

        def on_copy(data: Any) -> Any:
            return copied(self.model.compiler.compiled(objective.function)(copied(data)))

        with torch.no_grad(), self.state_preserved(), self._forward_writes.undone(search=False):
            return list(self.evaluate(batch, on_copy, lambda micro: mix(objective.seed, micro.index)))

    def dry_run(self, batch: SyncedBatch, function: Forward) -> float:
        """Call `function` on a copy of one micro-batch, and return its weight, or 0 on an idle process."""
        micro_batches = batch.local.micro_batches
        needs_dummies = self.sharding.calls_together or self._syncs_batch_norm
        data = self._dummy_input(batch) if needs_dummies else None
        if micro_batches:
            data = self._transfer.to_device(micro_batches[0].data)
        if micro_batches or (needs_dummies and batch.weight):
            self.try_out(function, copied(data))
        return micro_batches[0].weight if micro_batches else 0.0

    def try_out(self, function: Forward, data: Any) -> None:
        """Call `function(data)` without gradients and uncompiled, and undo whatever that does to the task."""
        uncompiled = torch.compiler.set_stance("force_eager")
        with uncompiled, torch.no_grad(), self.state_preserved(), self._forward_writes.undone(search=True):
            self.infer(function, data)
        self.sharding.drop_gathered()  # `function` may have stopped half way

    # A batch's data

    def keep_on_device(self, batch: Batch) -> None:
        """Move all of a batch now, for code that changes it or reads it more than once. Not collective."""
        batch.keep_on_device(self._transfer)

    def _dummy_input(self, batch: SyncedBatch) -> Any:
        """Return real data for this process's idle rounds, or None if it has none. Empty data would give NaN."""
        if not batch.weight:
            return None
        micro_batches = batch.local.micro_batches
        data = micro_batches[0].data if micro_batches else None
        if batch.any_idle:
            lender = 0 if batch.main_is_busy else self._world.gather(bool(micro_batches)).index(True)
            offer = moved(copied(data), "cpu") if self._world.rank == lender else None
            lent = self._world.broadcast(offer, lender)
            if not micro_batches:
                data = lent
        if len(micro_batches) == batch.local.rounds:
            return None
        return self._transfer.to_device(copied(data))

    @contextmanager
    def _idling(self) -> Iterator[None]:
        mesh = self._world.mesh or Mesh()
        mesh.is_idle = True
        try:
            yield
        finally:
            mesh.is_idle = False

    @contextmanager
    def _as_current(self, micro: MicroBatch | None) -> Iterator[None]:
        self.current = micro
        try:
            yield
        finally:
            self.current = None

    # Parameters that are unfrozen during a run

    def _add_trainable(self, names: list[str]) -> None:
        """Train these parameters, which began frozen, from now on."""
        if not names:
            return
        model = self.model
        model.freezing.join(names)
        with trainable(model.parameters[name] for name in model.freezing.joined):
            model.halve_frozen_weights()
            self.sharding.add_trainable(names)
            self.gradients.add_trainable()
            model.compile_for(names)
            self._held = self._parameters_by_optimizer()
            for observer in self.observers:
                observer.parameters_added()

    def _check_none_unfrozen(self) -> None:
        unfrozen = self.model.freezing.unfrozen()
        if unfrozen:
            raise InputError(
                f"{unfrozen[0]} began frozen and was unfrozen in a forward call, which is too late for that step. "
                "Unfreeze it in before_step, or build the task with it trainable and freeze it in before_run."
            )

    def _parameters_by_optimizer(self) -> dict[str, list[nn.Parameter]]:
        held = {name: self.model.held_by(name) for name in self.model.optimizers}
        held[ALL] = [parameter for parameters in held.values() for parameter in parameters]
        return held

    def state_dict(self) -> dict[str, Any]:
        """Return what the updates have changed besides tensors. Any strategy can load it. Not collective."""
        denominators = {name: denominator.state_dict() for name, denominator in self._denominators.items()}
        state = self.model.freezing.state_dict() | self.sharding.history() | self.gradients.state_dict()
        return state | {"denominators": denominators}

    def defer_state(self, copier: object) -> Callable[[], dict[str, Any]]:
        # The state shares no container with the engine. A resume that repeats `after_step` shows it the outputs.
        state = self.state_dict() | {"outputs": self.outputs}
        return lambda: state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave, before the tensors are loaded."""
        self._add_trainable(self.model.freezing.restore(state))
        self.outputs = dict(state.get("outputs", {}))
        self.sharding.load_history(state)
        self.gradients.load_state_dict(state)
        for name in self._denominators.keys() & state.get("denominators", {}).keys():
            self._denominators[name].load_state_dict(state["denominators"][name])


def _step_each(optimizers: Sequence[Optimizer], closure: Callable[[], Any]) -> None:
    for optimizer in optimizers:
        optimizer.step(closure)
