"""Continuing a run under another config."""

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_same_run, contents, curve
from tests.support.toys import interrupt_at


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed=0, and now it is 1"),
        ("data.batch_size=8", "data.batch_size=16, and now it is 8"),
        ("data.train.count=54", "data.train.length=55, and now it is 54"),
        ("task.model.dropout=0.1", "task.model.dropout=0.3, and now it is 0.1"),
        ("optimizer.lr=0.1", "optimizer.lr=0.02, and now it is 0.1"),
        ("schedule.name=cosine", "schedule.name=one_cycle, and now it is cosine"),
        ("train.clip_grad_norm=null", "train.clip_grad_norm=0.5, and now it is null"),
        ("train.precision=bf16", "train.precision=fp32, and now it is bf16"),
        ("train.epochs=4", "schedule depends on the run's length.*train.init_from"),
    ],
)
def test_a_change_to_what_is_learned_is_refused(override, message):
    runner.fit(toys.noisy(), callbacks=[interrupt_at(2)])
    before = contents("runs")
    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.noisy(), overrides=[override])
    assert contents("runs") == before


@pytest.mark.parametrize(
    "schedule", [{"name": "constant"}, {"name": "StepLR", "step_size": 3, "gamma": 0.5, "interval": "step"}]
)
def test_allowed_changes_take_effect(schedule):
    config = toys.noisy(schedule=schedule, log={"every_steps": 1, "wandb": {"mode": "disabled"}})
    runner.fit(config, callbacks=[interrupt_at(5)])
    seen = []
    watch = runner.on("before_step", lambda run: seen.append((sum(len(x) for x, _ in run.batch), run.total_steps)))
    decay = runner.on("before_run", lambda run: seen.append(run.optimizers["main"].param_groups[0]["weight_decay"]))
    changes = ["optimizer.lr=0.5", "optimizer.weight_decay=0.3", "data.batch_size=32"]
    result = runner.fit(
        config, overrides=[*changes, "train.allow_changes=[optimizer,data.batch_size]"], callbacks=[watch, decay]
    )
    # The 39 samples left of the second epoch, and then the third.
    assert seen == [0.3, (32, 9), (7, 9), (32, 9), (23, 9)]
    halvings = [step // 3 * (schedule["name"] == "StepLR") for step in range(9)]
    assert curve(result.run_dir, "train/lr") == [
        lr / 2**n for lr, n in zip([0.02] * 5 + [0.5] * 4, halvings, strict=True)
    ]


@pytest.mark.parametrize("schedule", [{"name": "constant", "warmup": 2}, {"name": "wsd", "warmup": 2, "decay": 3}])
def test_a_run_gets_longer_where_the_schedule_allows(schedule):
    config = toys.noisy(schedule=schedule)
    runner.fit(config, callbacks=[interrupt_at(9)] * (schedule["name"] == "wsd"))
    longer = runner.fit(config, overrides=["train.epochs=5"])
    assert longer.step == 20
    assert_same_run(longer.run_dir, runner.fit(config, overrides=["train.epochs=5", "name=long"]).run_dir)


def test_a_change_to_a_ready_made_scheduler_is_refused():
    def fit(steps):
        task = toys.supervised()
        optimizer = torch.optim.SGD(task.parameters())
        given = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)}
        runner.fit(toys.bare(data={"batch_size": 4}, train={"steps": steps}), task=task, train=toys.points(8), **given)

    fit(4)
    with pytest.raises(runner.InputError, match="T_max=4, and now it is 8"):
        fit(8)
