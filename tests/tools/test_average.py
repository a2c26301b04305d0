"""`lockstep average`."""

from pathlib import Path

import pytest
import torch

import runner
from runner.tools.average import average
from tests.support import toys
from tests.support.runs import assert_close, weights


def test_the_mean_of_several_runs_and_layouts_starts_a_run(fit_on):
    config = toys.language(checkpoint={"every_steps": 6})
    first, other = (
        fit_on(2, config, "train.strategy=fsdp").run_dir,
        runner.fit(config | {"name": "b", "seed": 1}).run_dir,
    )
    parts = [runner.load_task(first, "6").state_dict(), weights(first), weights(other)]
    sources = [first / "checkpoints/step-00000006", first, other / "model.safetensors"]
    for _ in range(2):
        average(sources, Path("soup"))
    expected = {name: torch.stack([each[name] for each in parts]).mean(0) for name in parts[0]}
    overrides = "name=c", "train.init_from=soup", "optimizer.lr=0", "train.steps=1"
    assert_close(weights(runner.fit(config, overrides=overrides).run_dir), expected, 1e-6)
    for given, output, message in (
        (sources[:2], Path("soup"), "would be overwritten"),
        (sources, first, "Give a folder of its own"),
        (sources[:1], Path("new"), "two or more"),
        ([first, runner.fit(config | {"name": "d"}, overrides=["task.width=8"]).run_dir], Path("new"), r"\[11, 8\] in"),
    ):
        with pytest.raises(runner.InputError, match=message):
            average(given, output)
    assert not Path("new").exists()


def test_statistics_are_averaged_and_counts_are_the_last_ones():
    run = runner.fit(toys.noisy(checkpoint={"every_steps": 6, "keep_best": 0})).run_dir
    average(sorted(run.glob("checkpoints/step-*")), Path("mean"))
    early, late, mean = runner.load_task(run, "6").state_dict(), weights(run), weights("mean")
    assert mean["model.1.num_batches_tracked"] == late["model.1.num_batches_tracked"]
    torch.testing.assert_close(
        mean["model.1.running_var"], (early["model.1.running_var"] + late["model.1.running_var"]) / 2
    )
