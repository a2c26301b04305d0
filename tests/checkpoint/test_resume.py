"""A run that is stopped and resumed is the run that was never stopped."""

import shutil
from pathlib import Path

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, contents, curve, lines, saved_steps, summary, weights
from tests.support.toys import interrupt_at

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("strategy", "processes", "precision"),
    [
        *((strategy, 2, precision) for strategy in ("ddp", "zero2", "zero3") for precision in ("fp32", "bf16")),
        *[("ddp", 1, "fp16"), ("ddp", 3, "fp32"), ("zero1", 3, "fp32"), ("fsdp", 2, "bf16")],
    ],
)
def test_resumes_are_bit_identical(fit_on, strategy, processes, precision):
    config = toys.noisy()
    layout = f"train.strategy={strategy}", f"train.precision={precision}", "data.workers=1", "train.ema_decay=0.9"
    unbroken = fit_on(processes, config, *layout, "name=unbroken")
    # In mid-epoch, twice in a row, before an epoch's validation, after it, and just before the last validation.
    for step, event in [
        (1, "after_step"),
        (2, "after_step"),
        (4, "after_step"),
        (8, "after_epoch"),
        (12, "after_step"),
    ]:
        stopped = fit_on(processes, config, *layout, callbacks=[interrupt_at(step, event)])
        assert (stopped.status, stopped.step, summary(stopped.run_dir)["status"]) == (
            "interrupted",
            step,
            "interrupted",
        )
    assert len(curve(stopped.run_dir, "val/loss")) == 2
    resumed = fit_on(processes, config, *layout)
    assert_same_run(resumed.run_dir, unbroken.run_dir)
    assert (resumed.best, summary(resumed.run_dir)["restarts"]) == (unbroken.best, 5)


def test_a_wide_model_resumes_bit_identically_on_three_processes(fit_on):
    """DDP's first step has other buckets than its later ones, and with three addends their order shows."""
    config = toys.language(task={"_target_": "tests.support.toys.Language", "width": 600})
    unbroken = fit_on(3, config, "name=unbroken", "data.micro_batch_size=2")
    fit_on(3, config, "data.micro_batch_size=2", callbacks=[interrupt_at(4)])
    assert_same_run(fit_on(3, config, "data.micro_batch_size=2").run_dir, unbroken.run_dir)


@pytest.mark.parametrize(
    "route",
    [
        [("ddp", 2), ("zero2", 2), ("zero3", 3), ("ddp", 1)],
        [("fsdp", 2), ("zero3", 2)],
        [("zero3", 3), ("fsdp", 3), ("zero1", 2)],
    ],
)
def test_a_run_moves_between_layouts(fit_on, route):
    for leg, (strategy, processes) in enumerate(route, 1):
        stops = [interrupt_at(3 * leg - 1)] * (leg < len(route))
        result = fit_on(processes, toys.language(), f"train.strategy={strategy}", callbacks=stops)
    task, steps = toys.plain_language()
    assert_close(weights(result.run_dir), task.state_dict())
    assert curve(result.run_dir) == pytest.approx([loss for loss, *_ in steps], rel=1e-5)


@pytest.mark.parametrize("name", ["SGD", "NAdam", "RMSprop", "Adagrad", "ASGD"])
def test_other_optimizers_move_between_strategies(fit_on, name):
    config = toys.language(optimizer={"name": name, "lr": 0.01})
    expected = weights(runner.fit(config, overrides=["name=unbroken"]).run_dir)
    for step, strategy in [(2, "zero2"), (5, "zero3"), (8, "fsdp"), (99, "ddp")]:
        result = fit_on(2, config, f"train.strategy={strategy}", callbacks=[interrupt_at(step)])
    assert_close(weights(result.run_dir), expected)


def test_the_default_micro_batch_size_is_kept(fit_on):
    config = toys.noisy(batchnorm=False)
    unbroken = fit_on(2, config, "data.micro_batch_size=null", "name=unbroken")
    fit_on(2, config, "data.micro_batch_size=null", callbacks=[interrupt_at(3)])
    assert_close(weights(fit_on(1, config, "data.micro_batch_size=null").run_dir), weights(unbroken.run_dir))


def test_a_crash_leaves_each_step_once():
    unbroken = runner.fit(toys.noisy(name="unbroken"))
    with pytest.raises(ZeroDivisionError):
        runner.fit(toys.noisy(callbacks=toys.fault(step=7)), overrides=["checkpoint.every_steps=5"])
    assert (saved_steps("runs/run"), lines("runs/run")[-1]["step"]) == ([4, 5], 6)
    assert summary("runs/run")["error"] == "ZeroDivisionError: the user's own bug"
    assert_same_run(runner.fit(toys.noisy()).run_dir, unbroken.run_dir)
    assert summary("runs/run")["seconds"]["lost"] >= 0


