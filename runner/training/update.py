"""One step: passes over this process's micro-batches, one synchronisation, and the optimizer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from runner.backends.base import Backend, Forward
from runner.config.schema import Config
from runner.data.batch import Batch
from runner.data.nested import copied
from runner.errors import InputError
from runner.metrics.journal import Journal
from runner.metrics.means import Term
from runner.metrics.outputs import loss_of, read_output, terms_of
from runner.metrics.pass_timer import PassTimer
from runner.optim.gate import Gate, Verdict
from runner.optim.stepping import divide_gradients, gradient_norm
from runner.progress import Progress
from runner.seeds import Purpose, derive, mix, seed_pass
from runner.task import own_update
from runner.training.ema import Ema


class Step:
    """What a task's own `update(step)` is given. It runs on every process, and must do the same on each."""

    def __init__(self, updater: "Updater", batch: Batch, number: int) -> None:
        self.number = number  # of this step, from 1
        self._updater, self._batch, self._count = updater, batch, 0

    def minimize(self, loss: Forward, optimizer: str | int | Optimizer | None = None) -> None:
        """Update one optimizer's parameters (by default, all) to lower `loss`, a function like a task's `forward`.

        It gets what `forward` gets: accumulation, precision, synchronised gradients, clipping and logging.
        """
        name = "" if optimizer is None else self._updater.optimizers.name_of(optimizer)
        self._updater.minimize(self._batch, loss, name, self._count)
        self._count += 1
        self._updater.seed_between(self._count)


class Updater:
    def __init__(self, backend: Backend, config: Config, progress: Progress, journal: Journal, ema: Ema) -> None:
        self._backend, self._config, self._progress, self._journal, self._ema = backend, config, progress, journal, ema
        self._device, self.optimizers = backend.world.device, backend.optimizers
        self._own_update = own_update(backend.task)
        self._key = derive(config.seed, Purpose.FORWARD)
        self._frozen = {name: each for name, each in backend.parameters.items() if not each.requires_grad}
        # By optimizer, and under "" for all of them at once. So are the gates.
        self._held = {
            name: [backend.parameters[each] for each in names]
            for name, names in self.optimizers.parameter_names.items()
        }
        self._held[""] = [parameter for held in self._held.values() for parameter in held]
        self._needs_closure = any(_needs_closure(optimizer) for optimizer in self.optimizers.by_name.values())
        self._gates: dict[str, Gate] = {name: Gate(config, self._device) for name in ("", *self.optimizers.by_name)}
        self.timer = PassTimer(self._device)
        self.outputs: dict[str, Any] = {}  # of this process's latest pass
        self.inspect_gradients: Callable[[torch.Tensor | None], None] | None = None  # called with the loss scale

    def __call__(self, batch: Batch) -> None:
        if self._frozen:
            self._check_still_frozen()
        if not batch.weight:  # every label is masked
            return
        if self._own_update or self._needs_closure:
            batch.keep_on_device(self._backend.transfer)
        if self._own_update:
            self.seed_between(0)
            self._own_update(Step(self, batch, self._progress.step + 1))
        else:
            self.minimize(batch, self._backend.task)
        self._ema.update()

    def seed_between(self, count: int) -> None:
        """So that what a task's own update draws between its passes is the same on every process."""
        seed_pass(derive(self._config.seed, Purpose.UPDATE, self._progress.step, count), self._device)

    def minimize(self, batch: Batch, function: Forward, name: str = "", count: int = 0) -> None:
        backend, gate = self._backend, self._gates[name]
        optimizers = [self.optimizers.by_name[name]] if name else list(self.optimizers.by_name.values())
        key = mix(mix(self._key, self._progress.step), count)
        buffers = backend.buffers.snapshot()
        terms = self._accumulate(batch, function, name, key)
        if self.inspect_gradients:
            self.inspect_gradients(gate.loss_scale)
        if self._needs_closure:
            verdict = self._search(lambda: self._accumulate(batch, function, name, key), optimizers, name)
        else:
            verdict = backend.step(optimizers, gate)
        backend.buffers.settle(buffers, verdict.skipped, backend.world)
        self._journal.add_update(name, terms, verdict)

    def _accumulate(self, batch: Batch, function: Forward, name: str, key: int) -> list[Term]:
        """Leave the gradient of the global batch's weighted mean loss in the parameters."""
        backend, scale = self._backend, self._gates[name].loss_scale
        only = self._held[name] if name else None
        passes = batch.rounds if backend.needs_equal_passes else len(batch.micro_batches)
        terms: list[Term] = []
        inputs = batch.inputs(backend.transfer)
        for number, (micro, data) in enumerate(zip(batch.micro_batches, inputs, strict=True), 1):
            seed_pass(mix(key, micro.index), self._device)
            self.timer.start()
            outputs = read_output(backend.forward(backend.compiler.compiled(function), data, last=number == passes))
            if backend.communicates_in_backward:
                self.timer.stop()
            share = micro.weight / batch.weight
            # The strategies average over the processes, and the shares already sum to one.
            loss, factor = loss_of(outputs), share * backend.world.size
            backend.compiler.warn_if_mostly_eager(loss)
            loss = loss if factor == 1 else loss * factor
            backend.backward(loss if scale is None else loss * scale, only)
            self.timer.stop()
            own = terms_of(outputs, share, copy=bool(self._config.train.compile))
            self.outputs = {term[0]: term[1] for term in own}
            terms += own
        for number in range(len(batch.micro_batches) + 1, passes + 1):
            with backend.buffers.preserved():
                compiled = backend.compiler.compiled(function)
                outputs = read_output(backend.forward(compiled, copied(batch.filler), last=number == passes))
                backend.backward(loss_of(outputs) * 0, only)
        backend.reduce(self._held[name])
        return terms

    def _search(self, accumulate: Callable[[], list[Term]], optimizers: Sequence[Optimizer], name: str) -> Verdict:
        """The step of an optimizer such as LBFGS, which evaluates the batch several times."""
        held = self._held[name]
        verdict = self._gates[name].decide(gradient_norm(held, self._device))

        def closure() -> Any:
            self._backend.task.zero_grad()
            with self._backend.buffers.preserved():
                loss = sum(float(value) * share for key, value, share in accumulate() if key == "loss")
            divide_gradients(held, verdict.divisor)
            return torch.tensor(self._backend.world.sum([loss])[0])

        if not verdict.skipped.item():
            for optimizer in optimizers:
                optimizer.step(closure)
        self._backend.task.zero_grad()
        return verdict

    def _check_still_frozen(self) -> None:
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(
                    f"{name} was unfrozen during the run, but no optimizer holds it. Leave it trainable and give its "
                    "group a rate of 0 at first, or start a second run with train.init_from."
                )

    def state_dict(self) -> dict[str, Any]:
        return {name: gate.state_dict() for name, gate in self._gates.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._gates.keys() & state.keys():
            self._gates[name].load_state_dict(state[name])


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
