"""The lines that a run logs. All processes make the same lines, and callbacks on rank zero write them down."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from runner.distributed.world import World
from runner.optim.stepping import StepDecision
from runner.runtime.events import Event, Events
from runner.runtime.progress import Progress
from runner.runtime.run_folder import KINDS, kind_of
from runner.tasks.outputs import Term
from runner.trainer.metrics.means import Means, ReadTerm, pooled, read_terms
from runner.trainer.metrics.skips import Skips
from runner.trainer.metrics.throughput import Throughput

_MOST_PENDING = 1000


class _Update(NamedTuple):
    step: int
    optimizer: str  # "" for all of them
    terms: list[Term]
    decision: StepDecision


class MetricsLogger:
    """Keeps each step's values on the device until a line is due, and hands the lines to `on_log`.

    Args:
        every: Steps between training lines.
        optimizers: By name, for their rates.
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
        self._take_fingerprint = fingerprint
        self.fingerprint: str | None = None  # for the latest training line. A handler's line has only numbers
        self.is_due: Callable[[int], bool] = lambda step: step % every == 0  # whether a step has a training line
        self.skips = skips
        self.throughput = throughput
        self._world = world
        self._optimizers = optimizers
        self._progress = progress
        self._events = events
        self._pending: list[_Update] = []
        self._window, self._epoch, self._epoch_start = Means(), Means(), 0
        self._rates: list[Any] = []
        self._logged_step = 0
        self._lines: dict[tuple[int, str], dict[str, Any]] = {}
        self.latest: dict[str, float] = {}
        self.line: dict[str, Any] = {}  # during on_log

    def add_update(self, optimizer: str, terms: list[Term], decision: StepDecision) -> None:
        self._pending.append(_Update(self._progress.step + 1, optimizer, terms, decision))
        self._rates = [each.param_groups[0]["lr"] for each in self._optimizers.values()]

    def after_step(self, is_last: bool) -> None:
        if self._progress.step_in_epoch == 1:
            self._epoch, self._epoch_start = Means(), self._progress.step - 1
        if is_last or self.is_due(self._progress.step):
            self.log_training()
        elif len(self._pending) >= _MOST_PENDING:
            self.collect()

    def log_training(self) -> None:
        """Log the means over the steps since the last training line."""
        if self._progress.step == self._logged_step:
            return
        self.collect()
        self.fingerprint = self._take_fingerprint and self._take_fingerprint()
        values = _training_values(self._window) | {"train/lr": float(self._rates[0]) if self._rates else 0.0}
        if len(self._rates) > 1:
            values |= {
                f"train/{name}/lr": float(rate) for name, rate in zip(self._optimizers, self._rates, strict=True)
            }
        if (tokens := self._progress.weight) != self._progress.samples:
            values.setdefault("train/tokens", int(tokens) if tokens.is_integer() else tokens)
        if self.skips.count:
            values["train/skipped"] = self.skips.count
        self._window, self._logged_step = Means(), self._progress.step
        self.log({**values, **self.throughput.measure()})

    def latest_on_main(self) -> dict[str, float]:
        """Rank zero's latest values, since a handler may log on that rank alone. Collective."""
        return self._world.broadcast(self.latest)

    def epoch_means(self) -> dict[str, float]:
        self.collect()
        return _training_values(self._epoch)

    def collect(self) -> None:
        """Bring what is pending to the host, and sum it over the processes. Collective."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        terms: list[Term] = []
        for _, _, own, decision in pending:
            terms += [("", decision.skipped, 0), ("grad_norm", decision.norm, 1 / self._world.size), *own]
        numbers = iter(read_terms(terms))
        applied, outcomes = [], []
        for step, optimizer, own, _ in pending:
            (_, skipped, _), norm, *read = [next(numbers) for _ in range(len(own) + 2)]
            outcomes.append((step, bool(skipped), norm[1]))
            if not skipped:
                read = [("grad_norm", norm[1], float(self._world.is_main)) if self._world.exact else norm, *read]
                named = [(f"{optimizer}/{name}", value, weight) for name, value, weight in read] if optimizer else read
                applied.append((step, named))
        if self._world.exact:
            self._add_in_order(applied)
        else:
            self._add_sums(applied, any_earlier=pending[0].step <= self._epoch_start)
        self.skips.note(outcomes)

    def _add_sums(self, updates: list[tuple[int, list[ReadTerm]]], any_earlier: bool) -> None:
        this_epoch, earlier = Means(), Means()
        for step, terms in updates:
            (this_epoch if step > self._epoch_start else earlier).add(terms)
        if any_earlier:
            self._window.merge(earlier.over(self._world))
        this_epoch = this_epoch.over(self._world)
        self._window.merge(this_epoch)
        self._epoch.merge(this_epoch)

    def _add_in_order(self, updates: list[tuple[int, list[ReadTerm]]]) -> None:
        """Term by term, so that neither the layout nor the time of a save changes a sum."""
        for (step, _), terms in zip(updates, pooled([terms for _, terms in updates], self._world), strict=True):
            self._window.add(terms)
            if step > self._epoch_start:
                self._epoch.add(terms)

    def log(self, values: Mapping[str, Any]) -> None:
        step = self._progress.step
        for name, value in values.items():
            number = value if isinstance(value, int) else float(value)
            self.latest[name] = number
            self._lines.setdefault((step, kind_of(name)), {"step": step, "epoch": self._progress.epoch})[name] = number

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """If its body raises, what it logged is dropped."""
        lines, latest = copy.deepcopy(self._lines), dict(self.latest)
        try:
            yield
        except Exception:
            self._lines, self.latest = lines, latest
            raise

    def flush(self) -> None:
        while self._lines:
            self.line = self._lines.pop(min(self._lines, key=lambda key: (key[0], KINDS.index(key[1]))))
            self._events.fire(Event.ON_LOG)

    def state_dict(self) -> dict[str, Any]:
        sums = {"window": self._window.sums, "epoch": self._epoch.sums, "epoch_start": self._epoch_start}
        return {**sums, "rates": self._rates, "logged_step": self._logged_step, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window, self._epoch = Means(state["window"]), Means(state["epoch"])
        self._epoch_start = state["epoch_start"]
        self._pending.clear()  # of later steps, if the run goes back
        self._lines.clear()
        self._rates, self._logged_step, self.latest = state["rates"], state["logged_step"], state["latest"]


def _training_values(means: Means) -> dict[str, float]:
    """With several updates in a step, the loss is the sum of theirs, and the norm is that of all their gradients."""
    values = means.values()
    if "loss" not in values:
        losses = [value for name, value in values.items() if name.endswith("/loss")]
        norms = [value for name, value in values.items() if name.endswith("/grad_norm")]
        values |= {"loss": sum(losses), "grad_norm": math.hypot(*norms)} if losses else {}
    return {f"train/{name}": value for name, value in ({"loss": math.nan, "grad_norm": math.nan} | values).items()}