def test_a_finished_run_is_left_as_it_is(capsys):
    first = runner.fit(toys.noisy())
    before = contents("runs")
    again = runner.fit(toys.noisy())
    assert contents("runs") == before
    assert "finished at step 12. There is nothing to do." in capsys.readouterr().out
    assert (again.status, again.metrics, again.best) == ("finished", first.metrics, first.best)
    assert_close(again.task.state_dict(), first.task.state_dict(), 0)


def test_never_does_not_overwrite():
    runner.fit(toys.noisy(), overrides=["train.resume=never"], callbacks=[interrupt_at(2)])
    before = contents("runs")
    with pytest.raises(runner.InputError, match="already holds a run"):
        runner.fit(toys.noisy(), overrides=["train.resume=never"])
    assert contents("runs") == before


def test_a_named_checkpoint_is_gone_back_to_once():
    config = toys.noisy(checkpoint={"every_steps": 2, "keep": 9})
    shutil.copytree(runner.fit(config).run_dir, "unbroken")
    back = ["train.resume=runs/run/checkpoints/step-00000002"]
    runner.fit(config, overrides=back, callbacks=[interrupt_at(7)])
    assert saved_steps("runs/run") == [2, 4, 6, 7]
    steps = []
    runner.fit(config, overrides=back, callbacks=[runner.on("before_run", lambda run: steps.append(run.step))])
    assert steps == [7]
    assert_same_run("runs/run", "unbroken")
    forked = runner.fit(config, overrides=[*back, "name=fork"])
    assert_close(weights(forked.run_dir), weights("unbroken"), 0)


@pytest.mark.parametrize(
    "source", ["runs/first", "runs/first/model.safetensors", "runs/first/checkpoints/step-00000012"]
)
def test_init_from_starts_a_new_run_from_other_weights(fit_on, source):
    first = runner.fit(toys.language(name="first"))
    result = fit_on(
        2, toys.language(), f"train.init_from={source}", "optimizer.lr=0", "train.steps=1", "train.strategy=zero3"
    )
    assert result.step == 1
    assert_close(weights(result.run_dir), weights(first.run_dir), 0)
    with pytest.raises(runner.InputError, match=r"embedding.weight is \[11, 7\] in .* and \[11, 8\] here"):
        runner.fit(toys.language(name="wider"), overrides=[f"train.init_from={source}", "task.width=8"])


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


@pytest.mark.parametrize("schedule", [{"name": "constant"}, {"name": "StepLR", "step_size": 3, "gamma": 0.5}])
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


def test_compiled_modules_keep_their_plain_names():
    task = toys.supervised()
    task.model = torch.compile(task.model, backend="eager")
    config = toys.bare(data={"batch_size": 8}, train={"steps": 4})
    runner.fit(config, task=task, train=toys.points(16), callbacks=[interrupt_at(2)])
    result = runner.fit(config, task=toys.supervised(), train=toys.points(16))
    assert_same_run(
        result.run_dir, runner.fit(config | {"name": "b"}, task=toys.supervised(), train=toys.points(16)).run_dir
    )


def test_a_run_folder_of_format_1_resumes():
    """Never write the fixture again: it stands for the run folders that users have."""
    shutil.copytree(FIXTURES / "format-1", "old")
    result = runner.fit("old/config.yaml", overrides=["run_dir=old", "work_dir=."])
    expected = FIXTURES / "format-1-finished"
    assert_close(weights(result.run_dir), weights(expected))
    assert curve(result.run_dir) == pytest.approx(curve(expected), rel=1e-5)


def test_a_channels_last_model_resumes():
    def fit(name, *callbacks):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten()).to(memory_format=torch.channels_last)
        data = torch.utils.data.TensorDataset(torch.randn(12, 2, 2, 2), torch.arange(12) % 3)
        config = toys.bare(name=name, data={"batch_size": 4}, train={"steps": 6})
        return runner.fit(config, task=runner.tasks.Supervised(model), train=data, callbacks=callbacks).run_dir

    fit("resumed", interrupt_at(3))
    assert_same_run(fit("resumed"), fit("unbroken"))


def test_a_change_to_a_ready_made_scheduler_is_refused():
    def fit(steps):
        task = toys.supervised()
        optimizer = torch.optim.SGD(task.parameters())
        given = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)}
        runner.fit(toys.bare(data={"batch_size": 4}, train={"steps": steps}), task=task, train=toys.points(8), **given)

    fit(4)
    with pytest.raises(runner.InputError, match="T_max=4, and now it is 8"):
        fit(8)
