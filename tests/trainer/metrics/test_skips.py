"""Updates that are skipped."""

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import runner
from tests.support import toys
from tests.support.runs import assert_close, curve, history, saved_steps, summary, weights

STEADY = toys.bare(
    data={"batch_size": 8, "micro_batch_size": 4, "shuffle": False}, train={"epochs": 1}, schedule={"name": "constant"}
)


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize(
    ("optimizer", "bad"), [("{name: AdamW}", 22), ("{name: SGD, momentum: 0.9}", 1), ("{name: RMSprop}", 17)]
)
def test_a_nan_on_one_rank_is_as_if_its_batch_were_not_there(fit_on, capsys, strategy, optimizer, bad):
    data, step = toys.points(40), bad // 8 + 1
    clean = Subset(data, [index for index in range(40) if index // 8 != bad // 8])
    overrides = f"train.strategy={strategy}", f"optimizer={optimizer}"
    expected = fit_on(2, STEADY, *overrides, "name=clean", task=toys.supervised(batchnorm=True), train=clean)
    data.tensors[0][bad] = torch.nan
    result = fit_on(2, STEADY, *overrides, task=toys.supervised(batchnorm=True), train=data)

    assert_close(weights(result.run_dir), weights(expected.run_dir), 0)
    assert f"Skipped the update of step {step}: its gradient is not finite" in capsys.readouterr().out
    losses = curve(result.run_dir)
    assert (losses.pop(step - 1), losses) == (None, curve(expected.run_dir))
    assert (result.step, summary(result.run_dir)["skipped"]) == (5, 1)


def test_a_string_of_nans_stops_the_run_with_its_checkpoint(fit_on):
    data = toys.points(80)
    data.tensors[0][16:] = torch.inf
    with pytest.raises(runner.RunError, match="Steps 3 to 5 all had non-finite gradients"):
        fit_on(2, STEADY, "guard.max_skipped=3", "checkpoint.every_steps=2", task=toys.supervised(), train=data)
    assert (summary("runs/run")["status"], saved_steps("runs/run")) == ("failed", [2, 4])
    assert all(each.isfinite().all() for each in runner.load_task("runs/run", task=toys.supervised()).parameters())


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_spike_is_skipped_also_just_after_a_resume(fit_on, strategy):
    x = toys.points(80).tensors[0]
    data, config = TensorDataset(x, x[:, :3].clone()), STEADY | {"guard": {"spike_factor": 10, "spike_window": 8}}
    data.tensors[1][53] = 1e4
    task = runner.tasks.Supervised(toys.net(), "mse")
    for stop in (6, 99):
        result = fit_on(
            2, config, f"train.strategy={strategy}", task=task, train=data, callbacks=[toys.interrupt_at(stop)]
        )
    assert [(skip["step"], skip["cause"]) for skip in history(result.run_dir, "skip")] == [(7, "spike")]
    clean = Subset(data, [index for index in range(80) if index // 8 != 6])
    assert_close(weights(result.run_dir), weights(fit_on(2, STEADY, "name=clean", task=task, train=clean).run_dir))


@pytest.mark.parametrize(("rows", "steps", "message"), [([0, 8, 16], 100, "25 of 41"), (slice(None), 2, "2 of 2")])
def test_a_run_that_skips_a_large_share_of_its_updates_fails(rows, steps, message):
    data = toys.points(40)
    data.tensors[0][rows, 0] = torch.nan
    config = STEADY | {"train": {"steps": steps}}
    with pytest.raises(runner.RunError, match=f"{message} steps had a non-finite gradient"):
        runner.fit(config, task=toys.supervised(), train=data)
    assert runner.fit(config, overrides=["guard.max_skipped_share=1"], task=toys.supervised(), train=data).step == steps
