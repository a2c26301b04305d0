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
    history,
    lines,
    summary,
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


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
def test_a_run_that_a_release_stopped_resumes_with_its_whole_curve(fit_on, strategy):
    """9c7f337 made both on two processes: one was stopped at step 5, and the other ran to its end."""
    shutil.copytree(FIXTURES / "released" / strategy, "old")
    before = Path("old/metrics.jsonl").read_bytes()
    result = fit_on(2, "old/config.yaml", "run_dir=old", "work_dir=.")
    assert history("old", "start")[-1]["step"] == 5
    assert Path("old/metrics.jsonl").read_bytes().startswith(before)
    expected = FIXTURES / "released" / "finished"
    assert_close(weights("old"), weights(expected))
    assert lines("old") == [pytest.approx(line, rel=1e-5) for line in lines(expected)]
    assert (result.step, summary("old")["restarts"]) == (12, 1)


def test_a_newer_format_is_not_taken_for_damage():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    manifest = Path("runs/run/checkpoints/step-00000003/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(runner.InputError, match=r"format version 99.*Upgrade"):
        runner.fit(toys.noisy())
