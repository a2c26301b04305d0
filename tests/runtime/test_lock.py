"""The lock where the file system has none across nodes. The usual case is in launcher/test_local.py."""

import json
import os
import threading
import time

import pytest

from runner.runtime import lock
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder


@pytest.fixture
def held_elsewhere(tmp_path):
    folder = RunFolder(tmp_path)
    folder.lock.write_text(json.dumps({"host": "another-node", "pid": 1, "started": 0, "token": "t"}))
    return folder


def test_a_holder_that_still_beats_is_respected(held_elsewhere):
    assert lock.owner(held_elsewhere)["token"] == "t"
    threading.Timer(0.3, held_elsewhere.lock.touch).start()
    with pytest.raises(InputError, match="process 1 on another-node"):
        lock.RunLock(held_elsewhere)


def test_a_silent_holder_is_waited_out(held_elsewhere):
    os.utime(held_elsewhere.lock, (0, time.time() - lock.STALE_SECONDS + 0.5))
    lock.RunLock(held_elsewhere).release()
    assert lock.owner(held_elsewhere) is None
