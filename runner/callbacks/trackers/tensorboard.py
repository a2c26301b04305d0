"""TensorBoard event files, in the run folder's tensorboard/."""

import itertools
import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any

from runner.callbacks.trackers.tracker import Tracker
from runner.config.compare import shareable
from runner.runtime.privacy import keep_as_private
from runner.trainer.run import Run

_MOST_HELD_BYTES = 64 * 2**20


class EventFile:
    """One launch's event file. What the disk does not take is held, and written with the next events.

    TensorBoard's own writer cannot do that: an error ends its thread, and can leave the caller waiting for good.
    The folder is as private as the `sources` of the config in it.
    """

    def __init__(self, folder: Path, sources: Sequence[Path] = ()) -> None:
        self._sources = sources
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"  # read in name order
        self._file: FileIO | None = None
        self._unwritten = bytearray()

    def add(self, **fields: Any) -> None:
        """Hold an event with those `fields` until the next `write`."""
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        if len(self._unwritten) < _MOST_HELD_BYTES:
            record = BytesIO()
            RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._unwritten += record.getvalue()

    def write(self) -> None:
        try:
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                keep_as_private(self._path.parent, self._sources)
                self._file = FileIO(self._path, "a")
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            error.filename = str(self._path)
            raise

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class TensorBoard(Tracker):
    """`best` gives the best evaluation so far, which the run is compared by among its hyperparameters."""

    def __init__(self, best: Callable[[], dict[str, Any] | None]) -> None:
        self._best = best

    def start(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from torch.utils.tensorboard import summary

        self._encode = summary
        self._file = EventFile(run.run_dir / "tensorboard", run.config.origin.files)
        self._file.add(file_version="brain.Event:2")
        # This hides what a killed launch logged after its last checkpoint.
        self._file.add(step=run.step + 1, session_log=SessionLog(status=SessionLog.START))
        settings = {
            key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for key, value in shareable(run.config).items()
        }
        for each in summary.hparams(settings, {"hp_metric": 0}):
            self._file.add(summary=each)

    def log(self, line: Mapping[str, float]) -> None:
        names = [name for name in line if name != "step" and (name != "epoch" or "train/loss" in line)]
        self._write(int(line["step"]), *(self._encode.scalar(name, line[name]) for name in names))

    def log_text(self, name: str, text: str, step: int) -> None:
        indented = "".join(f"    {row}\n" for row in text.splitlines())  # it renders Markdown
        self._write(step, self._encode.text(name, indented))

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._write(step, self._encode.image(name, image, dataformats="HWC"))

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        middles = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
        total, squares = (sum(n * middle**power for n, middle in zip(counts, middles, strict=True)) for power in (1, 2))
        moments = sum(counts), total, squares
        self._write(step, self._encode.histogram_raw(name, edges[0], edges[-1], *moments, edges[1:], counts))

    def finish(self, run: Run) -> None:
        with closing(self._file):
            if best := self._best():
                self._file.add(step=run.step, summary=self._encode.scalar("hp_metric", best["value"]))
            self._file.write()

    def _write(self, step: int, *summaries: Any) -> None:
        for each in summaries:
            self._file.add(step=step, summary=each)
        self._file.write()
