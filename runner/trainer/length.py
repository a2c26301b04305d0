"""How many steps a run has. Under a token budget, that is only known as the batches come."""

from runner.data.train_loader import TrainLoader
from runner.optim.schedules import Schedules
from runner.runtime.progress import Progress


class RunLength:
    """Keeps `total_steps`, and the schedules in line with it. `tokens` is the config's `train.tokens`."""

    def __init__(self, loader: TrainLoader, progress: Progress, tokens: int | None) -> None:
        self._loader = loader
        self._progress = progress
        self._tokens = tokens
        self.total_steps = loader.total_steps(progress)  # None if it is not known

    def start(self, schedules: Schedules) -> None:
        """Set the rates for the coming step, after a build or a load."""
        schedules.start(self._progress, self.total_steps or self._tokens)

    def stretch_to_tokens(self, coming_weight: float, schedules: Schedules) -> None:
        """Stretch the schedules, so that the share of them that has passed is the share of the tokens that is spent."""
        if not self._tokens:
            return
        progress = self._progress
        self.total_steps = self._loader.total_steps(progress, coming_weight)
        if progress.weight:
            steps = progress.step * self._tokens / progress.weight
        else:
            steps = self.total_steps or self._tokens
        schedules.start(progress, min(steps, self._loader.most_steps(progress) or steps))
