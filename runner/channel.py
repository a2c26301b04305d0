"""How `lockstep` and the processes that it starts talk to each other.

`accelerate launch` exits with 1 whatever its processes did, and a refused launch has no run folder to write in.
So the launcher names a folder of its own in the environment.
"""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from runner.errors import Exit
from runner.folder.files import write_atomically

FOLDER_VARIABLE = "LOCKSTEP_CHANNEL"
JOB_VARIABLE = "LOCKSTEP_JOB"  # the id of the SLURM job that `lockstep job` looks after
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    attempt: int
    final: bool  # whether a restart would end the same way
    message: str
    code: int


class Channel:
    def __init__(self, folder: Path) -> None:
        self.stop = folder / "stop"
        self._folder = folder

    @classmethod
    def inherited(cls) -> "Channel | None":
        return cls(Path(os.environ[FOLDER_VARIABLE])) if FOLDER_VARIABLE in os.environ else None

    def report(self, code: Exit, message: str = "", final: bool = True, attempt: int | None = None) -> None:
        outcome = Outcome(attempt or restart_count(), final, message, code)
        write_atomically(self._folder / f"outcome-{os.getpid()}", json.dumps(outcome), durable=False)

    def outcome(self) -> Outcome | None:
        """The most telling report of the last attempt."""
        return max((Outcome(*json.loads(path.read_text())) for path in self._folder.glob("outcome-*")), default=None)


def job_tokens(job: str) -> list[str]:
    """What a stop request names to stop a SLURM job for good, and to stop only this start of it."""
    return [job, f"{job} start {os.environ.get('SLURM_RESTART_COUNT', '0')}"]


def restart_count() -> int:
    """How often torch elastic has restarted this launch's processes."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def signal_when_parent_dies(number: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
