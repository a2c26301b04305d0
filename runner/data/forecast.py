"""How large a run's batches are as it goes, and from that, how much of it is left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.config.schema import BatchStage, TrainSection
from runner.data.samplers import Sampler
from runner.runtime.progress import Progress


class Rest(NamedTuple):
    """What is left of a run."""

    steps: int  # below zero if it has been made shorter than it already is
    samples: float


@dataclass
class _Place:
    """Where a run would stand."""

    step: int
    weight: float
    samples: float
    offset: int  # in the data epoch
    steps_left: float  # until `train.steps`, or the last of the epochs that have `train.steps_per_epoch`
    data_epochs_left: float  # after the one under way


class Forecast:
    """Follows `data.batch_schedule` from where a run stands to its end.

    Args:
        sampler: That of the training set, with the batch size that follows the stages.
        stages: The config's `data.batch_schedule`.
        train: The config's `train` section, which gives the run's length.
    """

    def __init__(self, sampler: Sampler, stages: Sequence[BatchStage], train: TrainSection) -> None:
        self._sampler = sampler
        self._stages = [*stages, BatchStage(batch_size=sampler.batch_size)]
        self._train = train
        self.follows_tokens = bool(train.tokens) or any(stage.until_tokens for stage in stages)

    def batch_size(self, step: int, weight: float) -> int:
        """Return the size of the batch that follows this many steps and tokens."""
        return next(stage.batch_size for stage in self._stages if not _is_over(stage, step, weight))

    def rest(self, progress: Progress, weight_per_sample: float | None, tokens: int | None) -> Rest | None:
        """Return what is left until the first of the run's limits, or None if that is not known.

        Args:
            progress: Where the run stands.
            weight_per_sample: What a sample is expected to weigh, if any has been seen.
            tokens: The budget of tokens, if that is to count as a limit.
        """
        place = self._place_of(progress)
        for stage in self._stages:
            if _is_over(stage, place.step, place.weight):
                continue
            size = stage.batch_size
            weight_per_step = self.mean_batch(size) * (weight_per_sample or 1)
            to_end = min(place.steps_left, self._steps_to_last_epochs_end(place, size))
            if to_end < 0:
                return Rest(int(to_end), 0)
            if tokens and weight_per_sample:
                to_end = min(to_end, _steps_for(max(0, tokens - place.weight), weight_per_step))
            in_stage = (stage.until_step or math.inf) - place.step
            if stage.until_tokens:
                in_stage = min(in_stage, _steps_for(stage.until_tokens - place.weight, weight_per_step))
            if min(to_end, in_stage) == math.inf:
                return None
            self._advance(place, int(min(to_end, in_stage)), size, weight_per_step)
            if to_end <= in_stage:
                break
        return Rest(place.step - progress.step, place.samples)

    def _place_of(self, progress: Progress) -> _Place:
        train = self._train
        has_begun = bool(progress.step) and not progress.epoch_done
        later_epochs = math.inf
        if train.epochs:
            later_epochs = train.epochs - progress.epoch - (2 if progress.epoch_done else 1)
        steps_left = (train.steps or math.inf) - progress.step
        if not train.steps_per_epoch:
            offset = progress.cursor.offset if has_begun else 0
            return _Place(progress.step, progress.weight, 0, offset, steps_left, later_epochs)
        in_epoch = max(1, train.steps_per_epoch - progress.step_in_epoch) if has_begun else train.steps_per_epoch
        steps_left = min(steps_left, in_epoch + later_epochs * train.steps_per_epoch)
        return _Place(progress.step, progress.weight, 0, 0, steps_left, math.inf)

    def mean_batch(self, size: int) -> float:
        """Return the mean size of a data epoch's batches, of which the last may be short."""
        steps = self._sampler.steps_left(0, size)
        return self._sampler.items_in(steps, size) / steps if steps else size

    def _steps_to_last_epochs_end(self, place: _Place, size: int) -> float:
        per_epoch = self._sampler.steps_left(0, size)
        if not per_epoch or place.data_epochs_left == math.inf:
            return math.inf
        return (self._sampler.steps_left(place.offset, size) or 0) + place.data_epochs_left * per_epoch

    def _advance(self, place: _Place, steps: int, size: int, weight_per_step: float) -> None:
        place.step += steps
        place.steps_left -= steps
        place.weight += steps * weight_per_step
        place.samples += steps * self.mean_batch(size)
        in_epoch = self._sampler.steps_left(place.offset, size)
        per_epoch = self._sampler.steps_left(0, size)
        if in_epoch is None or not per_epoch or steps < in_epoch:
            place.offset += steps * size
            return
        whole_epochs, into_next = divmod(steps - in_epoch, per_epoch)
        place.data_epochs_left -= whole_epochs + 1
        place.offset = into_next * size


def _is_over(stage: BatchStage, step: int, weight: float) -> bool:
    return step >= (stage.until_step or math.inf) or weight >= (stage.until_tokens or math.inf)


def _steps_for(weight: float, weight_per_step: float) -> int:
    return math.ceil(weight / weight_per_step - 1e-9)
