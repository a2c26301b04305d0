"""The `lockstep` command itself."""

import functools
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import runner
from tests.support import toys
from tests.support.commands import LOCKSTEP, lockstep, run
from tests.support.runs import written


def test_bad_input_gives_one_message_and_help_needs_no_torch():
    output = lockstep("run", "gpt", "trian.steps=1", "task.modle=1", code=2, env=os.environ | {"PATH": "/usr/bin"})
    assert len(output.splitlines()) == 2 and "Did you mean train?" in output and "Did you mean model?" in output
    for arguments, code in [(["--help"], 0), (["status", "."], 2)]:
        imported = run(sys.executable, "-X", "importtime", LOCKSTEP, *arguments, code=code)
        assert "typer" in imported and "torch" not in imported.replace("PyTorch", "")
        assert ("runner.cli.commands" in imported) == ("status" in arguments)


def test_check_prints_the_resolved_config_and_its_verdict():
    output = lockstep("check", "gpt", "train.steps=1e3")
    assert yaml.safe_load(output)["train"]["steps"] == 1000 and "No mistake" in output.splitlines()[-1]


def test_a_runs_name_is_answered_with_its_folder():
    runner.fit(toys.noisy(name="big"))
    assert "such as runs/big." in lockstep("export", "big", code=2)


def a_run():
    Path("runs/a").mkdir(parents=True)
    Path("runs/a/config.yaml").write_text("train: {steps: 1}")
    Path("runs/a/summary.json").write_text('{"status": "finished", "restarts": 0, "goodput": 1}')


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(
    ("arguments", "before", "code", "line"),
    [
        (["init", "new"], no_room, 1, ("error: new/", ": File too large. Make room")),
        (["status", "x" * 300], None, 2, ("error: xxx", ": File name too long. Give a shorter name.")),
        (["run", "gpt"], lambda: Path.cwd().rmdir(), 2, ("error: The working folder has been deleted.", "")),
    ],
)
def test_an_os_error_is_one_line(arguments, before, code, line):
    Path("here").mkdir()
    (output,) = lockstep(*arguments, code=code, cwd="here", preexec_fn=before).splitlines()
    assert output.startswith(line[0]) and line[1] in output


@pytest.mark.parametrize("cause", ["Broken pipe", "No space left on device"])
def test_output_that_cannot_be_written_is_one_line(cause):
    a_run()
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writer, "w") as pipe, Path("/dev/full").open("w") as full:
        stdout = pipe if cause == "Broken pipe" else full
        done = subprocess.run([LOCKSTEP, "status"], stdout=stdout, stderr=subprocess.PIPE, text=True, env=buffered)
    (output,) = done.stderr.splitlines()
    assert done.returncode == 1 and output.startswith(f"error: standard output: {cause}. ")


def test_in_a_launched_process_only_the_users_os_error_has_a_traceback(capsys):
    from runner import launched

    def failure(*overrides):
        with pytest.raises(SystemExit, match="1"):
            launched.run_and_exit(functools.partial(launched.do_as_asked, config, overrides))
        return capsys.readouterr().err.splitlines()

    config = str(written(toys.noisy()))
    assert failure(f"train.init_from={'x' * 300}")[-1].endswith(": File name too long. Give a shorter name.")
    Path("reads_a_file.py").write_text("def data():\n    open('absent')")
    lines = failure("data.train={_target_: reads_a_file.data}")
    assert lines[-1].startswith("FileNotFoundError") and any("reads_a_file.py" in line for line in lines)
