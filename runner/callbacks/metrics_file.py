"""metrics.jsonl, in which each step stands once however often the run is resumed."""

import zlib
from contextlib import suppress
from typing import Any

from runner.checkpoint.migrate import complete_curve_state
from runner.runtime import console
from runner.runtime.appending import Appender
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder, step_of_line, to_json, write_atomically
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.run import Run


class MetricsFile(Callback):
    """Writes each logged line to metrics.jsonl.

    A checkpoint holds the file's length and checksum, and a resume cuts off what was written after it. If the file
    does not begin that way any more, it is mended line by line. The checkpoint holds its last step's lines for that,
    since some lines of a step come before the save and some after. The state is kept under this class's name.
    """

    main_only = True

    def __init__(self, folder: RunFolder, logger: MetricsLogger) -> None:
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
        kept = self._curve_at_checkpoint(run.step)
        with self._path.open("ab") as file:
            file.truncate(len(kept))
        self._length_at_start = len(kept)
        self._checksum = zlib.crc32(kept)
        self._last_step = run.step
        self._last_lines = _final_lines(kept, run.step).decode()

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

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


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
