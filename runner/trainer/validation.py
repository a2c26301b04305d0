"""When to validate, which step was the best so far, and when to stop early."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.events import Event, Events
from runner.runtime.progress import Progress
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.sync import AgreedError

_RANKED = 32  # more than are kept, since a checkpoint that could not be written leaves a gap


@dataclass
class Record:
    """The evaluations so far. The fields' names are part of the checkpoint format."""

    judged_by: list[Any]  # with another metric or other data, the old scores would not compare
    step: int = 0  # of the latest evaluation
    ranking: list[tuple[float, int, int]] = field(default_factory=list)  # value, step and epoch; best first
    reference: float = math.inf  # what `patience` wants beaten, signed so that less is better
    waited: int = 0
    loss: dict[str, Any] = field(default_factory=dict)


class Validation:
    """Validates when that is due, ranks the results by `eval.monitor`, and ends the run when patience runs out.

    Args:
        config: The run's.
        measure: Gives the validation metrics. None if there is no validation set.
        spellings: Gives the names under which a monitored metric may have been logged, if there are several.
    """

    def __init__(
        self,
        config: Config,
        measure: Callable[[], dict[str, float]] | None,
        progress: Progress,
        logger: MetricsLogger,
        events: Events,
        clock: Clock,
        spellings: Callable[[str], Iterable[str]] | None = None,
    ) -> None:
        self._spellings = spellings or (lambda name: [name])
        self._settings = settings = config.eval
        self._measure = measure
        self._progress, self._logger, self._events, self._clock = progress, logger, events, clock
        self._loss = "val/loss" if measure else "train/loss"
        self.monitor = self._loss if settings.monitor == "val/loss" else settings.monitor
        self._sign = 1 if settings.mode == "min" else -1
        self._most_ranked = config.checkpoint.keep_best + _RANKED
        data = config.recorded()["data"]
        self.record = Record([self.monitor, settings.mode, data["val"], data["limit_val"]])
        # A checkpoint may have the value itself where the config has since come to take it from the environment.
        self._judged_by_value = [self.monitor, settings.mode, config.data.val, config.data.limit_val]
        self.is_under_way = False  # it stays so if a validation raises
        self.started_afresh = False  # whether this launch has dropped the scores of the earlier ones
        if self.monitor.startswith("val/") and not measure:
            raise InputError(f"eval.monitor is {self.monitor}, but there is no validation set. Set data.val.")

    def is_due(self, is_last: bool) -> bool:
        progress, every = self._progress, self._settings.every_steps
        due = is_last or (progress.step % every == 0 if every else progress.epoch_done)
        return due and progress.step != self.record.step

    def run(self) -> None:
        """Validate, if there is a validation set, and rank this step. Collective."""
        if self._measure:
            self.is_under_way = True
            with self._clock.during("validation"):
                self._validate(self._measure)
            self.is_under_way = False
        self.record.step = self._progress.step
        self._rank(self.monitored(None), self.monitored(self._loss))

    def _validate(self, measure: Callable[[], dict[str, float]]) -> None:
        with self._events.undone_on_error(), self._logger.undone_on_error():  # a resume will do it again
            self._events.fire(Event.BEFORE_EVAL)
            self._logger.log(measure())
            self._events.fire(Event.AFTER_EVAL)  # before the ranking, since a handler may log the monitored metric

    def monitored(self, name: str | None) -> float | None:
        """A metric's latest value, the same on all processes. For `train/`, the mean over the epoch so far."""
        name = name or self.monitor
        known = dict(self._logger.latest_on_main())
        for each in self._spellings(name):
            known |= self._logger.epoch_means() if each.startswith("train/") else {}
            if each in known:
                return known[each]
        if not self.record.step and self._measure:
            return None
        raise AgreedError(f"No metric is called {name}. There are: {', '.join(known)}. Monitor one of those.")

    def _rank(self, value: float | None, loss: float | None) -> None:
        record, progress = self.record, self._progress
        if loss is not None and math.isfinite(loss):
            if loss < record.loss.get("best", math.inf):
                record.loss |= {"best": loss, "best_epoch": progress.epoch}
            record.loss["last"] = loss
        record.waited += 1
        if value is not None and math.isfinite(value):
            record.ranking.append((value, progress.step, progress.epoch))
            record.ranking = sorted(record.ranking, key=lambda entry: self._sign * entry[0])[: self._most_ranked]
            if self._sign * value < record.reference - self._settings.min_delta:
                record.reference, record.waited = self._sign * value, 0
        if self._settings.patience and record.waited >= self._settings.patience:
            console.say(f"Stopping early: {self.monitor} has not improved in {record.waited} evaluations.")
            progress.stopped_early = True

    def forget(self, steps: list[int]) -> None:
        """Leave these steps' evaluations out of the ranking. Patience still counts from the true best."""
        self.record.ranking = [entry for entry in self.record.ranking if entry[1] not in steps]

    def forget_up_to(self, step: int) -> None:
        """Leave out the evaluations that a branch has from its parent, and count patience from its own best."""
        inherited = [ranked for ranked in self.ranked_steps() if ranked <= step]
        if inherited:
            self.forget(inherited)
            self.record.reference = min((self._sign * value for value, _, _ in self.record.ranking), default=math.inf)
            self.record.waited = 0

    def start_afresh(self) -> None:
        """Drop the scores so far, which do not compare with those to come."""
        self.record = Record(self.record.judged_by, self.record.step)
        self.started_afresh = True

    def ranked_steps(self) -> list[int]:
        return [step for _, step, _ in self.record.ranking]

    def best(self) -> dict[str, Any] | None:
        if not self.record.ranking:
            return None
        return {"metric": self.monitor, **dict(zip(("value", "step", "epoch"), self.record.ranking[0], strict=True))}

    def state_dict(self) -> dict[str, Any]:
        return vars(self.record)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        judged_by = self.record.judged_by
        self.record = replace(Record(**state), judged_by=judged_by)
        if state["judged_by"] not in (judged_by, self._judged_by_value):
            self.start_afresh()
