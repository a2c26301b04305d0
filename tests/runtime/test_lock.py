"""The lock where the file system's own says too little or too much. The usual case is in launcher/test_local.py."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from runner.runtime import lock
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder


@pytest.fixture
def held_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.4)
    monkeypatch.setattr(lock, "STALE_SECONDS", 2.0)
    folder = RunFolder(tmp_path)
    folder.lock.write_text(json.dumps({"host": "another-node", "pid": 1, "started": 0, "token": "t"}))
    return folder


@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_a_holder_that_still_beats_is_respected_whatever_this_machines_clock_says(held_elsewhere, monkeypatch, skew):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + skew)
    assert lock.owner(held_elsewhere)["token"] == "t"
    threading.Timer(0.3, held_elsewhere.lock.touch).start()
    with pytest.raises(InputError, match="process 1 on another-node"):
        lock.RunLock(held_elsewhere)


def test_a_holder_whose_own_clock_is_behind_is_respected(held_elsewhere):
    os.utime(held_elsewhere.lock, (0, 1000))
    threading.Timer(0.3, os.utime, (held_elsewhere.lock, (0, 1003))).start()
    with pytest.raises(InputError, match="process 1 on another-node"):
        lock.RunLock(held_elsewhere)


@pytest.mark.parametrize("ahead", [-1.5, 3600])
def test_a_silent_holder_is_waited_out(held_elsewhere, ahead):
    os.utime(held_elsewhere.lock, (0, time.time() + ahead))
    lock.RunLock(held_elsewhere).release()
    assert lock.owner(held_elsewhere) is None


def test_a_record_lock_that_never_expires_is_taken_over_and_its_holder_ends_if_it_wakes(held_elsewhere):
    """A suspended process under another host name holds its lock, as an NFSv3 server does for a dead node."""
    held_elsewhere.lock.unlink()
    script = (
        "import os, pathlib, signal, socket, time\n"
        "from runner.runtime import lock, run_folder\n"
        "socket.gethostname, lock.BEAT_SECONDS = lambda: 'dead-node', 0.1\n"
        "lock.RunLock(run_folder.RunFolder(pathlib.Path())).announce('theirs')\n"
        "os.kill(os.getpid(), signal.SIGSTOP)\n"
        "time.sleep(60)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as holder:
        os.waitpid(holder.pid, os.WUNTRACED)
        try:
            (ours := lock.RunLock(held_elsewhere)).announce("ours")
        finally:
            holder.send_signal(signal.SIGCONT)
        assert "Another launch took over" in holder.stderr.read()
    assert (holder.returncode, lock.owner(held_elsewhere)["token"]) == (1, "ours")
    ours.release()
