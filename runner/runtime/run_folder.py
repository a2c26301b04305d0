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

from runner.runtime import migrate
from runner.runtime.errors import InputError
from runner.runtime.privacy import copy_mode, keep_as_private
from runner.runtime.redaction import scrub

KINDS = ("train", "val", "test", "other")  # of lines in metrics.jsonl, in their order within a step
_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF)
_CHECKPOINT_NAME = re.compile(r"step-[0-9]{8,}")
_MEDIA_NAME = re.compile(r"step-(?P<step>[0-9]{8,})(?:-(?P<number>[0-9]+))?\.(txt|png)")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk. Some CIFS and FUSE mounts refuse that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str | bytes, durable: bool = True, sources: Iterable[Path] = ()) -> None:
    """Replace a file, so that a reader sees either the old text or the new.

    Args:
        path: The file. The new one is as private as the old one.
        text: Its new content.
        durable: Whether that must also hold after a power cut.
        sources: The files that the text was made from. The new file is as private as they are, too.
    """
    content = text.encode() if isinstance(text, str) else text
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.touch()
        copy_mode(path, temporary)
        keep_as_private(temporary, sources)
        temporary.write_bytes(content)
        if durable:
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def finite_or_none(value: Any) -> Any:
    """Return a copy of nested dicts and lists, with None in the place of each number that is not finite."""
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_or_none(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Return a value as strict JSON, in which a number that is not finite is null."""
    return json.dumps(finite_or_none(value), indent=indent, allow_nan=False)


def parse_line(line: bytes) -> dict[str, Any] | None:
    """Return the object in one line of a JSON Lines file, or None if the line is torn."""
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON Lines file that may be missing, being written, or cut off by a crash."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            value = parse_line(line)
            if value:
                yield value


def read_object(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file. It is empty if the file is missing or torn."""
    try:
        return parse_line(path.read_bytes()) or {}
    except OSError:
        return {}


def step_of_line(line: bytes) -> int | None:
    """Return the step of a line of metrics.jsonl, or None if the line is torn."""
    if not line.endswith(b"\n"):
        return None
    step = (parse_line(line) or {}).get("step")
    return step if isinstance(step, int) else None


def kind_of(name: str) -> str:
    """Return which of a step's lines in metrics.jsonl the metric of this name belongs to."""
    prefix = name.partition("/")[0]
    if prefix == "perf":
        return "train"
    return prefix if prefix in KINDS else "other"


def step_name(step: int) -> str:
    """Return the name of a step's checkpoint."""
    return f"step-{step:08}"


class RunFolder:
    """Knows the paths within a run folder, and reads and writes its small files."""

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
        self.faults = path / ".faults"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """Return the run folder that a user has named, or raise if it is none."""
        folder = cls(path.absolute())
        if folder.is_run():
            return folder
        example = Path("runs") / path  # the user may have given the run's name
        if not cls(example).is_run():
            example = Path("runs/gpt")
        raise InputError(f"{path} is not a run folder. Give the run_dir of a run, such as {example}.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap the first write to the folder. If that fails, the user is told to choose another place."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The run folder {self.path} cannot be written: {error.strerror}. Give another run_dir."
            ) from None

    # Which run this is

    def read_identity(self) -> dict[str, Any]:
        """Return the content of lockstep.json. It is empty if that file is missing or torn."""
        return migrate.migrate_identity(read_object(self.identity))

    def update_identity(self, **facts: Any) -> None:
        write_atomically(self.identity, to_json(self.read_identity() | facts, indent=2) + "\n")

    def is_run(self) -> bool:
        """Return whether Lockstep has launched or submitted a run here. Any one of several files tells."""
        if "run_id" in self.read_identity():
            return True
        if self.read_summary().keys() >= {"status", "restarts", "goodput"}:
            return True
        if "job" in read_object(self.job) and self.submitted.exists():
            return True
        return self.history.is_file() and "versions" in next(read_lines(self.history), {})

    def place(self) -> dict[str, Any]:
        """Return where this folder is, in the form that `is_at` takes."""
        return {"path": str(self.path.resolve()), "inode": self.path.stat().st_ino}

    def is_at(self, place: Mapping[str, Any]) -> bool:
        """Return whether this is the folder that was at `place`. A rename keeps the inode, and a copy does not."""
        return any(place.get(key) == value for key, value in self.place().items())

    def is_copy(self) -> bool:
        """Return whether these files were copied from another folder, and have not been launched from here since."""
        identity = self.read_identity()
        if not identity:
            return migrate.is_copy_without_identity(self.path, self.config)
        return not self.is_at(identity)

    # Checkpoints

    def checkpoint(self, step: int) -> Path:
        """Return the path of a step's checkpoint, whether or not there is one."""
        return self.checkpoints / step_name(step)

    def checkpoint_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        if not self.checkpoints.is_dir():
            return []
        names = os.listdir(self.checkpoints)  # noqa: PTH208
        return sorted(int(name.removeprefix("step-")) for name in names if _CHECKPOINT_NAME.fullmatch(name))

    # The curve, the summary and the history

    def read_curve(self) -> bytes:
        """Return the bytes of metrics.jsonl, which are empty if it is missing."""
        return self.metrics.read_bytes() if self.metrics.exists() else b""

    def read_summary(self) -> dict[str, Any]:
        return read_object(self.summary)

    def write_summary(self, summary: dict[str, Any], durable: bool = True) -> None:
        write_atomically(self.summary, to_json(summary, indent=2) + "\n", durable)

    def mark_failed(self, error: str, status: str = "failed") -> None:
        """Put an error into the summary, unless it has one: the later errors follow from the first."""
        summary = self.read_summary()
        if summary.get("status") not in (None, "failed", "pruned"):
            self.write_summary(summary | {"status": status, "error": scrub(error)})

    def record(self, event: str, **facts: Any) -> None:
        """Add a line to the history of starts, saves, skips and ends. Losing a line must not end a run."""
        with suppress(OSError), self.history.open("a+b") as file:
            line = to_json({"event": event, "time": round(time.time(), 3), **facts}) + "\n"
            size = file.tell()
            follows_torn_line = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            if follows_torn_line:
                line = "\n" + line
            file.write(line.encode())

    # The job, and requests to stop

    def read_job(self) -> dict[str, Any]:
        """Return what is known of this run's SLURM job. A copy has none, though it has the original's file."""
        if not self.job.exists() or self.is_copy():
            return {}
        return read_object(self.job)

    def write_job(self, job: str, **facts: Any) -> None:
        write_atomically(self.job, json.dumps({"job": job, **facts}))

    def request_stop(self, token: str) -> None:
        write_atomically(self.stop, token)

    def stop_request(self) -> str:
        """Return the token of the launch that was last asked to stop. A later launch has another, and goes on."""
        try:
            return self.stop.read_text()
        except OSError:
            return ""

    # Logged texts and images

    def media_file(self, name: str, step: int, number: int, suffix: str) -> Path:
        """Return the path for a step's `number`th text or image of this name. Any name gives one folder in media/."""
        escaped = re.sub(r"[^\w -]", _percent_encoded, name)[:200] or "%20"
        stem = step_name(step)
        if number > 1:
            stem += f"-{number}"
        return self.path / "media" / escaped / f"{stem}.{suffix}"

    def media(self) -> dict[str, list[tuple[int, Path]]]:
        """Return the logged texts and images by name. Each name has its steps and files, in the order of logging."""
        found = []
        for path in self.path.glob("media/*/step-*"):
            match = _MEDIA_NAME.fullmatch(path.name)
            if match:
                found.append((unquote(path.parent.name), int(match["step"]), int(match["number"] or 1), path))
        media: dict[str, list[tuple[int, Path]]] = {}
        for name, step, _, path in sorted(found):
            media.setdefault(name, []).append((step, path))
        return media

    def remove_media_after(self, step: int) -> None:
        for files in self.media().values():
            for logged_at, path in files:
                if logged_at > step:
                    path.unlink()


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())
