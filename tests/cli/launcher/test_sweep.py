"""The combinations of a sweep."""

from pathlib import Path

import pytest

import runner
from runner.cli.commands.check import load_with_preflight
from runner.cli.launcher.sweep import expand


def test_a_secret_does_not_name_a_run_folder():
    with pytest.raises(runner.InputError, match="a secret would be in the names") as caught:
        expand("gpt", [], ["task.token=made-up-one,made-up-two"])
    assert "made-up" not in str(caught.value)


def test_a_mirror_from_the_environment_stays_a_reference(monkeypatch):
    monkeypatch.setenv("BUCKET", "memory://runs")
    first, _ = expand("gpt", ["checkpoint.mirror=${BUCKET}"], ["seed=0,1"])
    assert first.recorded()["checkpoint"]["mirror"] == "${BUCKET}/seed=0"


def test_a_sweep_is_not_refused_for_the_script_that_it_wrote_before():
    Path("runs/gpt").mkdir(parents=True)
    Path("runs/gpt/job.sbatch").touch()
    (config,) = load_with_preflight("gpt", [], ["seed=1"], for_job=True)
    assert config.run_dir == str(Path("runs/gpt/seed=1").absolute())


def test_too_many_combinations_are_refused_before_any_is_read():
    values = ",".join(map(str, range(101)))
    with pytest.raises(runner.InputError, match="10,201 combinations, and a sweep may have 10,000"):
        expand("no-such-config", [], [f"seed={values}", f"train.steps={values}"])
