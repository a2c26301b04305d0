"""SLURM's commands when the controller is busy, which a real one cannot be made to be at will."""

import os
from pathlib import Path

import pytest

from runner.cli.launcher import slurm
from runner.runtime.errors import RunError


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Puts an squeue on the path that fails with each of some messages in turn, and then answers."""

    def install(*failures):
        cases = "".join(f"{count}) echo '{message}' >&2; exit 1;;\n" for count, message in enumerate(failures, 1))
        Path("squeue").write_text(f"#!/bin/sh\necho >> calls\ncase $(wc -l < calls) in\n{cases}esac\necho 7 RUNNING\n")
        Path("squeue").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_RETRY_PAUSES", (0, 0, 0))
    return install


def test_a_busy_controller_is_asked_again(squeue):
    squeue("Socket timed out on send/recv operation", "Unable to contact slurm controller (connect failure)")
    assert slurm.states(["7"]) == {"7": "RUNNING"}


def test_the_users_defaults_do_not_reach_a_look_up(monkeypatch):
    names = {"SQUEUE_PARTITION", "SQUEUE_STATES", "SCANCEL_INTERACTIVE", "SCONTROL_FEDERATION", "SLURM_TIME_FORMAT"}
    for name in (*names, "SLURM_CONF"):
        monkeypatch.setenv(name, "x")
    seen = {line.partition("=")[0] for line in slurm.call("env").splitlines()}
    assert "SLURM_CONF" in seen and not seen & names


def test_a_forgotten_job_is_not_in_the_queue(squeue):
    squeue("slurm_load_jobs error: Invalid job id specified")
    assert slurm.states(["7"]) == {}


def test_a_silent_controller_is_neither_an_empty_queue_nor_bad_input(squeue):
    squeue(*["Socket timed out on send/recv operation"] * 4)
    with pytest.raises(RunError, match="timed out") as caught:
        slurm.states(["7"])
    assert caught.value.exit_code == 1
