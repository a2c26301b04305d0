"""`lockstep run` and `lockstep status`."""

import json
from pathlib import Path

from tests.support import toys
from tests.support.commands import lockstep, ranks_of, started, wait_until
from tests.support.runs import (
    RUN,
    summary,
    written,
)


def test_failures_are_told_once_and_last():
    file = written(toys.noisy(callbacks=toys.fault(step=2, rank=1)))
    output = lockstep("run", file, "--processes=2", "--max-restarts=1", "data.train.count=0", code=2)
    assert output == "error: data.train is empty. Check the paths and filters that it was built with.\n"
    assert not Path("runs").exists()

    output = lockstep("run", file, "--processes=2", code=1)
    assert output.endswith("ZeroDivisionError: the user's own bug\n") and output.count("Traceback") == 1
    assert "Rank 1 failed" in output and summary(RUN)["error"].startswith("ZeroDivisionError")


def test_a_killed_run_is_not_shown_as_running():
    with started("run", written(toys.noisy(callbacks=toys.fault(seconds=1))), "--processes=1") as launcher:
        wait_until((RUN / "summary.json").exists)
        ranks_of(launcher)[0].kill()
        output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 1 and "Rank 0 was killed by SIGKILL" in output
    assert lockstep("status").splitlines()[1].split()[:2] == [str(RUN), "died"]


def test_a_sweep_runs_in_turn():
    lockstep(
        "run",
        written(toys.noisy()),
        "--processes=1",
        "--sweep",
        "optimizer.betas=[0.8,0.9],[0.5,0.9]",
        "--train.steps",
        4,
    )
    rows = json.loads(lockstep("status", RUN, "--json"))
    assert [(row["state"], row["step"]) for row in rows] == [("finished", 4)] * 2
    assert rows[0]["best"] != rows[1]["best"]
