"""One live run to a folder.

A POSIX record lock dies with its process and is not passed to forked loader workers, so on one machine a killed run
leaves nothing in the way. Across nodes that is not enough: some file systems have no locks, and under NFSv3 a dead
node's lock never expires. So the holder also keeps touching the file, and that heartbeat has the last word.
"""

import errno
import fcntl
import json
import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from runner.runtime import environment
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import RunFolder, read_object

BEAT_SECONDS = 3.0
STALE_SECONDS = 30.0
_SUCCESSOR = "taken over by"


def owner(folder: RunFolder) -> dict[str, Any] | None:
    """The host, pid and token of the live process that holds the folder. For other processes to call."""
    holder = _holder(folder)
    if not holder:
        return None
    alive = _runs_here(holder) if holder["host"] == socket.gethostname() else _silence(folder) < STALE_SECONDS
    return holder if alive else None


def _holder(folder: RunFolder) -> dict[str, Any]:
    """What the lock file says, unless it came with a copy of the folder."""
    holder = read_object(folder.lock)
    return holder if "token" in holder and ("path" not in holder or folder.is_at(holder)) else {}


def _runs_here(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder["started"]) < 2
    except psutil.Error:
        return False


def _last_beat(folder: RunFolder) -> float:
    """Opening the file gets past NFS's cache of its times."""
    try:
        with folder.lock.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0.0


def _silence(folder: RunFolder) -> float:
    """The seconds since the last beat, by the file server's clock, which this machine's may be far from."""
    try:
        with tempfile.TemporaryFile(dir=folder.path) as probe:
            now = os.fstat(probe.fileno()).st_mtime
    except OSError:  # another user's run
        now = time.time()
    return now - _last_beat(folder)


class RunLock:
    """Held by rank zero for as long as it may write the run folder."""

    def __init__(self, folder: RunFolder) -> None:
        """Take the lock, or raise if a live run has it."""
        self._folder = folder
        self._released = threading.Event()
        self._beating: threading.Thread | None = None
        # Read before locking, since closing any descriptor of the file would drop this process's lock.
        holder = _holder(folder)
        is_local = holder.get("host") == socket.gethostname()
        if is_local and _runs_here(holder):
            raise self._refusal(holder)
        if not holder and read_object(folder.lock):
            folder.lock.unlink()  # a copy's, which may be a hard link to the original's
        if (holder and not is_local) or not self._lock():
            if holder:
                self._take_over(holder)
            if not (holder and self._lock()):
                raise self._refusal(holder)

    def announce(self, token: str) -> None:
        """Say who holds the lock. A stop request names the token, so that it cannot stop a later launch."""
        if self._beating:
            return
        if os.fstat(self._descriptor).st_nlink > 1:  # shared with a copy that was made of hard links
            os.close(self._descriptor)
            self._folder.lock.unlink()
            if not self._lock():
                raise self._refusal({})
        started = psutil.Process().create_time()
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "token": token}
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, json.dumps(holder | self._folder.place()).encode(), 0)
        with suppress(OSError):
            os.fsync(self._descriptor)
        self._beating = threading.Thread(target=self._beat, name="lockstep-lock", daemon=True)
        self._beating.start()

    def release(self) -> None:
        self._released.set()
        if self._beating:
            self._beating.join()
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _lock(self) -> bool:
        """Whether no other process has the record lock. On a file system without such locks, none has."""
        self._descriptor = os.open(self._folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(self._descriptor)
                return False
        return True

    def _take_over(self, holder: dict[str, Any]) -> None:
        """Wait until the holder has been silent for long enough, and remove its file with whatever lock is on it."""
        folder, first = self._folder, _last_beat(self._folder)
        # Always a few beats, since on some mounts a file's time is that of the machine which touched it.
        deadline = time.monotonic() + min(max(STALE_SECONDS - _silence(folder), 2.5 * BEAT_SECONDS), STALE_SECONDS)
        while _holder(folder):
            if _last_beat(folder) != first and _holder(folder):
                raise self._refusal(holder)
            if time.monotonic() > deadline:
                folder.lock.write_text(json.dumps({_SUCCESSOR: socket.gethostname()}))
                folder.lock.unlink()
            else:
                time.sleep(0.2)

    def _refusal(self, holder: dict[str, Any]) -> InputError:
        who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        path = self._folder.path
        message = f"{path} is in use by a live run{who}. End it with `lockstep stop`, or give a new run_dir."
        if (tasks := environment.srun_tasks()) > 1 and not (environment.job() or environment.is_srun_run()):
            message += (
                f" srun started {tasks} tasks. To make them one run, use "
                "`srun python -m runner.train --config FILE`, or `lockstep submit FILE`."
            )
        return InputError(message)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            try:
                is_superseded = _SUCCESSOR.encode() in os.pread(self._descriptor, 32, 0)
                os.utime(self._descriptor)
            except OSError as error:
                is_superseded = error.errno == errno.ESTALE
            if is_superseded:  # this process was suspended or cut off. Two must never write one folder
                message = f"Another launch took over {self._folder.path} while this one was silent, so this one ends."
                with suppress(OSError):
                    print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(Exit.FAILED)
