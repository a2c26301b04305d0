"""The format, which every later release must read."""

import json
import shutil
from pathlib import Path

import pytest

import runner
from tests.support import toys
from tests.support.runs import (
    assert_close,
    curve,
    weights,
)
from tests.support.toys import interrupt_at

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_run_folder_of_format_1_resumes():
    """Never write the fixture again: it stands for the run folders that users have."""
    shutil.copytree(FIXTURES / "format-1", "old")
    result = runner.fit("old/config.yaml", overrides=["run_dir=old", "work_dir=."])
    expected = FIXTURES / "format-1-finished"
    assert_close(weights(result.run_dir), weights(expected))
    assert curve(result.run_dir) == pytest.approx(curve(expected), rel=1e-5)


def test_a_newer_format_is_not_taken_for_damage():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    manifest = Path("runs/run/checkpoints/step-00000003/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(runner.InputError, match=r"format version 99.*Upgrade"):
        runner.fit(toys.noisy())
