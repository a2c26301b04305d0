"""One live run to a folder.

A POSIX record lock dies with its process and is not passed to forked loader workers, so a killed run leaves nothing
in the way. Some cluster file systems have no locks, or none across nodes, so the owner also keeps touching the file.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder

BEAT_SECONDS = 3.0
STALE_SECONDS = 30.0


def owner(folder: RunFolder) -> dict[str, Any] | None:
    """The host, pid and token of the live process that holds the folder. For other processes to call."""
    try:
        content, modified = folder.lock.read_text(), folder.lock.stat().st_mtime
        holder: dict[str, Any] = json.loads(content)
    except (OSError, ValueError):
        return None
    return holder if _alive(holder, modified) else None


def _alive(holder: dict[str, Any], modified: float) -> bool:
    fresh = time.time() - modified < STALE_SECONDS
    if holder["host"] != socket.gethostname():
        return fresh
    try:
        process = psutil.Process(holder["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder["started"]) < 2
    except psutil.Error:
        return False


class RunLock:
    """Held by rank zero for as long as it may write the run folder."""

    def __init__(self, folder: RunFolder) -> None:
        """Take the lock, without changing any file that exists."""
        self._folder = folder
        self._released = threading.Event()
        self._beating: threading.Thread | None = None
        self._descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take()
        except BaseException:
            os.close(self._descriptor)
            raise

    def announce(self, token: str) -> None:
        """Say who holds the lock. A stop request names the token, so that it cannot stop a later launch."""
        if self._beating:
            return
        started = psutil.Process().create_time()
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "token": token}
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, json.dumps(holder).encode(), 0)
        os.fsync(self._descriptor)
        self._beating = threading.Thread(target=self._beat, name="lockstep-lock", daemon=True)
        self._beating.start()

    def release(self) -> None:
        self._released.set()
        if self._beating:
            self._beating.join()
            os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _take(self) -> None:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal() from None
        # Only time tells whether a holder on another host still lives.
        first_seen = os.fstat(self._descriptor).st_mtime
        while (holder := self._holder()) and _alive(holder, modified := os.fstat(self._descriptor).st_mtime):
            if modified != first_seen or holder["host"] == socket.gethostname():
                raise self._refusal()
            time.sleep(0.2)

    def _holder(self) -> dict[str, Any]:
        # Closing any other descriptor of the file would drop this process's lock.
        with suppress(ValueError):
            return dict(json.loads(os.pread(self._descriptor, 4096, 0)))
        return {}

    def _refusal(self) -> InputError:
        holder, path = self._holder(), self._folder.path
        who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        return InputError(f"{path} is in use by a live run{who}. End it with `lockstep stop`, or give a new run_dir.")

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)
