"""A run that is stopped and resumed is the run that was never stopped."""

import shutil

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_same_run, curve, summary, weights
from tests.support.toys import interrupt_at


@pytest.mark.parametrize(
    ("strategy", "processes", "precision"),
    [
        ("ddp", 1, "fp16"),
        ("ddp", 2, "fp32"),
        ("fsdp", 2, "bf16"),
        ("zero2", 2, "bf16"),
        pytest.param("ddp", 2, "bf16", marks=pytest.mark.slow),
        pytest.param("ddp", 3, "fp32", marks=pytest.mark.slow),
        pytest.param("zero1", 3, "fp32", marks=pytest.mark.slow),
        pytest.param("zero2", 2, "fp32", marks=pytest.mark.slow),
        pytest.param("zero3", 2, "fp32", marks=pytest.mark.slow),
        pytest.param("zero3", 2, "bf16", marks=pytest.mark.slow),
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


def test_compiled_modules_keep_their_plain_names():
    task = toys.supervised()
    task.model = torch.compile(task.model, backend="eager")
    config = toys.bare(data={"batch_size": 8}, train={"steps": 4})
    runner.fit(config, task=task, train=toys.points(16), callbacks=[interrupt_at(2)])
    result = runner.fit(config, task=toys.supervised(), train=toys.points(16))
    assert_same_run(
        result.run_dir, runner.fit(config | {"name": "b"}, task=toys.supervised(), train=toys.points(16)).run_dir
    )


def test_a_channels_last_model_resumes():
    def fit(name, *callbacks):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten()).to(memory_format=torch.channels_last)
        data = torch.utils.data.TensorDataset(torch.randn(12, 2, 2, 2), torch.arange(12) % 3)
        config = toys.bare(name=name, data={"batch_size": 4}, train={"steps": 6})
        return runner.fit(config, task=runner.tasks.Supervised(model), train=data, callbacks=callbacks).run_dir

    fit("resumed", interrupt_at(3))
    assert_same_run(fit("resumed"), fit("unbroken"))


@pytest.mark.parametrize(("strategy", "precision"), [("ddp", "bf16"), ("fsdp", "fp32"), ("zero3", "fp32")])
def test_frozen_weights_from_init_from_outlive_their_source(fit_on, strategy, precision):
    def task():
        torch.manual_seed(0)
        made = toys.Language()
        made.blocks[0].linear.requires_grad_(False)
        made.save_frozen = False
        return made

    source = runner.fit(toys.language(name="source")).task
    overrides = "train.init_from=runs/source", f"train.strategy={strategy}", f"train.precision={precision}"
    fit_on(2, toys.language(name="unbroken"), *overrides, task=task())
    fit_on(2, toys.language(), *overrides, task=task(), callbacks=[toys.interrupt_at(5)])
    shutil.rmtree("runs/source")
    assert_same_run(fit_on(2, toys.language(), *overrides, task=task()).run_dir, "runs/unbroken")
    loaded = runner.load_task("runs/run", task=task())
    assert torch.equal(loaded.blocks[0].linear.weight, source.blocks[0].linear.weight)
    assert "frozen.weight" not in weights("runs/run"), "the task builds that one as the source has it"
