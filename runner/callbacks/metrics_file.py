"""metrics.jsonl, in which each step stands once however often the run is resumed."""

import itertools
import os
import zlib
from contextlib import suppress
from typing import Any

from runner.runtime import console
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder, parse_line, to_json, write_atomically
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.run import Run


class MetricsFile(Callback):
    """A checkpoint holds the file's length and checksum, and a resume cuts off what was written after it.

    If the file no longer begins that way, it is mended line by line. The checkpoint holds its last step's lines for
    that, since some lines of a step come before the save and some after. The state is kept under this class's name.
    """

    main_only = True

    def __init__(self, folder: RunFolder, logger: MetricsLogger) -> None:
        self._path, self._logger = folder.metrics, logger
        self._descriptor: int | None = None
        self.length = 0  # of the file, in bytes
        self._unwritten = b""
        self._checksum = 0  # of the file and what is unwritten
        self._last_step, self._last_lines = 0, ""
        self._saved: dict[str, Any] = {"length": 0, "crc32": 0, "last_step": 0, "last_lines": ""}

    def before_run(self, run: Run) -> None:
        saved = self._saved
        content = self._path.read_bytes() if self._path.exists() else b""
        kept = content[: saved["length"]]
        if len(kept) < saved["length"] or zlib.crc32(kept) != saved.get("crc32"):
            kept = self._mended(content, run.step)
            if "crc32" in saved or len(kept) != saved["length"] or not content.startswith(kept):
                console.warn(
                    f"{self._path} lacks lines up to step {run.step}, or has torn ones, which are left out. "
                    "The curve may have a gap there. Training is not affected."
                )
                write_atomically(self._path, kept)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        os.ftruncate(self._descriptor, len(kept))
        self.length, self._checksum = len(kept), zlib.crc32(kept)
        at_step = itertools.takewhile(lambda line: _step_of(line) == run.step, reversed(kept.splitlines(keepends=True)))
        self._last_step, self._last_lines = run.step, b"".join(reversed(list(at_step))).decode()

    def _mended(self, content: bytes, step: int) -> bytes:
        """The whole lines that were logged before the checkpoint of `step` was saved."""
        saved, kept, end = self._saved, [], 0
        for line in content.splitlines(keepends=True):
            end += len(line)
            if (own := _step_of(line)) is None:
                continue
            # A checkpoint of an earlier release has only the length to go by.
            if (
                own < saved["last_step"]
                if "last_step" in saved
                else own < step or (own == step and end <= saved["length"])
            ):
                kept.append(line)
        return b"".join(kept) + str(saved.get("last_lines", "")).encode()

    def on_log(self, run: Run) -> None:
        fingerprint = self._logger.fingerprint if "train/grad_norm" in run.line else None
        line = to_json(dict(run.line) | ({"fingerprint": fingerprint} if fingerprint else {})) + "\n"
        if run.line["step"] != self._last_step:
            self._last_step, self._last_lines = int(run.line["step"]), ""
        self._last_lines += line
        self._checksum = zlib.crc32(line.encode(), self._checksum)
        behind = bool(self._unwritten)
        self._unwritten += line.encode()
        try:
            self._write()
        except OSError as error:
            if not behind:
                console.warn(f"{self._path} cannot be written: {error.strerror}. Its lines are held until it can.")

    def _write(self) -> None:
        assert self._descriptor is not None
        while self._unwritten:
            written = os.pwrite(self._descriptor, self._unwritten, self.length)
            self.length, self._unwritten = self.length + written, self._unwritten[written:]

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                self._write()
            os.close(self._descriptor)

    def state_dict(self) -> dict[str, Any]:
        length = self.length + len(self._unwritten)
        return {"length": length, "crc32": self._checksum, "last_step": self._last_step, "last_lines": self._last_lines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _step_of(line: bytes) -> int | None:
    step = (parse_line(line) or {}).get("step") if line.endswith(b"\n") else None
    return step if isinstance(step, int) else None
