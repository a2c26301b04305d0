"""The tracker interface, and the callback that keeps a tracker's failure away from the run."""

import errno
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.runtime.redaction import scrub
from runner.trainer.run import Run

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Tracker:
    """Sends what a run logs somewhere else. Override what you need, and pass it among the callbacks.

    Only rank zero calls it. If a method raises, the run goes on without this tracker. A full disk is the exception,
    once it has started: that is reported once, and the tracker is still called.
    """

    def start(self, run: Run) -> None:
        """Called at the start of each launch. After a resume, steps beyond `run.step` may have been logged before."""

    def log(self, line: Mapping[str, float]) -> None:
        """Called with each `line` of metrics.jsonl: its `step`, its `epoch` and some metrics."""

    def log_text(self, name: str, text: str, step: int) -> None:
        """Called with the `name` and `text` that `Run.log_text` was given at `step`."""

    def log_image(self, name: str, image: NDArray[np.uint8], step: int) -> None:
        """Called with the `name` and `image` that `Run.log_image` was given at `step`.

        The image is height by width by 1, 3 or 4 channels.
        """

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        """Called with the histogram `name` of `step`: the `counts` of its bins, and their `edges`, one more."""

    def finish(self, run: Run) -> None:
        """Called at the end of each launch. `run.status` is finished, interrupted or failed."""


class Trackers(Callback):
    """Calls each tracker, and drops one that fails for another reason than a disk that is full for a while."""

    def __init__(self, trackers: list[Tracker]) -> None:
        self._waiting, self._live = trackers, list[Tracker]()
        self._warned: set[int] = set()  # the id of each that has met a full disk

    def before_run(self, run: Run) -> None:
        self._live = self._waiting
        self._call("start", run)

    def on_log(self, run: Run) -> None:
        self._call("log", run.line)

    def log_text(self, name: str, text: str, step: int) -> None:
        self._call("log_text", name, text, step)

    def log_image(self, name: str, image: Any, step: int) -> None:
        pixels = image.detach().cpu() if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))
        pixels = pixels.unsqueeze(-1) if pixels.ndim == 2 else pixels
        if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
            pixels = pixels.permute(1, 2, 0)
        if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4):
            raise InputError(f"The image {name} has shape {tuple(np.shape(image))}. Give one of 1, 3 or 4 channels.")
        if pixels.is_floating_point():
            pixels = (pixels.float().clamp(0, 1) * 255).round()
        self._call("log_image", name, pixels.to(torch.uint8).numpy(), step)

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        self._call("log_histogram", name, counts, edges, step)

    def finish(self, run: Run) -> None:
        self._call("finish", run)

    def _call(self, method: str, *arguments: Any) -> None:
        for tracker in self._live:
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                name = type(tracker).__name__
                if method == "start" or not (isinstance(error, OSError) and error.errno in _DISK_FULL):
                    self._live = [other for other in self._live if other is not tracker]
                    console.warn(scrub(f"{name}.{method} failed: {error!r}. Training goes on without it."))
                elif id(tracker) not in self._warned:
                    self._warned.add(id(tracker))
                    console.warn(f"{name} cannot write: {error}. Make room on that disk, and it goes on.")
