"""Hangs, and what only looks like one."""

import signal
import socket
import subprocess
import sys
import time

import pytest

import runner
from runner.callbacks.checks import watchdog
from tests.support import toys
from tests.support.commands import lockstep, run, wait_until
from tests.support.runs import (
    RUN,
    assert_same_run,
    history,
    in_child,
    json_lines,
    written,
)

pytestmark = pytest.mark.slow


def test_a_long_first_step_validation_or_save_is_no_hang():
    script = (
        "import time, runner\nfrom tests.support import toys\n"
        "events = 'before_step', 'before_eval', 'before_save'\n"
        "slow = [runner.on(event, lambda run: time.sleep(3), once=1) for event in events]\n"
        "runner.fit(toys.noisy(guard={'hang_seconds': 2}), callbacks=slow)\n"
    )
    assert "Finished" in run("python", "-c", script)


def test_a_suspended_run_is_no_hang():
    script = "import runner\nfrom tests.support import toys\n"
    script += "runner.fit(toys.noisy(guard={'hang_seconds': 2}, callbacks=toys.fault(seconds=0.2)))"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        wait_until(lambda: json_lines("runs/run/metrics.jsonl"))
        process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


def test_a_hung_rank_is_named_and_a_restart_takes_over(fit_on):
    config = toys.noisy(checkpoint={"every_steps": 2, "background": False})
    hanging = config | {"callbacks": toys.fault(step=5, rank=1, kind="hang"), "guard": {"hang_seconds": 3}}
    lockstep("run", written(hanging), "--processes=2", "--max-restarts=1")
    (hang,) = history(RUN, "hang")
    assert f"after step 5. Rank 1 on {socket.gethostname()} is behind." in hang["message"]
    stacks = [path.read_text() for path in sorted(RUN.glob("hangs/*/rank-*.txt"))]
    assert ["time.sleep(3600)" in stack for stack in stacks] == [False, True]
    assert [start["step"] for start in history(RUN, "start")] == [0, 5]
    assert_same_run(RUN, fit_on(2, config).run_dir)


@pytest.mark.slow
def test_the_default_limit_follows_the_longest_step(monkeypatch):
    def wait(run):
        time.sleep({2: 0.9, 4: 2.5, 6: 3600}.get(run.step, 0))

    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 2.0)
    monkeypatch.setattr(watchdog, "_TIMES_LONGEST_STEP", 8)
    assert in_child(lambda: runner.fit(toys.noisy(), callbacks=[runner.on("before_step", wait)])) == 1
    assert [hang["step"] for hang in history("runs/run", "hang")] == [6]


@pytest.mark.slow
def test_steps_that_all_take_longer_than_the_least_limit_are_no_hang(monkeypatch):
    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 0.5)
    wait = runner.on("before_step", lambda run: time.sleep(3))
    config = toys.bare(data={"batch_size": 1}, train={"steps": 3})
    assert in_child(lambda: runner.fit(config, task=toys.supervised(), train=toys.points(3), callbacks=[wait])) == 0
