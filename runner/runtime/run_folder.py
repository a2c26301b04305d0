"""The files of a run folder, and how to write one so that a crash never leaves half of it."""

import errno
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from runner.runtime.errors import InputError
from runner.runtime.privacy import copy_mode, keep_as_private
from runner.runtime.redaction import scrub

KINDS = ("train", "val", "test", "other")  # of lines in metrics.jsonl, in their order within a step
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk. Some CIFS and FUSE mounts refuse that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str | bytes, durable: bool = True, sources: Iterable[Path] = ()) -> None:
    """Replace a file, so that a reader sees the old text or the new. If `durable`, also after a power cut.

    The new file is as private as the old one, and as the `sources` of its text.
    """
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.touch()
        copy_mode(path, temporary)
        keep_as_private(temporary, sources)
        temporary.write_bytes(text.encode() if isinstance(text, str) else text)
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


def parse_line(line: bytes) -> dict[str, Any] | None:
    """The object in one line of a JSON Lines file, or None if the line is torn."""
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file that may be missing, being written, or cut off by a crash."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_line, file))


def read_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file. It is empty if the file is missing or torn."""
    try:
        return parse_line(path.read_bytes()) or {}
    except OSError:
        return {}


class RunFolder:
    """The paths within a run folder, and reading and writing its small files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = path / "lockstep.json"  # which run this is, and where it was when it was last launched
        self.config = path / "config.yaml"
        self.submitted = path / "submitted.yaml"  # the config as a SLURM job got it
        self.script = path / "job.sbatch"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.history = path / "history.jsonl"
        self.checkpoints = path / "checkpoints"
        self.job = path / "job.json"
        self.lock = path / ".lock"
        self.stop = path / ".stop"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path.absolute())
        if not folder.is_run():
            example = by_name if cls(by_name := "runs" / path).is_run() else "runs/gpt"
            raise InputError(f"{path} is not a run folder. Give the run_dir of a run, such as {example}.")
        return folder

    def media_file(self, name: str, step: int, number: int, suffix: str) -> Path:
        """Where a logged text or image goes. Any name gives one folder, within the run's."""
        folder = re.sub(r"[^\w -]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
        return self.path / "media" / (folder[:200] or "%20") / f"step-{step:08d}{f'-{number}' * (number > 1)}.{suffix}"

    def media(self) -> dict[str, list[tuple[int, Path]]]:
        """The logged texts and images by name, each with its step, in order."""
        found: dict[str, list[tuple[int, int, Path]]] = {}
        for path in self.path.glob("media/*/step-*"):
            if match := re.fullmatch(r"step-([0-9]{8,})(?:-([0-9]+))?\.(txt|png)", path.name):
                found.setdefault(unquote(path.parent.name), []).append((int(match[1]), int(match[2] or 1), path))
        return {name: [(step, path) for step, _, path in sorted(found[name])] for name in sorted(found)}

    def remove_media_after(self, step: int) -> None:
        for files in self.media().values():
            for logged_at, path in files:
                if logged_at > step:
                    path.unlink()

    def read_curve(self) -> bytes:
        """The bytes of metrics.jsonl, which may be missing."""
        return self.metrics.read_bytes() if self.metrics.exists() else b""

    def is_run(self) -> bool:
        """Whether Lockstep has launched or submitted a run here. Any one of several files tells."""
        return (
            "run_id" in read_object(self.identity)
            or self.read_summary().keys() >= {"status", "restarts", "goodput"}
            or ("job" in read_object(self.job) and self.submitted.exists())
            or (self.history.is_file() and "versions" in next(read_lines(self.history), {}))
        )

    def place(self) -> dict[str, Any]:
        """Where this folder is, in a form that `is_at` takes."""
        return {"path": str(self.path.resolve()), "inode": self.path.stat().st_ino}

    def is_at(self, place: Mapping[str, Any]) -> bool:
        """Whether this is the folder that was at `place`. A rename keeps a folder's inode, and a copy does not."""
        return any(place.get(key) == value for key, value in self.place().items())

    def is_copy(self) -> bool:
        """Whether these files were copied from another folder's, and have not been launched from here since."""
        if identity := read_object(self.identity):
            return not self.is_at(identity)
        try:  # a folder from before there was an identity file
            first = Path(yaml.safe_load(self.config.read_bytes())["run_dir"])
            return not first.samefile(self.path)
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            return False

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
        return read_object(self.summary)

    def read_job(self) -> dict[str, Any]:
        """The SLURM job of this run. A copy has none, though it has the original's file."""
        return {} if not self.job.exists() or self.is_copy() else read_object(self.job)

    def write_summary(self, summary: dict[str, Any], durable: bool = True) -> None:
        write_atomically(self.summary, to_json(summary, indent=2) + "\n", durable)

    def write_job(self, job: str, **facts: Any) -> None:
        write_atomically(self.job, json.dumps({"job": job, **facts}))

    def mark_failed(self, error: str) -> None:
        """Keep the first error: the later ones follow from it."""
        summary = self.read_summary()
        if summary.get("status") not in (None, "failed"):
            self.write_summary(summary | {"status": "failed", "error": scrub(error)})

    def request_stop(self, token: str) -> None:
        write_atomically(self.stop, token)

    def stop_request(self) -> str:
        """The token of the launch that was last asked to stop. A later launch has another, and goes on."""
        try:
            return self.stop.read_text()
        except OSError:
            return ""

    def record(self, event: str, **facts: Any) -> None:
        """Add to the history of starts, saves, skips and ends. Losing a line must not end a run."""
        with suppress(OSError), self.history.open("a+b") as file:
            follows_torn_line = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            line = to_json({"event": event, "time": round(time.time(), 3), **facts})
            file.write(b"\n" * follows_torn_line + line.encode() + b"\n")

    def update_identity(self, **facts: Any) -> None:
        write_atomically(self.identity, to_json(read_object(self.identity) | facts, indent=2) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []  # noqa: PTH208
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name))


def kind_of(name: str) -> str:
    """Which of a step's lines in metrics.jsonl a metric belongs to."""
    prefix = name.partition("/")[0]
    return "train" if prefix == "perf" else prefix if prefix in KINDS else "other"
