"""How `lockstep` and the processes that it starts talk to each other.

`accelerate launch` exits with 1 whatever its processes did, and a refused launch has no run folder to write in.
So the launcher names a folder of its own in the environment.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from runner.runtime.environment import restart_count
from runner.runtime.errors import Exit
from runner.runtime.run_folder import write_atomically

FOLDER_VARIABLE = "LOCKSTEP_CHANNEL"


class Outcome(NamedTuple):
    """How one process ended. Of several, the greatest is the one to show."""

    attempt: int
    final: bool  # whether a restart would end the same way
    message: str
    code: int


class LauncherFolder:
    """The launcher puts its stop request in this folder, and each process its outcome."""

    def __init__(self, folder: Path) -> None:
        self.stop = folder / "stop"
        self._folder = folder

    @classmethod
    def inherited(cls) -> "LauncherFolder | None":
        return cls(Path(os.environ[FOLDER_VARIABLE])) if FOLDER_VARIABLE in os.environ else None

    def report(self, code: Exit, message: str = "", final: bool = True, attempt: int | None = None) -> None:
        outcome = Outcome(attempt or restart_count(), final, message, code)
        write_atomically(self._folder / f"outcome-{os.getpid()}", json.dumps(outcome), durable=False)

    def outcome(self) -> Outcome | None:
        """The most telling report of the last attempt."""
        return max((Outcome(*json.loads(path.read_text())) for path in self._folder.glob("outcome-*")), default=None)
