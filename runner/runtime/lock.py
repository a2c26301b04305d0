"""The lock that lets only one live run write to a run folder.

A POSIX record lock dies with its process and is not passed to forked loader workers, so on one machine a killed run
leaves nothing in the way. Across nodes that is not enough: some file systems have no locks, and under NFSv3 a dead
node's lock never expires. So the holder also keeps touching the file, and that heartbeat decides who holds the folder.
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
_POLL_SECONDS = 0.2
_TAKEN_OVER = "taken over by"  # written into a silent holder's file, where that holder finds it if it wakes


def owner(folder: RunFolder) -> dict[str, Any] | None:
    """Return the host, pid and token of the live process that holds the folder, or None if there is none.

    The holder itself must not call this, since closing any descriptor of the file drops its record lock.
    """
    holder = _read_holder(folder)
    if not holder:
        return None
    if holder["host"] == socket.gethostname():
        is_alive = _is_running_here(holder)
    else:
        is_alive = _seconds_since_beat(folder) < STALE_SECONDS
    return holder if is_alive else None


def _read_holder(folder: RunFolder) -> dict[str, Any]:
    """Return what the lock file says of its holder. It is empty if there is none, or the file came with a copy."""
    holder = read_object(folder.lock)
    if "token" not in holder:
        return {}
    if "path" in holder and not folder.is_at(holder):
        return {}
    return holder


def _is_running_here(holder: dict[str, Any]) -> bool:
    """Return whether the holder's process is alive on this machine."""
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # Another process may have been given the same pid since.
        return bool(abs(process.create_time() - holder["started"]) < 2)
    except psutil.Error:
        return False


def _last_beat(folder: RunFolder) -> float:
    """Return the time at which the lock file was last touched."""
    try:
        # Opening the file gets past NFS's cache of its times.
        with folder.lock.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0.0


def _seconds_since_beat(folder: RunFolder) -> float:
    """Return the age of the last beat by the file server's clock, which this machine's may be far from."""
    try:
        with tempfile.TemporaryFile(dir=folder.path) as probe:
            now = os.fstat(probe.fileno()).st_mtime
    except OSError:  # another user's run, whose folder cannot be written
        now = time.time()
    return now - _last_beat(folder)


class RunLock:
    """The lock on a run folder. Rank zero holds it for as long as it may write there."""

    def __init__(self, folder: RunFolder) -> None:
        """Take the lock, or raise if a live run has it."""
        self._folder = folder
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

        # Read before locking, since closing any descriptor of the file would drop this process's lock.
        holder = _read_holder(folder)
        if not holder:
            if read_object(folder.lock):
                folder.lock.unlink()  # it came with a copy, and may be a hard link to the original's
            if not self._try_lock():
                raise self._in_use_error(holder)
            return

        if holder.get("host") == socket.gethostname():
            if _is_running_here(holder):
                raise self._in_use_error(holder)
            if self._try_lock():
                return
        self._take_over(holder)
        if not self._try_lock():
            raise self._in_use_error(holder)

    def announce(self, token: str) -> None:
        """Write this process into the lock file, and start the heartbeat.

        Args:
            token: A stop request names it, so that the request cannot stop a later launch.
        """
        if self._heartbeat:
            return
        if os.fstat(self._descriptor).st_nlink > 1:  # the file is shared with a copy that was made of hard links
            os.close(self._descriptor)
            self._folder.lock.unlink()
            if not self._try_lock():
                raise self._in_use_error({})

        holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "token": token,
            **self._folder.place(),
        }
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, json.dumps(holder).encode(), 0)
        with suppress(OSError):
            os.fsync(self._descriptor)
        self._heartbeat = threading.Thread(target=self._beat_until_released, name="lockstep-lock", daemon=True)
        self._heartbeat.start()

    def release(self) -> None:
        """Stop the heartbeat, empty the lock file and unlock it."""
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _try_lock(self) -> bool:
        """Take the record lock, and return False if another process has it.

        On a file system without record locks, this always succeeds.
        """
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
        folder = self._folder
        first_beat = _last_beat(folder)
        wait_seconds = STALE_SECONDS - _seconds_since_beat(folder)
        # Always wait a few beats, since on some mounts a file's time is that of the machine which touched it.
        wait_seconds = max(wait_seconds, 2.5 * BEAT_SECONDS)
        deadline = time.monotonic() + min(wait_seconds, STALE_SECONDS)

        while _read_holder(folder):
            # A release changes the file's time too, so look again whether there is still a holder.
            if _last_beat(folder) != first_beat and _read_holder(folder):
                raise self._in_use_error(holder)
            if time.monotonic() > deadline:
                folder.lock.write_text(json.dumps({_TAKEN_OVER: socket.gethostname()}))
                folder.lock.unlink()
            else:
                time.sleep(_POLL_SECONDS)

    def _in_use_error(self, holder: dict[str, Any]) -> InputError:
        message = f"{self._folder.path} is in use by a live run"
        if holder:
            message += f" (process {holder['pid']} on {holder['host']})"
        message += ". End it with `lockstep stop`, or give a new run_dir."

        tasks = environment.srun_tasks()
        if tasks > 1 and not environment.job() and not environment.is_srun_run():
            message += (
                f" srun started {tasks} tasks. To make them one run, use "
                "`srun python -m runner.train --config FILE`, or `lockstep submit FILE`."
            )
        return InputError(message)

    def _beat_until_released(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            try:
                is_taken_over = _TAKEN_OVER.encode() in os.pread(self._descriptor, 32, 0)
                os.utime(self._descriptor)
            except OSError as error:
                is_taken_over = error.errno == errno.ESTALE
            if is_taken_over:
                # This process was suspended or cut off. Two launches must never write one folder.
                message = f"Another launch took over {self._folder.path} while this one was silent, so this one ends."
                with suppress(OSError):
                    print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(Exit.FAILED)
