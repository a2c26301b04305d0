"""TensorBoard event files, in the run folder's tensorboard/."""

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from runner.config.compare import shareable
from runner.runtime.torch_internals import add_summary
from runner.trainer.run import Run
from runner.trainer.trackers.tracker import Tracker


class TensorBoard(Tracker):
    """`best` gives the best evaluation so far, which the run is compared by among its hyperparameters."""

    def __init__(self, best: Callable[[], dict[str, Any] | None]) -> None:
        self._best = best

    def start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        # purge_step hides what a killed launch logged after its last checkpoint.
        self._writer = SummaryWriter(str(run.run_dir / "tensorboard"), purge_step=run.step + 1, flush_secs=10)
        settings = {
            key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for key, value in shareable(run.config).items()
        }
        # `add_hparams` would put them in a run of their own, apart from the curves.
        for summary in hparams(settings, {"hp_metric": 0}):
            add_summary(self._writer, summary)
        run.on("before_save", lambda _: self._writer.flush())

    def log(self, line: Mapping[str, float]) -> None:
        for name, value in line.items():
            if name != "step" and (name != "epoch" or "train/loss" in line):
                self._writer.add_scalar(name, value, line["step"])

    def log_text(self, name: str, text: str, step: int) -> None:
        self._writer.add_text(name, "".join(f"    {row}\n" for row in text.splitlines()), step)  # it renders Markdown

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._writer.add_image(name, image, step, dataformats="HWC")

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        middles = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
        total, squares = (sum(n * middle**power for n, middle in zip(counts, middles, strict=True)) for power in (1, 2))
        self._writer.add_histogram_raw(name, edges[0], edges[-1], sum(counts), total, squares, edges[1:], counts, step)

    def finish(self, run: Run) -> None:
        if best := self._best():
            self._writer.add_scalar("hp_metric", best["value"], run.step)
        self._writer.close()
