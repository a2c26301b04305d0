"""The progress bar."""

import os
import pty
import subprocess

from tests.support import toys
from tests.support.commands import LOCKSTEP
from tests.support.runs import written


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [LOCKSTEP, "run", written(toys.noisy()), "--processes=1"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        shown = b""
        while b"Finished" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert all(part.encode() in shown for part in ("━", "12/12", "loss ", "lr ", "samples/s", "left"))
