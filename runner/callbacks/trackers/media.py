"""Logged text and images, as files in the run folder."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runner.callbacks.trackers.tracker import Tracker
from runner.runtime.run_folder import RunFolder, write_atomically
from runner.trainer.run import Run


class Media(Tracker):
    """Writes `media/<name>/step-00000100.txt` and `.png`. A second one of that name and step ends in `-2`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._step = -1
        self._counts: Counter[tuple[str, str]] = Counter()  # of the files written at that step, by name and suffix

    def start(self, run: Run) -> None:
        """Remove what a killed launch logged after its last checkpoint."""
        self._folder.remove_media_after(run.step)

    def log_text(self, name: str, text: str, step: int) -> None:
        content = str(text).encode(errors="replace")
        write_atomically(self._next_path(name, step, "txt"), content, durable=False)

    def log_image(self, name: str, image: NDArray[np.uint8], step: int) -> None:
        from PIL import Image

        if image.shape[-1] == 1:
            image = image.squeeze(-1)
        png = io.BytesIO()
        Image.fromarray(image).save(png, "png")
        write_atomically(self._next_path(name, step, "png"), png.getvalue(), durable=False)

    def _next_path(self, name: str, step: int, suffix: str) -> Path:
        """Return the path of the next file of this name and step, and make its folder."""
        if step != self._step:
            self._step = step
            self._counts.clear()
        self._counts[name, suffix] += 1
        path = self._folder.media_file(name, step, self._counts[name, suffix], suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
