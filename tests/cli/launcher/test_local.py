"""`lockstep run` with real signals, kills and faults. Each launch takes seconds, so each checks several things."""

import json
import os
import signal
import socket

import psutil
import pytest

from benchmarks.chaos import survive
from tests.support import toys
from tests.support.commands import lockstep, ranks_of, started, wait_until
from tests.support.runs import (
    RUN,
    assert_close,
    assert_same_run,
    history,
    json_lines,
    saved_steps,
    summary,
    weights,
    written,
)

pytestmark = pytest.mark.slow


def steps_logged():
    return len(json_lines(RUN / "metrics.jsonl"))


def test_every_way_of_stopping_saves_and_resumes_exactly(fit_on):
    config = toys.noisy(log={"every_steps": 1, "wandb": {"mode": "disabled"}})
    config["train"]["epochs"], config["eval"] = 100, {"every_steps": 50}
    unbroken = fit_on(2, config, "name=unbroken")
    file = written(config | {"callbacks": toys.fault(seconds=0.2, until="hurry")})

    def term_to_all(launcher):  # as SLURM does
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher] * 2:
            process.send_signal(signal.SIGTERM)

    def by_command(launcher):
        assert json.loads(lockstep("status", RUN, "--json"))[0]["state"] == "running"
        with pytest.raises(Exception, match="is in use by a live run"):
            fit_on(2, file)
        lockstep("stop", RUN)

    def usr1_to_one_rank(launcher):
        ranks_of(launcher)[1].send_signal(signal.SIGUSR1)

    def ctrl_c(launcher):
        os.killpg(launcher.pid, signal.SIGINT)

    for stop in (term_to_all, by_command, usr1_to_one_rank, ctrl_c):
        before = steps_logged()
        with started(
            "run", file, "--processes=2", "--max-restarts=1", "data.workers=1", start_new_session=True
        ) as launcher:
            wait_until(lambda before=before: steps_logged() > before)
            stop(launcher)
            output = launcher.communicate(timeout=120)[0]
        assert (launcher.returncode, summary(RUN)["status"]) == (75, "interrupted"), output
        assert saved_steps(RUN)[-1] == summary(RUN)["step"] and "Traceback" not in output
    assert fit_on(2, file, "train.max_minutes=0.01").status == "interrupted"
    (RUN / "hurry").touch()
    fit_on(2, file)
    assert_same_run(RUN, unbroken.run_dir)
    assert len(history(RUN, "start")) == 6


def test_random_kills_leave_the_unbroken_runs_weights(tmp_path):
    report = survive(tmp_path, kills=3, seed=0, strategy="ddp")
    assert (report.kills, report.runs_that_differ) == (3, 0)
    assert report.victims.keys() == {"rank", "launcher"}


def test_two_machines_train_and_notice_a_folder_that_is_not_shared():
    file = written(toys.language())

    def both(second_run_dir):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            flags = ["--machines=2", "--address=127.0.0.1", f"--port={probe.getsockname()[1]}", "--processes=1"]
        with (
            started("run", file, *flags) as first,
            started("run", file, *flags, "--machine-rank", 1, f"run_dir={second_run_dir}") as second,
        ):
            return (
                first.communicate(timeout=200)[0] + second.communicate(timeout=60)[0],
                first.returncode,
                second.returncode,
            )

    output, *codes = both("a/disk/of/its/own")
    assert (codes, output.count("is not visible on")) == ([2, 2], 1), output
    assert both(RUN)[1:] == (0, 0)
    assert_close(weights(RUN), toys.plain_language()[0].state_dict())
