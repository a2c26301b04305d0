"""The format, which every later release must read."""

import json
import shutil
from pathlib import Path

import pytest

import runner
from runner.tools.evaluate import evaluate
from runner.tools.export import export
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
    for line, then in zip(lines("old"), lines(expected), strict=True):
        assert {name: each for name, each in line.items() if name != "train/tokens"} == pytest.approx(then, rel=1e-5)
    assert (result.step, summary("old")["restarts"]) == (12, 1)


def test_a_run_folder_of_format_2_resumes_on_another_layout():
    """Two processes wrote it under fsdp, at step 5 of the same run as the release's. Never write it again."""
    shutil.copytree(FIXTURES / "format-2", "old")
    assert list(Path("old/checkpoints").glob("*/rank-00001-*.safetensors"))
    runner.fit("old/config.yaml", overrides=["run_dir=old", "work_dir=.", "train.strategy=ddp"])
    assert history("old", "start")[-1]["step"] == 5
    assert_close(weights("old"), weights(FIXTURES / "released" / "finished"))


def test_a_run_folder_of_format_3_resumes_on_one_process():
    """Four processes wrote it at step 5, under fsdp with `tensor: 2`. Never write it again."""
    shutil.copytree(FIXTURES / "format-3", "old")
    assert "pieces" in Path("old/checkpoints/step-00000005/shards.json").read_text()
    whole = ["work_dir=.", "train.strategy=ddp", "train.parallel.tensor=1"]
    unbroken = runner.fit(shutil.copy("old/config.yaml", "."), overrides=[*whole, "run_dir=new"])
    runner.fit("old/config.yaml", overrides=whole)
    assert history("old", "start")[-1]["step"] == 5
    assert_close(weights("old"), weights(unbroken.run_dir))


def test_format_1_evaluates_and_exports_beside_the_current_one(capsys):
    shutil.copytree(FIXTURES / "released" / "ddp", "old")
    runner.fit("old/config.yaml", overrides=["run_dir=old", "work_dir=.", "checkpoint.keep=9"])
    manifests = [json.loads(path.read_text()) for path in Path("old/checkpoints").glob("*/manifest.json")]
    assert {each["format_version"] for each in manifests} == {1, 3}
    evaluate("old/config.yaml", "3", [])
    printed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert printed["val/loss"] == pytest.approx(curve(FIXTURES / "released" / "finished", "val/loss")[0], rel=1e-5)
    assert_close(weights(export(Path("old"), "3", None)), runner.load_task("old", "3").state_dict(), tolerance=0)


def test_a_newer_format_is_not_taken_for_damage():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    manifest = Path("runs/run/checkpoints/step-00000003/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(runner.InputError, match=r"format version 99.*Upgrade"):
        runner.fit(toys.noisy())
