"""Optimizers and schedulers that are handed in, and rates that handlers set."""

import argparse

import pytest
import torch
from torch.optim import lr_scheduler

import runner
from tests.support import plain, toys
from tests.support.runs import assert_close, curve, weights

UNSCHEDULED = plain.config(optimizer=None, schedule=None)


def with_sgd(**settings):
    task = plain.seeded(plain.Line)
    return {"task": task, "optimizer": torch.optim.SGD(task.parameters(), lr=0.1, **settings)}


def resumed(config, make, stop=3, callbacks=()):
    for step in (stop, None):
        result = runner.fit(config, train=plain.DATA, callbacks=[*callbacks, toys.interrupt_at(step)], **make())
    return result


@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("form", [dict, runner.Config.model_validate])
def test_an_optimizer_that_is_handed_in_keeps_its_rate_and_momentum(form, momentum):
    result = resumed(form(UNSCHEDULED), lambda: with_sgd(momentum=momentum))
    assert_close(weights(result.run_dir), plain.loop(**with_sgd(momentum=momentum)))


def test_it_gets_a_schedule_that_is_asked_for_and_a_run_keeps_the_one_it_began_with():
    asked = UNSCHEDULED | {"schedule": {"name": "one_cycle"}}
    expected = curve(runner.fit(asked, overrides=["name=asked"], train=plain.DATA, **with_sgd()).run_dir, "train/lr")
    runner.fit(asked, train=plain.DATA, callbacks=[toys.interrupt_at(3)], **with_sgd())
    assert curve(runner.fit(UNSCHEDULED, train=plain.DATA, **with_sgd()).run_dir, "train/lr") == expected
    assert expected[0] == pytest.approx(0.1 / 25)


@pytest.mark.parametrize(("event", "count"), [("after_step", 4), ("before_step", 5), ("after_epoch", 1)])
@pytest.mark.parametrize("schedule", [{"name": "constant"}, {"name": "cosine", "warmup": 2}, {}])
@pytest.mark.parametrize("stop", [4, 6])
def test_a_rate_that_a_handler_sets_holds_also_after_a_resume(schedule, event, count, stop):
    lower = runner.on(event, lambda run: run.optimizers["main"].param_groups[0].update(lr=0.001), once=count)
    result = resumed(plain.config(schedule=schedule), lambda: {"task": plain.seeded(plain.Line)}, stop, [lower])
    rates = curve(result.run_dir, "train/lr")
    assert rates[4:] == [0.001] * 4 and 0.001 not in rates[:4]


class WarmUpThen(lr_scheduler.LRScheduler):
    """As the warmup-scheduler package has it. It keeps its options, and a second scheduler."""

    def __init__(self, optimizer):
        self.options = argparse.Namespace(steps=3, token="hf_secret")
        self.then, self.shape = [lr_scheduler.CosineAnnealingLR(optimizer, 9)], lambda step: step + 1
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < self.options.steps:
            return [rate * self.shape(self.last_epoch) / 3 for rate in self.base_lrs]
        self.then[0].step()
        return self.then[0].get_last_lr()


def warm_up_and_decay(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.PolynomialLR(optimizer, total_iters=6)]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


def scheduled(make):
    objects = with_sgd()
    return objects | {"scheduler": make(objects["optimizer"])}


def plain_rates(make, steps_per_call):
    objects, rates = scheduled(make), []
    for step in range(1, 9):
        rates.append(objects["optimizer"].param_groups[0]["lr"])
        objects["optimizer"].step()
        if step % steps_per_call == 0:
            objects["scheduler"].step()
    return rates


@pytest.mark.parametrize(
    ("make", "length", "steps_per_call"),
    [
        (WarmUpThen, {"steps": 8}, 1),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), {"epochs": 2}, 1),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8), {"epochs": 2}, 1),
        (warm_up_and_decay, {"epochs": 2}, 1),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2), {"epochs": 2}, 4),
    ],
)
def test_a_scheduler_whose_interval_is_clear_gives_the_plain_loops_rates(make, length, steps_per_call):
    result = resumed(UNSCHEDULED | {"train": length}, lambda: scheduled(make), stop=5)
    assert curve(result.run_dir, "train/lr") == pytest.approx(plain_rates(make, steps_per_call))
    assert not any(b"hf_secret" in path.read_bytes() for path in result.run_dir.glob("checkpoints/*/*"))


@pytest.mark.parametrize(
    ("config", "make"),
    [
        (UNSCHEDULED, lambda: scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 2))),
        (UNSCHEDULED | {"train": {"epochs": 2}}, lambda: scheduled(WarmUpThen)),
        (plain.config(schedule={"name": "StepLR", "step_size": 2}), lambda: {"task": plain.Line()}),
    ],
)
def test_one_that_may_count_steps_or_epochs_is_refused(config, make):
    with pytest.raises(runner.InputError, match=r"may count steps or epochs. Say which: schedule.interval"):
        runner.fit(config, train=plain.DATA, **make())


def test_a_plateau_scheduler_is_not_stepped_against_its_mode():
    config = UNSCHEDULED | {"eval": {"monitor": "val/accuracy"}}
    with pytest.raises(runner.InputError, match=r"has mode=min, and would watch eval.monitor, whose best is its max"):
        runner.fit(config, train=plain.DATA, val=plain.DATA, **scheduled(lr_scheduler.ReduceLROnPlateau))
