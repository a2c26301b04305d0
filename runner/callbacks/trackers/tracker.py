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
_CHANNEL_COUNTS = (1, 3, 4)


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
    """Passes what the run logs on to each tracker. One that fails is dropped, unless a full disk is the cause."""

    def __init__(self, trackers: list[Tracker]) -> None:
        self._trackers = trackers
        self._active: list[Tracker] = []  # those that have been started, and have not failed
        self._warned_of_full_disk: set[int] = set()  # the trackers' ids

    def before_run(self, run: Run) -> None:
        self._active = self._trackers
        self._call_all("start", run)

    def on_log(self, run: Run) -> None:
        self._call_all("log", run.line)

    def log_text(self, name: str, text: str, step: int) -> None:
        self._call_all("log_text", name, text, step)

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._call_all("log_image", name, _to_pixels(name, image), step)

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        self._call_all("log_histogram", name, counts, edges, step)

    def finish(self, run: Run) -> None:
        self._call_all("finish", run)

    def _call_all(self, method: str, *arguments: Any) -> None:
        for tracker in self._active:
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                self._handle_failure(tracker, method, error)

    def _handle_failure(self, tracker: Tracker, method: str, error: Exception) -> None:
        name = type(tracker).__name__
        is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL
        if method == "start" or not is_disk_full:
            self._active = [other for other in self._active if other is not tracker]
            console.warn(scrub(f"{name}.{method} failed: {error!r}. Training goes on without it."))
        elif id(tracker) not in self._warned_of_full_disk:
            self._warned_of_full_disk.add(id(tracker))
            console.warn(f"{name} cannot write: {error}. Make room on that disk, and it goes on.")


def _to_pixels(name: str, image: Any) -> NDArray[np.uint8]:
    """Return a tensor, an array or a PIL image as bytes, height by width by channels. Floats run from 0 to 1."""
    if not isinstance(image, torch.Tensor):
        image = torch.from_numpy(np.array(image))
    pixels: torch.Tensor = image.detach().cpu()

    if pixels.ndim == 2:
        pixels = pixels.unsqueeze(-1)
    if pixels.ndim == 3 and pixels.shape[-1] not in _CHANNEL_COUNTS:  # so the channels come first
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in _CHANNEL_COUNTS:
        raise InputError(f"The image {name} has shape {tuple(image.shape)}. Give one of 1, 3 or 4 channels.")

    if pixels.is_floating_point():
        pixels = (pixels.float().clamp(0, 1) * 255).round()
    return pixels.to(torch.uint8).numpy()
