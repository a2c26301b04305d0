"""Batch scripts, as text."""

import os
import shutil
from pathlib import Path

import pytest

from runner.cli.launcher.submit import batch_script
from runner.config.load import load_config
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


def test_a_dry_run_prints_only_the_script_and_a_missing_sbatch_is_named():
    script = lockstep("submit", "gpt-124m", "slurm.nodes=4", "--dry-run")
    assert script.startswith("#!/bin/bash\n") and "#SBATCH --nodes=4\n" in script and "#SBATCH --gres=gpu:8\n" in script
    assert "sbatch was not found" in lockstep("submit", "gpt", code=2, env=os.environ | {"PATH": "/nowhere"})
    assert not Path("runs").exists()
