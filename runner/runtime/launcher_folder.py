"""The folder through which `lockstep` and the processes that it starts talk to each other.

`accelerate launch` exits with 1 whatever its processes did, and a refused launch has no run folder to write in.
So the launcher makes a folder of its own, and names it in the environment.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.runtime.environment import restart_count, will_restart
from runner.runtime.errors import Exit
from runner.runtime.run_folder import write_atomically

FOLDER_VARIABLE = "LOCKSTEP_CHANNEL"


class Outcome(NamedTuple):
    """How one process ended. The fields are in such an order that the greatest outcome is the one to show."""

    attempt: int
    final: bool  # whether a restart would end the same way
    message: str
    code: int


class LauncherFolder:
    """The launcher puts its stop request in this folder, and each process puts its outcome there."""

    def __init__(self, folder: Path) -> None:
        self.stop = folder / "stop"
        self._folder = folder

    @classmethod
    def inherited(cls) -> "LauncherFolder | None":
        """Return the folder of the launcher that started this process, or None if `lockstep` did not start it."""
        if FOLDER_VARIABLE not in os.environ:
            return None
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def report(self, code: Exit, message: str = "", final: bool = True, attempt: int | None = None) -> None:
        """Write this process's outcome for the launcher to read."""
        outcome = Outcome(attempt or restart_count(), final, message, code)
        write_atomically(self._folder / f"outcome-{os.getpid()}", json.dumps(outcome), durable=False)

    def note_run(self, run_dir: Path) -> None:
        """Tell the launcher which run folder this launch holds, in whose history it records a killed process."""
        with suppress(OSError):
            write_atomically(self._folder / "run", os.fsencode(run_dir), durable=False)

    def run_dir(self) -> Path | None:
        """Return the run folder that a process has noted, if any has."""
        note = self._folder / "run"
        return Path(os.fsdecode(note.read_bytes())) if note.exists() else None

    def note_ended_on_purpose(self, pid: int) -> None:
        """Say that one of the run's processes is about to kill another, so that the kill is not taken for a cause."""
        (self._folder / f"ended-{pid}").touch()

    def was_ended_on_purpose(self, pid: int) -> bool:
        return (self._folder / f"ended-{pid}").exists()

    def outcome(self) -> Outcome | None:
        """Return the most informative outcome of the last attempt, or None if no process has reported."""
        outcomes = []
        for path in self._folder.glob("outcome-*"):
            fields = json.loads(path.read_text())
            outcomes.append(Outcome(*fields))
        return max(outcomes, default=None)


def tell_of_failure(message: str, code: Exit = Exit.FAILED, final: bool = False) -> bool:
    """Hand a message to the launcher, which shows it last, and return whether there was one to take it.

    The message is printed now if there is none, or if a restart will take this attempt's place.
    """
    launcher = LauncherFolder.inherited()
    try:
        if launcher:
            launcher.report(code, message, final)
    except OSError:  # its folder may be on the disk that is full
        launcher = None
    if message and (launcher is None or (will_restart() and not final)):
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
    return launcher is not None
