"""How many steps a run has. Where tokens end it or change its batch size, that is only known as the batches come."""

from runner.data.batch import SyncedBatch
from runner.data.train_loader import TrainLoader
from runner.optim.schedules import Schedules
from runner.runtime.progress import Progress


class RunLength:
    """Keeps `total_steps`, and the schedules in line with it. `tokens` is the config's `train.tokens`.

    It counts on from where the run stands, so it is also right after a change of the batch size.
    """

    def __init__(self, loader: TrainLoader, progress: Progress, tokens: int | None) -> None:
        self._loader = loader
        self._progress = progress
        self._tokens = tokens
        self.is_estimated = loader.forecast.follows_tokens
        self.total_steps = self._last_step(self._weight_per_sample(), tokens)  # None if it is not known

    def start(self, schedules: Schedules) -> None:
        """Set the rates for the coming step, after a build or a load."""
        schedules.start(self._progress, self.total_steps or self._tokens)

    def count_again(self) -> None:
        """Follow a training set of another length. The schedules are left as they are."""
        self.total_steps = self._last_step(self._weight_per_sample(), self._tokens)

    def stretch_to_tokens(self, coming: SyncedBatch, schedules: Schedules) -> None:
        """Stretch the schedules, so that the share of them that has passed is the share of the tokens that is spent."""
        if not self.is_estimated:
            return
        progress = self._progress
        weight_per_sample = self._weight_per_sample(coming)
        self.total_steps = self._last_step(weight_per_sample, self._tokens)
        by_share: float | None = self.total_steps or self._tokens
        if self._tokens and progress.weight:
            by_share = progress.step * self._tokens / progress.weight
            by_share = min(by_share, self._last_step(weight_per_sample, tokens=None) or by_share)
        schedules.start(progress, by_share, self.total_steps)

    def samples_left(self) -> float | None:
        """Return how many samples the run has yet to train on, or None if that is not known."""
        rest = self._loader.forecast.rest(self._progress, self._weight_per_sample(), self._tokens)
        return rest.samples if rest else None

    def work_left(self) -> float | None:
        """Return what is left of the run, in steps of the current batch size. That tells the time left."""
        samples = self.samples_left()
        return None if samples is None else samples / self._loader.forecast.mean_batch(self._loader.sampler.batch_size)

    def _weight_per_sample(self, coming: SyncedBatch | None = None) -> float | None:
        """Return the mean weight of the sampler's items so far, or None before the first."""
        progress = self._progress
        weight = progress.weight + (coming.weight if coming else 0)
        items = progress.samples + (coming.local.samples if coming else 0)
        sampler = self._loader.sampler
        if sampler.yields in ("batches", "index lists"):
            items = (progress.step + bool(coming)) * sampler.batch_size
        return weight / items if weight and items else None

    def _last_step(self, weight_per_sample: float | None, tokens: int | None) -> int | None:
        rest = self._loader.forecast.rest(self._progress, weight_per_sample, tokens)
        return self._progress.step + rest.steps if rest else None
