"""The lines that a run logs. All processes make the same lines, and callbacks on rank zero write them down."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from runner.distributed.world import World
from runner.optim.stepping import StepDecision
from runner.runtime.copies import Copier, Deferred
from runner.runtime.errors import status_after
from runner.runtime.events import Event, Events
from runner.runtime.progress import Progress
from runner.runtime.run_folder import KINDS, kind_of
from runner.tasks.outputs import Term
from runner.trainer.metrics.means import Means, ReadTerm, pooled, read_terms
from runner.trainer.metrics.skips import Skips
from runner.trainer.metrics.spare_terms import SpareTerms, SummedTerms
from runner.trainer.metrics.throughput import Throughput

_MOST_PENDING = 1000  # updates whose values may wait on the device

_StepTerms = tuple[int, list[ReadTerm]]  # an update's step, and its terms on this process


class _PendingUpdate(NamedTuple):
    """An update whose values are still on the device."""

    step: int
    optimizer: str  # "" for all of them
    terms: list[Term]
    decision: StepDecision
    summed: SummedTerms | None = None  # the terms of all processes


class MetricsLogger:
    """Keeps each step's values on the device until a line is due, and hands the lines to `on_log`.

    Args:
        every: Steps between training lines.
        world: The processes.
        optimizers: By name, for their rates.
        progress: Gives each line's step and epoch.
        events: Where `on_log` is fired.
        skips: Is told which updates were skipped.
        throughput: Gives the `perf/` values of each training line.
        fingerprint: Gives the weights' fingerprint, if each training line is to have one in the file.
    """

    def __init__(
        self,
        every: int,
        world: World,
        optimizers: Mapping[str, Optimizer],
        progress: Progress,
        events: Events,
        skips: Skips,
        throughput: Throughput,
        fingerprint: Callable[[], str] | None,
    ) -> None:
        self.is_due: Callable[[int], bool] = lambda step: step % every == 0  # whether a step has a training line
        self.on_step_loss: Callable[[int, float], None] | None = None  # is told each step's, when they are read
        self.skips = skips
        self.throughput = throughput
        self.fingerprint: str | None = None  # for the latest training line. A handler's line has only numbers
        self.latest: dict[str, float] = {}  # the last value that was logged under each name
        self.line: dict[str, Any] = {}  # during on_log
        self.spare_terms = SpareTerms(world)  # it has any only if it observes the engine
        self._world = world
        self._optimizers = optimizers
        self._progress = progress
        self._events = events
        self._take_fingerprint = fingerprint
        self._pending: list[_PendingUpdate] = []
        self._window = Means()  # over the steps since the last training line
        self._epoch = Means()  # over this epoch's steps
        self._epoch_start = 0  # the steps that were done before this epoch
        self._rates: list[Any] = []  # each optimizer's learning rate in the latest update
        self._logged_step = 0  # of the last training line
        self._lines: dict[tuple[int, str], dict[str, Any]] = {}  # those that wait for `flush`, by step and kind

    # Training lines

    def add_update(self, optimizer: str, terms: list[Term], decision: StepDecision) -> None:
        """Keep what `Engine.update` returned for the optimizer of this name, without waiting for the device."""
        step = self._progress.step + 1
        self._pending.append(_PendingUpdate(step, optimizer, terms, decision, self.spare_terms.latest))
        self._rates = [stepped.param_groups[0]["lr"] for stepped in self._optimizers.values()]

    def after_step(self, is_last: bool) -> None:
        """Log a training line, if the step that has just been counted is due for one. Collective."""
        if self._progress.step_in_epoch == 1:
            self._epoch = Means()
            self._epoch_start = self._progress.step - 1
        if is_last or self.is_due(self._progress.step):
            self.log_training()
        elif len(self._pending) >= _MOST_PENDING:
            self.collect()

    def log_training(self) -> None:
        """Log the means over the steps since the last training line. Collective."""
        if self._progress.step == self._logged_step:
            return
        self.collect()
        if self._take_fingerprint is not None:
            self.fingerprint = self._take_fingerprint()

        values = _training_values(self._window) | self._rate_values()
        tokens = self._progress.weight
        if tokens != self._progress.samples:
            values.setdefault("train/tokens", int(tokens) if tokens.is_integer() else tokens)
        if self.skips.count:
            values["train/skipped"] = self.skips.count

        self._window = Means()
        self._logged_step = self._progress.step
        self.log(values | self.throughput.measure())

    def _rate_values(self) -> dict[str, float]:
        """Return the first optimizer's learning rate, and each one's by its name if there are several."""
        if not self._rates:
            return {"train/lr": 0.0}
        values = {"train/lr": float(self._rates[0])}
        if len(self._rates) > 1:
            for name, rate in zip(self._optimizers, self._rates, strict=True):
                values[f"train/{name}/lr"] = float(rate)
        return values

    def epoch_means(self) -> dict[str, float]:
        """Return the training values' means over this epoch's steps so far. Collective."""
        self.collect()
        return _training_values(self._epoch)

    # Bringing the values to the host

    def collect(self) -> None:
        """Bring what is pending to the host, and sum it over the processes. Collective."""
        pending = self._pending
        if not pending:
            return

        # All values are read at once, since each reading waits for the device.
        terms: list[Term] = []
        for update in pending:
            terms.append(("skipped", update.decision.skipped, 0))
            terms.append(("grad_norm", update.decision.norm, 0))
            terms += update.terms
        read = iter(read_terms(terms))

        outcomes = []
        applied: list[_StepTerms] = []
        every_update: list[_StepTerms] = []
        for update in pending:
            _, skipped, _ = next(read)
            _, norm, _ = next(read)
            update_terms = [("grad_norm", norm, self._norm_weight())]
            update_terms += [next(read) for _ in update.terms]
            outcomes.append((update.step, bool(skipped), norm))
            every_update.append((update.step, update_terms))
            if skipped:
                continue
            if update.optimizer:
                update_terms = [(f"{update.optimizer}/{name}", value, weight) for name, value, weight in update_terms]
            applied.append((update.step, update_terms))

        # Nothing changes before the last collective, so that a save after a fault finds the updates still pending.
        losses = self._losses_by_step(every_update) if self.on_step_loss else {}
        if self._world.exact:
            self._add_in_order(applied)
        else:
            self._add_sums(applied, any_earlier=pending[0].step <= self._epoch_start)
        self._pending = []
        if self.on_step_loss:
            for step, loss in losses.items():
                self.on_step_loss(step, loss)
        self.skips.note(outcomes)

    def _losses_by_step(self, updates: list[_StepTerms]) -> dict[int, float]:
        """Return each step's loss, which is the sum of its updates', skipped ones too. Collective."""
        losses: dict[int, float] = {}
        for (step, _), terms in zip(updates, pooled([terms for _, terms in updates], self._world), strict=True):
            means = Means()
            means.add(terms)
            losses[step] = losses.get(step, 0.0) + means.values().get("loss", 0.0)
        return losses

    def _norm_weight(self) -> float:
        """Return this process's weight in the mean of the gradient norm, which all processes have alike."""
        if self._world.exact:  # a sum of shares would round by the number of processes
            return float(self._world.is_main)
        return 1 / self._world.size

    def _add_sums(self, updates: list[_StepTerms], any_earlier: bool) -> None:
        """Add the updates to the means. `any_earlier` says if some may be of an earlier epoch. Collective."""
        this_epoch = Means()
        earlier = Means()
        for step, terms in updates:
            if step > self._epoch_start:
                this_epoch.add(terms)
            else:
                earlier.add(terms)
        if any_earlier:
            earlier = earlier.over(self._world)
        this_epoch = this_epoch.over(self._world)
        self._window.merge(earlier)
        self._window.merge(this_epoch)
        self._epoch.merge(this_epoch)

    def _add_in_order(self, updates: list[_StepTerms]) -> None:
        """Add the updates term by term, so that neither the layout nor the time of a save changes a sum. Collective."""
        steps = [step for step, _ in updates]
        pooled_terms = pooled([terms for _, terms in updates], self._world)
        for step, terms in zip(steps, pooled_terms, strict=True):
            self._window.add(terms)
            if step > self._epoch_start:
                self._epoch.add(terms)

    # Lines of any kind

    def log(self, values: Mapping[str, Any]) -> None:
        """Put each value on this step's line of its kind, which waits for `flush`."""
        step = self._progress.step
        for name, value in values.items():
            number = value if isinstance(value, int) else float(value)
            self.latest[name] = number
            line = self._lines.setdefault((step, kind_of(name)), {"step": step, "epoch": self._progress.epoch})
            line[name] = number

    def latest_on_main(self) -> dict[str, float]:
        """Return rank zero's latest values, since a handler may log on that rank alone. Collective."""
        return self._world.broadcast(self.latest)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Drop what a `with` block has logged, if it fails. A trial that is pruned keeps what that was for."""
        lines = copy.deepcopy(self._lines)
        latest = dict(self.latest)
        try:
            yield
        except Exception as error:
            if status_after(error) == "failed":
                self._lines = lines
                self.latest = latest
            raise

    def flush(self, before_validation: bool = False) -> None:
        """Fire `on_log` for each line that waits, the earliest first. That includes lines that its handlers log.

        `before_validation`, the lines that come after this step's training line wait on, as they do without a save.
        """
        while self._lines:
            earliest = min(self._lines, key=_line_order)
            if before_validation and _line_order(earliest) > _line_order((self._progress.step, "train")):
                return
            self.line = self._lines.pop(earliest)
            self._events.fire(Event.ON_LOG)

    def state_dict(self) -> dict[str, Any]:
        return {
            "window": self._window.sums,
            "epoch": self._epoch.sums,
            "epoch_start": self._epoch_start,
            "rates": self._rates,
            "logged_step": self._logged_step,
            "latest": self.latest,
            "lines": list(self._lines.items()),
        }

    def defer_state(self, copier: Copier) -> Deferred:
        """Return a function that gives the state with the updates that a usual save has collected before."""
        state = copier.copy(self.state_dict() | {"fingerprint": self.fingerprint})
        pending = list(self._pending)
        return lambda: state | {"pending": [_read_whole(update) for update in pending]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = Means(state["window"])
        self._epoch = Means(state["epoch"])
        self._epoch_start = state["epoch_start"]
        self._rates = state["rates"]
        self._logged_step = state["logged_step"]
        self.latest = state["latest"]
        self.fingerprint = state.get("fingerprint")
        self._lines = dict(state.get("lines", []))
        self._pending = []
        for step, optimizer, terms, norm, skipped in state.get("pending", []):
            decision = StepDecision(torch.tensor(norm), None, torch.tensor(skipped))
            own_terms = terms if self._world.is_main else []
            self._pending.append(_PendingUpdate(step, optimizer, own_terms, decision, SummedTerms.of(terms)))


def _read_whole(update: _PendingUpdate) -> tuple[Any, ...]:
    """Return an update with the terms of all processes, as plain values. It runs no kernel on the device."""
    terms = update.summed.read() if update.summed else None
    if terms is None:
        terms = [(name, float(value), weight) for name, value, weight in update.terms]
    terms.sort(key=lambda term: term[0] != "loss")
    return update.step, update.optimizer, terms, float(update.decision.norm), float(update.decision.skipped)


def _line_order(step_and_kind: tuple[int, str]) -> tuple[int, int]:
    step, kind = step_and_kind
    return step, KINDS.index(kind)


def _training_values(means: Means) -> dict[str, float]:
    """Return the means under their `train/` names. The loss and the gradient norm come first, as NaN if there is none.

    With several updates in a step, the loss is the sum of theirs, and the norm is that of all their gradients.
    """
    values = means.values()
    if "loss" not in values:
        losses = [value for name, value in values.items() if name.endswith("/loss")]
        norms = [value for name, value in values.items() if name.endswith("/grad_norm")]
        if losses:
            values["loss"] = sum(losses)
            values["grad_norm"] = math.hypot(*norms)
    values = {"loss": math.nan, "grad_norm": math.nan} | values
    return {f"train/{name}": value for name, value in values.items()}
