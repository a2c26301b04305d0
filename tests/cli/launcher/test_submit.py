"""Batch scripts, as text."""

import os
import re
import shutil
from pathlib import Path

import pytest

from runner.cli.launcher.script import batch_script
from runner.config.load import load_config
from runner.runtime.errors import InputError
from tests.support import toys
from tests.support.cluster import AWKWARD
from tests.support.commands import ROOT, lockstep, run


def test_every_script_passes_shellcheck():
    if not shutil.which("shellcheck"):
        (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_SLURM") else pytest.skip)("shellcheck is not installed")
    slurm = {"setup": "module load cuda", "sbatch_options": f"--comment={AWKWARD}"}
    config = load_config(toys.noisy(slurm=slurm, run_dir=f"x/{AWKWARD}"))
    Path("one.sh").write_text(batch_script([config], is_sweep=False))
    Path("sweep.sh").write_text(batch_script([config] * 2, is_sweep=True))
    run(
        "shellcheck",
        "one.sh",
        "sweep.sh",
        *ROOT.glob("slurm/*.sbatch"),
        *ROOT.glob(".ci/*"),
        ROOT / "tests/support/slurm-sandbox",
    )


@pytest.mark.parametrize(
    ("slurm", "workers", "expected"),
    [
        ({"gpus_per_node": 8}, 0, "--cpus-per-task=32 --mem=240G"),
        ({"gpus_per_node": 2}, 7, "--cpus-per-task=16 --mem=60G"),
        ({"gpus_per_node": 0}, 2, "--cpus-per-task=3"),
        ({"cpus": 2, "memory": "1G"}, 7, "--cpus-per-task=2 --mem=1G"),
        ({"sbatch_options": ["--exclusive"]}, 0, "--cpus-per-task=4 --mem=0"),
        ({"sbatch_options": ["--cpus-per-gpu=6", "--mem-per-gpu=9G"]}, 0, "--cpus-per-gpu=6 --mem-per-gpu=9G"),
    ],
)
def test_the_cpus_and_memory_follow_the_gpus_unless_they_are_given(slurm, workers, expected):
    script = batch_script([load_config(toys.noisy(slurm=slurm), [f"data.workers={workers}"])], is_sweep=False)
    assert re.findall(r"#SBATCH (--(?:cpus|mem).*)", script) == expected.split()


def test_a_secret_is_kept_out_of_the_script():
    def script(line):
        return batch_script([load_config(toys.noisy(slurm={"setup": line}))], is_sweep=False)

    with pytest.raises(InputError, match=r"slurm\.setup\.0 has a secret.*export HF_TOKEN=<secret>"):
        script("export HF_TOKEN=made-up")
    for line in ("export HF_TOKEN=$(cat ~/.token)", 'export HF_TOKEN="$MINE"', "export TOKENIZERS_PARALLELISM=0"):
        assert line in script(line)


def test_a_dry_run_prints_only_the_script_and_a_missing_sbatch_is_named():
    script = lockstep("submit", "gpt-124m", "slurm.nodes=4", "--dry-run")
    assert script.startswith("#!/bin/bash\n") and "#SBATCH --nodes=4\n" in script and "#SBATCH --gres=gpu:8\n" in script
    assert "sbatch was not found" in lockstep("submit", "gpt", code=2, env=os.environ | {"PATH": "/nowhere"})
    assert not Path("runs").exists()
