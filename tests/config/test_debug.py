"""Debug mode."""

from pathlib import Path

import torch

import runner
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import written


def test_debug_mode_takes_any_config_many_times(tmp_path):
    state, overrides = (
        torch.get_rng_state(),
        ["data.workers=2", "train.compile=true", "train.offload=optimizer", "task.sample_bytes=0"],
    )
    results = [runner.fit("gpt-zero2", overrides=[*overrides, "task.model.layers=1"], debug=True) for _ in range(2)]
    assert results[0].metrics["val/loss"] == results[1].metrics["val/loss"]
    assert [result.step for result in results] == [5, 5]
    assert not list(tmp_path.iterdir()) and not (results[0].run_dir / "wandb").exists()
    assert torch.equal(state, torch.get_rng_state())


def test_breakpoint_works_in_debug_mode_and_targets_are_found_beside_the_config():
    Path("project").mkdir()
    Path("project/mine.py").write_text(
        "import runner\nclass Look(runner.Callback):\n  def before_run(self, run):\n    breakpoint()\n    pass\n"
    )
    config = written(toys.noisy(callbacks=[{"_target_": "mine.Look"}]), "project/config.yaml")
    assert "total is 5" in lockstep("run", config, "--debug", input="p f'total is {run.total_steps}'\nc\n")
