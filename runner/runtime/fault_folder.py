"""The files through which a launch's processes talk when their collectives have failed, and how they watch each other.

The run folder is the one thing that all processes reach, whichever of them has gone.
"""

import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import psutil

from runner.runtime.run_folder import RunFolder, read_object, write_atomically

_POLL_SECONDS = 0.02  # at first. A long wait asks the file system less often
_SLOWEST_POLL_SECONDS = 1.0


class Peer(NamedTuple):
    """One of a launch's processes."""

    host: str
    pid: int
    started: float

    @classmethod
    def this_process(cls) -> "Peer":
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def state(self) -> Literal["running", "stopped", "ended"]:
        """Return what the operating system says of it. Of one on another machine, it says that it has ended."""
        try:
            process = psutil.Process(self.pid)
            if self.host != socket.gethostname() or abs(process.create_time() - self.started) > 2:
                return "ended"
            status = process.status()
        except psutil.Error:
            return "ended"
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return "ended"
        return "stopped" if status == psutil.STATUS_STOPPED else "running"


class FaultFolder:
    """One launch's notes, each a small JSON file. The folder is made by the first of them."""

    def __init__(self, run: RunFolder, launch: str) -> None:
        self.stacks = run.path / "hangs" / launch
        self._path = run.faults / launch

    def claim(self, name: str) -> bool:
        """Return whether this is the first process to claim the name."""
        self._make()
        try:
            (self._path / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write(self, name: str, **note: Any) -> None:
        self._make()
        write_atomically(self._path / name, json.dumps(note), durable=False)

    def read(self, name: str) -> dict[str, Any]:
        """Return a note. It is empty if there is none."""
        return read_object(self._path / name)

    def names(self) -> set[str]:
        """Return the names of all notes. Listing them also refreshes what NFS has cached."""
        try:
            return set(os.listdir(self._path))  # noqa: PTH208
        except OSError:
            return set()

    def wait_for(
        self, names: Sequence[str], seconds: float, is_hopeless: Callable[[int], bool]
    ) -> list[dict[str, Any]]:
        """Return these notes, once each is there or `is_hopeless` by its index, or the time is up."""
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            # A process is asked after before the folder is, since it may write its note and then end.
            hopeless = [is_hopeless(index) for index in range(len(names))]
            present = self.names()
            if waited > seconds or all(name in present or lost for name, lost in zip(names, hopeless, strict=True)):
                return [self.read(name) if name in present else {} for name in names]
            time.sleep(min(max(_POLL_SECONDS, waited / 10), _SLOWEST_POLL_SECONDS))

    def _make(self) -> None:
        self._path.parent.mkdir(exist_ok=True)  # and no parents, if the run folder has been moved from under the run
        self._path.mkdir(exist_ok=True)


def remove_notes(run: RunFolder) -> None:
    """Remove the notes of all launches so far. What they found is in the history."""
    with suppress(OSError):
        shutil.rmtree(run.faults)
