"""TensorBoard event files, in the run folder's tensorboard/."""

import itertools
import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import Any

from runner.callbacks.trackers.tracker import Tracker
from runner.config.compare import shareable
from runner.runtime.appending import Appender
from runner.runtime.privacy import keep_as_private
from runner.trainer.run import Run

_MAX_HELD_BYTES = 64 * 2**20


class EventFile:
    """One launch's event file. What the disk does not take is held, and written with the next events.

    TensorBoard's own writer cannot do that: an error ends its thread, and can leave the caller waiting for good.

    Args:
        folder: Where the file goes.
        sources: The config's files. The events hold the config, so the folder is made as private as those are.
    """

    def __init__(self, folder: Path, sources: Sequence[Path] = ()) -> None:
        self._sources = sources
        # TensorBoard reads a folder's files in the order of their names.
        self._appender = Appender(folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")

    def add(self, **fields: Any) -> None:
        """Hold an event with those `fields` until the next `write`. It is dropped if too much is held already."""
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        if len(self._appender.unwritten) >= _MAX_HELD_BYTES:
            return
        event = Event(wall_time=time.time(), **fields)
        record = BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._appender.unwritten += record.getvalue()

    def write(self) -> None:
        """Append the events that are held. After an OSError, the next call goes on where this one stopped."""
        if not self._appender.written:
            folder = self._appender.path.parent
            folder.mkdir(exist_ok=True)
            keep_as_private(folder, self._sources)
        self._appender.write()

    def close(self) -> None:
        self._appender.close()


class TensorBoard(Tracker):
    """Writes what is logged to an event file, with the config as the run's hyperparameters.

    Args:
        best: Returns the best evaluation so far. TensorBoard compares runs by its value, as `hp_metric`.
    """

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

        hyperparameters = {}
        for key, value in shareable(run.config).items():
            is_scalar = isinstance(value, bool | int | float | str)
            hyperparameters[key] = value if is_scalar else json.dumps(value)
        for encoded in summary.hparams(hyperparameters, {"hp_metric": 0}):
            self._file.add(summary=encoded)

    def log(self, line: Mapping[str, float]) -> None:
        scalars = []
        for name, value in line.items():
            # Each of a step's lines has the epoch, which is plotted once.
            if name == "step" or (name == "epoch" and "train/loss" not in line):
                continue
            scalars.append(self._encode.scalar(name, value))
        self._write(int(line["step"]), *scalars)

    def log_text(self, name: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, which leaves an indented block as it is.
        indented = "".join(f"    {line}\n" for line in text.splitlines())
        self._write(step, self._encode.text(name, indented))

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._write(step, self._encode.image(name, image, dataformats="HWC"))

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        # TensorBoard also wants the sums of the values and of their squares. A bin's middle stands for its values.
        middles = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
        bins = list(zip(counts, middles, strict=True))
        histogram = self._encode.histogram_raw(
            name,
            min=edges[0],
            max=edges[-1],
            num=sum(counts),
            sum=sum(count * middle for count, middle in bins),
            sum_squares=sum(count * middle**2 for count, middle in bins),
            bucket_limits=edges[1:],
            bucket_counts=counts,
        )
        self._write(step, histogram)

    def finish(self, run: Run) -> None:
        with closing(self._file):
            best = self._best()
            if best:
                self._file.add(step=run.step, summary=self._encode.scalar("hp_metric", best["value"]))
            self._file.write()

    def _write(self, step: int, *summaries: Any) -> None:
        for summary in summaries:
            self._file.add(step=step, summary=summary)
        self._file.write()
