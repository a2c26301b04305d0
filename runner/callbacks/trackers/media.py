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
        self._folder, self._step, self._written = folder, -1, Counter[str]()

    def start(self, run: Run) -> None:
        """What a killed launch logged after its checkpoint is not this run's any more."""
        self._folder.remove_media_after(run.step)

    def log_text(self, name: str, text: str, step: int) -> None:
        content = str(text).encode(errors="replace")
        write_atomically(self._path(name, step, "txt"), content, durable=False)

    def log_image(self, name: str, image: NDArray[np.uint8], step: int) -> None:
        from PIL import Image

        Image.fromarray(image.squeeze(-1) if image.shape[-1] == 1 else image).save(content := io.BytesIO(), "png")
        write_atomically(self._path(name, step, "png"), content.getvalue(), durable=False)

    def _path(self, name: str, step: int, suffix: str) -> Path:
        if step != self._step:
            self._step, self._written = step, Counter()
        self._written[key := f"{name}.{suffix}"] += 1
        path = self._folder.media_file(name, step, self._written[key], suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
