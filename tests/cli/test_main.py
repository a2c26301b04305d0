"""The `lockstep` command itself."""

import os
import sys

import yaml

import runner
from tests.support import toys
from tests.support.commands import LOCKSTEP, lockstep, run


def test_bad_input_gives_one_message_and_help_needs_no_torch():
    output = lockstep("run", "gpt", "trian.steps=1", "task.modle=1", code=2, env=os.environ | {"PATH": "/usr/bin"})
    assert len(output.splitlines()) == 2 and "Did you mean train?" in output and "Did you mean model?" in output
    for arguments, code in [(["--help"], 0), (["status", "."], 2)]:
        imported = run(sys.executable, "-X", "importtime", LOCKSTEP, *arguments, code=code)
        assert "typer" in imported and "torch" not in imported.replace("PyTorch", "")


def test_check_prints_the_resolved_config_and_its_verdict():
    output = lockstep("check", "gpt", "train.steps=1e3")
    assert yaml.safe_load(output)["train"]["steps"] == 1000 and "No mistake" in output.splitlines()[-1]


def test_a_runs_name_is_answered_with_its_folder():
    runner.fit(toys.noisy(name="big"))
    assert "such as runs/big." in lockstep("export", "big", code=2)
