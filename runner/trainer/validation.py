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

_SPARE_RANKS = 32  # beyond those that are kept, since a checkpoint that could not be written leaves a gap


@dataclass
class Scores:
    """The evaluations so far. The fields' names are part of the checkpoint format."""

    judged_by: list[Any]  # with another metric or other data, the old scores would not compare
    step: int = 0  # of the latest evaluation
    ranking: list[tuple[float, int, int]] = field(default_factory=list)  # value, step and epoch; best first
    reference: float = math.inf  # the value that resets `patience` when it is beaten, signed so that less is better
    waited: int = 0  # evaluations since then
    loss: dict[str, Any] = field(default_factory=dict)


class Validation:
    """Validates when that is due, ranks the results by `eval.monitor`, and ends the run when patience runs out.

    Args:
        config: The run's.
        mode: `min` or `max`, which says what is better in the monitored metric.
        measure: Gives the validation metrics. None if there is no validation set.
        spellings: Gives the names under which a monitored metric may have been logged, if there are several.
        own_rule: Says whether a step is to be validated, in place of each epoch's last.
    """

    def __init__(
        self,
        config: Config,
        mode: str,
        measure: Callable[[], dict[str, float]] | None,
        progress: Progress,
        logger: MetricsLogger,
        events: Events,
        clock: Clock,
        spellings: Callable[[str], Iterable[str]] | None = None,
        own_rule: Callable[[Progress], bool] | None = None,
    ) -> None:
        self._settings = config.eval
        self._measure = measure
        self._progress = progress
        self._logger = logger
        self._events = events
        self._clock = clock
        self._spellings = spellings or (lambda name: [name])
        self._rule = own_rule or (lambda progress: progress.epoch_done)
        self._sign = 1 if mode == "min" else -1
        self._most_ranked = config.checkpoint.keep_best + _SPARE_RANKS

        self.has_data = measure is not None
        self._loss_name = "val/loss" if self.has_data else "train/loss"
        self.monitor = self._loss_name if config.eval.monitor == "val/loss" else config.eval.monitor
        if self.monitor.startswith("val/") and not self.has_data:
            raise InputError(f"eval.monitor is {self.monitor}, but there is no validation set. Set data.val.")

        data = config.recorded()["data"]
        self.scores = Scores([self.monitor, mode, data["val"], data["limit_val"]])
        # A checkpoint may have the value itself where the config has since come to take it from the environment.
        self._judged_by_value = [self.monitor, mode, config.data.val, config.data.limit_val]
        self.is_under_way = False  # it stays true if a validation raises
        self.started_afresh = False  # whether this launch has dropped the scores of the earlier ones

    def is_due(self, is_last: bool) -> bool:
        """Return whether the step just made, which may be the run's last, is still to be validated."""
        progress = self._progress
        if progress.step == self.scores.step:
            return False
        if is_last:
            return True
        if self._settings.every_steps:
            return progress.step % self._settings.every_steps == 0
        return self._rule(progress)

    def run(self) -> None:
        """Validate, if there is a validation set, and rank this step. Collective."""
        if self._measure:
            self.is_under_way = True
            # After an error, a resume will do it all again.
            with self._clock.during("validation"), self._events.undone_on_error(), self._logger.undone_on_error():
                self._events.fire(Event.BEFORE_EVAL)
                self._logger.log(self._measure())
                self._events.fire(Event.AFTER_EVAL)  # before the ranking, since a handler may log the monitored metric
            self.is_under_way = False
        self.scores.step = self._progress.step
        value = self.monitored(self.monitor)
        self._note_loss(self.monitored(self._loss_name))
        self._rank(value)

    def monitored(self, name: str | None) -> float | None:
        """Return a metric's latest value, the same on all processes, or None before the first validation. Collective.

        For a name under `train/`, that is the mean over the epoch so far. None stands for `eval.monitor`.
        """
        name = name or self.monitor
        known = dict(self._logger.latest_on_main())
        for spelling in self._spellings(name):
            if spelling.startswith("train/"):
                known |= self._logger.epoch_means()
            if spelling in known:
                return known[spelling]
        if self.has_data and not self.scores.step:
            return None
        raise AgreedError(f"No metric is called {name}. There are: {', '.join(known)}. Monitor one of those.")

    def _note_loss(self, loss: float | None) -> None:
        if loss is None or not math.isfinite(loss):
            return
        if loss < self.scores.loss.get("best", math.inf):
            self.scores.loss |= {"best": loss, "best_epoch": self._progress.epoch}
        self.scores.loss["last"] = loss

    def _rank(self, value: float | None) -> None:
        scores = self.scores
        progress = self._progress
        scores.waited += 1
        if value is not None and math.isfinite(value):
            scores.ranking.append((value, progress.step, progress.epoch))
            scores.ranking = sorted(scores.ranking, key=lambda entry: self._sign * entry[0])[: self._most_ranked]
            if self._sign * value < scores.reference - self._settings.min_delta:
                scores.reference = self._sign * value
                scores.waited = 0
        if self._settings.patience and scores.waited >= self._settings.patience:
            console.say(f"Stopping early: {self.monitor} has not improved in {scores.waited} evaluations.")
            progress.stopped_early = True

    def ranked_steps(self) -> list[int]:
        """Return the steps that were evaluated, the best first."""
        return [step for _, step, _ in self.scores.ranking]

    def best(self) -> dict[str, Any] | None:
        """Return the best evaluation so far, as `Result.best` has it."""
        if not self.scores.ranking:
            return None
        value, step, epoch = self.scores.ranking[0]
        return {"metric": self.monitor, "value": value, "step": step, "epoch": epoch}

    def forget(self, steps: list[int]) -> None:
        """Leave these steps' evaluations out of the ranking. Patience still counts from the true best."""
        self.scores.ranking = [entry for entry in self.scores.ranking if entry[1] not in steps]

    def forget_up_to(self, step: int) -> None:
        """Leave out the evaluations that a branch has from its parent, and count patience from its own best."""
        inherited = [ranked for ranked in self.ranked_steps() if ranked <= step]
        if inherited:
            self.forget(inherited)
            self.scores.reference = min((self._sign * value for value, _, _ in self.scores.ranking), default=math.inf)
            self.scores.waited = 0

    def start_afresh(self) -> None:
        """Drop the scores so far, which do not compare with those to come."""
        self.scores = Scores(self.scores.judged_by, self.scores.step)
        self.started_afresh = True

    def state_dict(self) -> dict[str, Any]:
        return vars(self.scores)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        judged_by = self.scores.judged_by
        self.scores = replace(Scores(**state), judged_by=judged_by)
        if state["judged_by"] not in (judged_by, self._judged_by_value):
            self.start_afresh()
