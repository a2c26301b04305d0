"""Optimizers and schedules, against torch's own."""

import inspect

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import runner
from runner.optim.curves import CURVES, OneCycle
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, weights

NAMES = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]
IN_ORDER = {"batch_size": 8, "shuffle": False}


def matrices():
    torch.manual_seed(0)
    return runner.tasks.Supervised(nn.Sequential(nn.Linear(5, 4, bias=False), nn.Tanh(), nn.Linear(4, 3, bias=False)))


def by_hand(task, optimizers, after_step=lambda: None, after_epoch=lambda: None, epochs=2):
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(toys.points(24), batch_size=8):

            def closure(batch=batch):
                task.zero_grad()
                loss = task(batch)["loss"]
                loss.backward()
                return loss

            closure()
            for optimizer in optimizers:
                optimizer.step(closure if isinstance(optimizer, torch.optim.LBFGS) else None)
            after_step()
        after_epoch()
    return task.state_dict()


@pytest.mark.parametrize("name", NAMES)
def test_every_torch_optimizer_gets_its_arguments_and_resumes(name):
    extra = {"SGD": {"momentum": 0.8, "nesterov": True}, "Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 3}}
    arguments = {"lr": 0.03, **extra.get(name, {})}
    config = toys.bare(
        data=IN_ORDER, train={"epochs": 2}, optimizer={"name": name.lower(), **arguments}, schedule={"name": "constant"}
    )
    runner.fit(config, task=matrices(), train=toys.points(24), callbacks=[toys.interrupt_at(2)])
    result = runner.fit(config, task=matrices(), train=toys.points(24))
    task = matrices()
    assert_close(weights(result.run_dir), by_hand(task, [getattr(torch.optim, name)(task.parameters(), **arguments)]))


@given(st.integers(2, 60), st.floats(0.05, 0.45), st.sampled_from(["cos", "linear"]), st.booleans(), st.floats(1, 100))
def test_one_cycle_is_torchs(total, pct_start, anneal_strategy, three_phase, div_factor):
    assume(pct_start * total > 1)
    options = {"pct_start": pct_start, "anneal_strategy": anneal_strategy, "three_phase": three_phase}
    options |= {"div_factor": div_factor, "final_div_factor": 30.0, "base_momentum": 0.7}
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    theirs, ours = lr_scheduler.OneCycleLR(optimizer, 0.3, total, **options), OneCycle(**options)
    for step in range(total):
        (group,) = optimizer.param_groups
        assert (ours.rate(0.3, step, total), ours.momentum(step, total)) == pytest.approx(
            (group["lr"], group["momentum"])
        )
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("constant", {"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ("linear", {"warmup": 1 / 3}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", {"warmup": 3, "final_fraction": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
        ("wsd", {"warmup": 1, "decay": 0.5}, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        (
            "one_cycle",
            {"warmup": 1, "anneal_strategy": "linear", "div_factor": 1, "final_div_factor": 2},
            [1, 0.9, 0.8, 0.7, 0.6, 0.5],
        ),
    ],
)
def test_curves_by_hand(name, options, rates):
    assert [CURVES[name](**options).rate(1.0, step, 6) for step in range(6)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("optimizer", "cycles"), [({"name": "SGD"}, True), ({"betas": [0.9, 0.999]}, False), ({"name": "Adagrad"}, False)]
)
def test_momentum_cycles_unless_it_is_set(optimizer, cycles):
    config = toys.bare(data=IN_ORDER, train={"epochs": 2}, optimizer={"lr": 0.1, **optimizer})
    result, task = runner.fit(config, task=matrices(), train=toys.points(24)), matrices()
    theirs = getattr(torch.optim, optimizer.get("name", "AdamW"))(task.parameters())
    schedule = lr_scheduler.OneCycleLR(theirs, 0.1, 6, cycle_momentum=cycles)
    assert_close(weights(result.run_dir), by_hand(task, [theirs], schedule.step))


def test_groups_have_their_own_rates():
    optimizer = {"lr": 0.1, "no_decay": "bias", "groups": [{"params": "model.0", "lr": 0.01}]}
    config = toys.bare(
        data=IN_ORDER, train={"epochs": 2}, optimizer=optimizer, schedule={"name": "CosineAnnealingLR", "T_max": 6}
    )
    result, task = runner.fit(config, task=toys.supervised(), train=toys.points(24)), toys.supervised()
    groups = [
        {"params": [getattr(layer, name)], "lr": lr, "weight_decay": decay}
        for layer, lr in [(task.model[0], 0.01), (task.model[-1], 0.1)]
        for name, decay in [("weight", 0.01), ("bias", 0)]
    ]
    theirs = torch.optim.AdamW(groups)
    assert_close(weights(result.run_dir), by_hand(task, [theirs], lr_scheduler.CosineAnnealingLR(theirs, 6).step))
    with pytest.raises(runner.InputError, match=r"optimizer.no_decay: norm matches no trainable parameter"):
        runner.fit(config | {"name": "b"}, overrides=["optimizer.no_decay=norm"], task=task, train=toys.points(24))


class Halver:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.05 / 2**self.calls

    def state_dict(self):
        return {"calls": self.calls}


def test_ready_made_optimizers_and_schedulers(fit_on):
    def objects():
        task = matrices()
        first, second = (
            torch.optim.SGD(task.model[0].parameters(), 0.2, 0.9),
            torch.optim.Adam(task.model[2].parameters(), 0.05),
        )
        return task, [first, second], lr_scheduler.LambdaLR(first, lambda epoch: 0.5**epoch), Halver(second)

    for stop in (2, 4, 99):
        task, optimizers, by_epoch, halver = objects()
        schedules = [{"scheduler": by_epoch, "interval": "epoch"}, runner.Schedule(halver, "batch", frequency=2)]
        given = {"task": task, "optimizer": optimizers, "scheduler": schedules, "callbacks": [toys.interrupt_at(stop)]}
        result = fit_on(2, toys.bare(data=IN_ORDER, train={"epochs": 2}), train=toys.points(24), **given)
    task, optimizers, by_epoch, halver = objects()
    steps = iter(range(1, 7))
    assert_close(
        weights(result.run_dir), by_hand(task, optimizers, lambda: next(steps) % 2 or halver.step(), by_epoch.step)
    )


def test_plateau_sees_the_same_value_everywhere_and_resumes(on, fit_on):
    schedule = {"name": "ReduceLROnPlateau", "patience": 0, "threshold": 0.1, "factor": 0.5}
    config = toys.noisy(schedule=schedule, log={"every_steps": 4, "wandb": {"mode": "disabled"}})

    def final_rate():
        rates = []
        watch = runner.on("after_run", lambda run: rates.append(run.optimizers["main"].param_groups[0]["lr"]))
        runner.fit(config, overrides=["train.epochs=6", "name=unbroken"], callbacks=[watch])
        return rates[0]

    rates = on(2, final_rate)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.02)
    theirs = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1, factor=0.5)
    for loss in curve("runs/unbroken", "val/loss"):
        theirs.step(loss)
    assert rates == theirs.get_last_lr() * 2 and rates[0] < 0.02
    for stop in (12, 17, 99):
        fit_on(2, config, "train.epochs=6", callbacks=[toys.interrupt_at(stop)])
    assert_same_run("runs/run", "runs/unbroken")


@pytest.mark.parametrize(
    "overrides", [["eval.monitor=val/acc"], ["schedule={name: ReduceLROnPlateau, monitor: val/acc}"]]
)
def test_an_unknown_monitor_lists_the_metrics_and_loses_no_step(overrides):
    with pytest.raises(runner.InputError, match=r"No metric is called val/acc. There are: .*val/loss, val/accuracy"):
        runner.fit(toys.noisy(), overrides=overrides)
    assert runner.load_task("runs/run") is not None


def test_plateau_follows_eval_mode():
    schedule, rising = (
        {"name": "ReduceLROnPlateau", "patience": 0},
        runner.on("after_eval", lambda run: run.log({"score": run.step})),
    )
    result = runner.fit(toys.noisy(schedule=schedule, eval={"monitor": "score", "mode": "max"}), callbacks=[rising])
    assert set(curve(result.run_dir, "train/lr")) == {0.02}


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_calling_the_fused_kernel_is_the_optimizers_own_step(kind):
    def fit(name, watched):
        task, data, calls = toys.supervised(), toys.points(40), []
        data.tensors[0][20] = torch.nan
        optimizer = kind(task.parameters(), lr=0.1, weight_decay=0.1, fused=True)
        if watched:  # a hook must be called, so the optimizer's own step is used
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
        config = toys.bare(name=name, data=IN_ORDER, train={"epochs": 1, "clip_grad_norm": 0.1})
        runner.fit(config, task=task, train=data, optimizer=optimizer)
        assert len(calls) == 5 * watched
        return task.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(fit("kernel", False), fit("step", True), atol=0, rtol=0)
