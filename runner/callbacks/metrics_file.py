"""metrics.jsonl, in which each step stands once however often the run is resumed."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runner.checkpoint.migrate import complete_curve_state
from runner.runtime import console
from runner.runtime.appending import Appender
from runner.runtime.events import Callback
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, kind_of, step_of_line, to_json, write_atomically
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.run import Run

_MOST_LINES_OF_A_STEP = 64


class MetricsFile(Callback):
    """Writes each logged line to metrics.jsonl.

    A checkpoint holds the file's length and checksum, and a resume cuts off what was written after it. If the file
    does not begin that way any more, it is mended line by line. The checkpoint holds its last step's lines for that,
    since some lines of a step come before the save and some after. The state is kept under this class's name.

    Only rank zero writes. The others keep the last step's lines, in case they have to save without it.
    """

    def __init__(self, folder: RunFolder, logger: MetricsLogger, progress: Progress, is_main: bool) -> None:
        self._progress = progress
        self._is_main = is_main
        self._folder = folder
        self._path = folder.metrics
        self._logger = logger
        self._appender = Appender(self._path)
        self._length_at_start = 0
        self._checksum = 0  # of the file and what is unwritten
        self._last_step = 0
        self._last_lines = ""
        self._saved = self.state_dict()

    @property
    def length(self) -> int:
        """The file's length in bytes."""
        return self._length_at_start + self._appender.written

    def before_run(self, run: Run) -> None:
        self.cut_back(run.step)

    def cut_back(self, step: int) -> None:
        """Make the file what it was at the checkpoint that has been loaded."""
        self._last_step = step
        self._last_lines = ""
        if not self._is_main:
            return
        self.close()
        self._appender = Appender(self._path)
        kept = self._curve_at_checkpoint(step)
        with self._path.open("ab") as file:
            file.truncate(len(kept))
        self._length_at_start = len(kept)
        self._checksum = zlib.crc32(kept)
        self._last_lines = _final_lines(kept, step).decode()

    def _curve_at_checkpoint(self, step: int) -> bytes:
        """Return the part of the file that was logged before the checkpoint. A damaged file is mended first."""
        curve = self._folder.read_curve()
        saved = complete_curve_state(self._saved, curve, step)
        kept = curve[: saved["length"]]
        if len(kept) == saved["length"] and zlib.crc32(kept) == saved["crc32"]:
            return kept
        console.warn(
            f"{self._path} lacks lines up to step {step}, or has torn ones, which are left out. "
            "The curve may have a gap there. Training is not affected."
        )
        last_lines: str = saved["last_lines"]
        mended = _whole_lines_before(curve, saved["last_step"]) + last_lines.encode()
        write_atomically(self._path, mended)
        return mended

    def on_log(self, run: Run) -> None:
        values: dict[str, Any] = dict(run.line)
        if "train/grad_norm" in values and self._logger.fingerprint:
            values["fingerprint"] = self._logger.fingerprint
        line = to_json(values) + "\n"
        if run.line["step"] != self._last_step:
            self._last_step = int(run.line["step"])
            self._last_lines = ""
        self._last_lines += line
        if not self._is_main:
            return
        self._checksum = zlib.crc32(line.encode(), self._checksum)

        was_behind = bool(self._appender.unwritten)
        self._appender.unwritten += line.encode()
        try:
            self._appender.write()
        except OSError as error:
            if not was_behind:
                console.warn(f"{self._path} cannot be written: {error.strerror}. Its lines are held until it can.")

    def close(self) -> None:
        if self._appender.unwritten:
            with suppress(OSError):
                self._appender.write()
        self._appender.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "length": self.length + len(self._appender.unwritten),
            "crc32": self._checksum,
            "last_step": self._last_step,
            "last_lines": self._last_lines,
        }

    def defer_state(self, copier: object) -> Callable[[], dict[str, Any]]:
        state = self.state_dict()
        if self._is_main:
            return lambda: state
        last_whole_step = self._progress.step if self._progress.settled else self._progress.step - 1
        return lambda: self._state_from_file(last_whole_step, state["last_lines"].encode())

    def _state_from_file(self, step: int, own_lines: bytes) -> dict[str, Any]:
        """Return the state of the file up to `step`, with any of `own_lines` that rank zero did not live to write."""
        kept = _whole_lines_before(self._folder.read_curve(), step + 1)
        written = [_step_and_kind(line) for line in kept.splitlines()[-_MOST_LINES_OF_A_STEP:]]
        kept += b"".join(line for line in own_lines.splitlines(keepends=True) if _step_and_kind(line) not in written)
        last_step = step_of_line(kept.splitlines(keepends=True)[-1]) if kept else 0
        last_lines = _final_lines(kept, last_step or 0).decode()
        return {"length": len(kept), "crc32": zlib.crc32(kept), "last_step": last_step, "last_lines": last_lines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _step_and_kind(line: bytes) -> tuple[int, str]:
    values = json.loads(line)
    first_name = next(name for name in values if name not in ("step", "epoch"))
    return values["step"], kind_of(first_name)


def _whole_lines_before(curve: bytes, step: int) -> bytes:
    """Return the lines of the steps before `step`, less any that are torn."""
    kept = []
    for line in curve.splitlines(keepends=True):
        line_step = step_of_line(line)
        if line_step is not None and line_step < step:
            kept.append(line)
    return b"".join(kept)


def _final_lines(curve: bytes, step: int) -> bytes:
    """Return the lines at the curve's end that are of `step`."""
    final = b""
    for line in reversed(curve.splitlines(keepends=True)):
        if step_of_line(line) != step:
            break
        final = line + final
    return final
