"""The files of a run folder, and how to write one so that a crash never leaves half of it."""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    """Replace a file, so that a reader sees the old text or the new. If `durable`, also after a power cut."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(text, encoding="utf-8")
        if durable:
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file that may be missing, being written, or cut off by a crash."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


class RunFolder:
    """The paths within a run folder, and reading and writing its small files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.submitted = path / "submitted.yaml"  # the config as a SLURM job got it
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.history = path / "history.jsonl"
        self.checkpoints = path / "checkpoints"
        self.job = path / "job.json"
        self.lock = path / ".lock"
        self._stop = path / ".stop"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path.absolute())
        if not folder.is_run():
            example = by_name if cls(by_name := "runs" / path).is_run() else "runs/gpt"
            raise InputError(f"{path} is not a run folder. Give the run_dir of a run, such as {example}.")
        return folder

    def is_run(self) -> bool:
        return self.config.is_file() and (self.summary.exists() or self.job.exists())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around the first write, whose failure means that the user must choose another place."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The run folder {self.path} cannot be written: {error.strerror}. Give another run_dir."
            ) from None

    def read_summary(self) -> dict[str, Any]:
        return _read_object(self.summary)

    def read_job(self) -> dict[str, Any]:
        return _read_object(self.job)

    def write_summary(self, summary: dict[str, Any], durable: bool = True) -> None:
        write_atomically(self.summary, to_json(summary, indent=2) + "\n", durable)

    def write_job(self, job: str, **facts: Any) -> None:
        write_atomically(self.job, json.dumps({"job": job, **facts}))

    def mark_failed(self, error: str) -> None:
        """Keep the first error: the later ones follow from it."""
        summary = self.read_summary()
        if summary and summary["status"] != "failed":
            self.write_summary(summary | {"status": "failed", "error": error})

    def request_stop(self, token: str) -> None:
        write_atomically(self._stop, token)

    def stop_request(self) -> str:
        """The token of the launch that was last asked to stop. A later launch has another, and goes on."""
        try:
            return self._stop.read_text()
        except OSError:
            return ""

    def record(self, event: str, **facts: Any) -> None:
        """Add to the history of starts, saves, skips and ends. Losing a line must not end a run."""
        with suppress(OSError), self.history.open("a", encoding="utf-8") as file:
            file.write(to_json({"event": event, "time": round(time.time(), 3), **facts}) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        names = [path.name for path in self.checkpoints.glob("step-*")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


KINDS = ("train", "val", "test", "other")


def kind_of(name: str) -> str:
    """Which of a step's lines in metrics.jsonl a metric belongs to."""
    prefix = name.partition("/")[0]
    return "train" if prefix == "perf" else prefix if prefix in KINDS else "other"
