"""`submit` when it is killed, and among files that are not its own. The queue is a list in a file."""

import os
import stat
from pathlib import Path

import pytest

from runner.cli.launcher import slurm
from runner.cli.launcher.submit import submit
from runner.cli.launcher.sweep import expand
from runner.runtime import own_files
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder

RUN = RunFolder(Path("runs/job"))
SBATCH = """#!/bin/sh
[ "$1" = --parsable ] || exit 0
job=$(($(wc -l < queue) + 1))
echo "$job $2" >> queue
echo $job
"""
SQUEUE = """#!/bin/sh
case "$*" in
*%o*) cat queue;;
*) while read -r job _; do printf '%s PENDING\\n' $job ${job}_0 ${job}_1; done < queue;;
esac
"""


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    Path("bin").mkdir()
    for name, text in {"bin/sbatch": SBATCH, "bin/squeue": SQUEUE}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    Path("queue").touch()
    Path("job.yaml").write_text("extends: gpt\n")
    Path("model.py").write_text("x = 1")


@pytest.mark.parametrize("sweeps", [[], ["seed=0,1"]])
def test_after_a_kill_at_any_point_the_same_command_leaves_one_job_and_one_snapshot(sweeps, monkeypatch):
    configs = expand("job.yaml", [], sweeps)
    submit(configs, bool(sweeps))
    left = 0

    def mortal(function):
        def call(*arguments, **options):
            nonlocal left
            result = function(*arguments, **options)
            left -= 1
            if left == 0:
                raise Killed
            return result

        return call

    for name in ("rename", "replace", "write_bytes", "write_text"):
        monkeypatch.setattr(Path, name, mortal(getattr(Path, name)))
    monkeypatch.setattr(slurm, "call", mortal(slurm.call))
    for point in range(1, 100):
        os.truncate("queue", 0)
        left = point
        try:
            submit(configs, bool(sweeps))
            break
        except Killed:
            job = submit(configs, bool(sweeps))
        assert Path("queue").read_text().count("\n") == 1
        assert [path.name for path in RUN.path.glob("*code*")] == ["code"]
        assert (RUN.path / "code/model.py").read_text() == "x = 1"
        assert all(RunFolder(Path(config.run_dir)).read_job()["job"].startswith(job) for config in configs)
    assert 10 < point < 99


@pytest.mark.parametrize(
    ("name", "text"), [("job.sbatch", "#!/bin/sh\n"), ("submitted.yaml", "date: today\n"), ("job.json", '{"a": 1}')]
)
def test_a_users_file_in_a_run_folder_is_not_overwritten(name, text):
    RUN.path.mkdir(parents=True)
    own_files.adopt(RUN)
    (RUN.path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} would be overwritten"):
        submit(expand("job.yaml", [], []), is_sweep=False)
    assert (RUN.path / name).read_text() == text and not Path("queue").read_text()


def test_an_edited_script_is_not_overwritten():
    submit(expand("job.yaml", [], []), is_sweep=False)
    Path("queue").write_text("")
    RUN.script.write_text(RUN.script.read_text().replace("--nodes=1", "--nodes=2"))
    with pytest.raises(InputError, match="has been edited"):
        submit(expand("job.yaml", [], []), is_sweep=False)


def test_what_submit_writes_is_as_private_as_its_sources():
    for name in ("job.yaml", "model.py"):
        Path(name).chmod(0o600)
    submit(expand("job.yaml", [], []), is_sweep=False)
    for path in (RUN.config, RUN.submitted, RUN.script, RUN.path / "code/model.py"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
