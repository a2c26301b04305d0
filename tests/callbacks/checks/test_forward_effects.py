"""Forward calls that count, or that change weights."""

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights


class ActNorm(nn.Module):
    """It sets itself up from its first batch."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(5))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return x + self.shift


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_replicas_stay_equal_when_a_forward_call_sets_a_parameter(on, capsys, strategy):
    def fit(name, stop=99):
        torch.manual_seed(0)
        task = runner.tasks.Supervised(nn.Sequential(ActNorm(), nn.Linear(5, 3)))
        overrides = [f"train.strategy={strategy}"]
        runner.fit(toys.noisy(name=name), overrides=overrides, task=task, callbacks=[toys.interrupt_at(stop)])
        return task.model[0].shift.tolist()

    first, second = on(2, lambda: fit("unbroken"))
    assert first == second
    assert capsys.readouterr().out.count("changed the parameter model.0.shift. Rank zero's value is kept") == 1
    on(2, lambda: (fit("run", stop=2), fit("run")))
    assert_same_run("runs/run", "runs/unbroken")


class MaxNorm(nn.Linear):
    """As in EEGNet. Like an RNN's `flatten_parameters`, it moves its weight to new memory in every call."""

    def __init__(self, limit):
        super().__init__(7, 7)
        self.limit, self.binds = limit, True

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-self.limit, self.limit) if self.binds else self.weight.data.clone()
        return super().forward(x)


class Constrained(toys.Language):
    def __init__(self, limit, binds_from=0):
        super().__init__()
        self.blocks[1].linear, self.binds_from = MaxNorm(limit), binds_from

    def before_step(self, run):
        self.blocks[1].linear.binds = run.step >= self.binds_from


def constrained(**settings):
    return toys.language(task={"_target_": f"{__name__}.Constrained", **settings})


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3", "fsdp"])
def test_a_weight_that_forward_calls_move_to_new_memory_still_trains(fit_on, capsys, strategy):
    config, layout = constrained(limit=99), f"train.strategy={strategy}"
    runner.fit(config, overrides=["name=one", "train.exact=true"])
    fit_on(2, config, "name=two", layout, callbacks=[toys.interrupt_at(4)])
    fit_on(2, config, "name=two", layout)
    assert_close(weights("runs/two"), weights("runs/one"))
    if strategy != "zero3":
        fit_on(2, config, "name=exact", "train.exact=true", layout)
        assert_same_run("runs/exact", "runs/one")
    assert "warning" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp"])
def test_a_constraint_that_binds_later_is_kept_or_pointed_out(fit_on, capsys, strategy):
    config, layout = constrained(limit=0.2, binds_from=5), f"train.strategy={strategy}"
    fit_on(2, config, "name=two", layout)
    warnings = capsys.readouterr().out.count("only a gathered copy of the parameter blocks.1.linear.weight")
    assert warnings == (strategy != "zero2")
    if strategy == "zero2":
        runner.fit(config, overrides=["name=one"])
        assert_close(weights("runs/two"), weights("runs/one"))
    if strategy != "zero3":
        with pytest.raises(runner.InputError, match=r"changed the parameter blocks\.1\.linear\.weight"):
            fit_on(2, config, "name=exact", "train.exact=true", layout)


def test_a_handler_may_assign_a_weight_under_zero_and_is_told_where_that_is_lost(fit_on, capsys):
    def halve(run):
        run.task.blocks[1].linear.weight.data = run.task.blocks[1].linear.weight.data / 2

    callbacks = [runner.on("after_step", halve)]
    for stop in (4, 99):
        fit_on(2, toys.language(name="two"), "train.strategy=zero2", callbacks=[*callbacks, toys.interrupt_at(stop)])
    expected, _ = toys.plain_language(after_step=lambda task: task.blocks[1].linear.weight.data.div_(2))
    assert_close(weights("runs/two"), expected.state_dict())
    assert "warning" not in capsys.readouterr().out
    fit_on(2, toys.language(name="lost"), "train.strategy=zero3", callbacks=callbacks)
    assert capsys.readouterr().out.count("only a gathered copy of the parameter blocks.1.linear.weight") == 1


def test_a_layer_that_casts_itself_to_fp32_trains_under_fsdp_in_bf16(fit_on):
    """The router of a Switch Transformer does."""

    class Routed(toys.Block):
        def __init__(self):
            super().__init__(7, 0.0)
            self.router = nn.Linear(7, 1)

        def forward(self, x):
            return super().forward(x) * self.router.float()(x).sigmoid()

    torch.manual_seed(0)
    task = toys.Language()
    task.blocks[1] = Routed()
    config = toys.language(optimizer={"name": "SGD", "lr": 0.1})
    del config["task"]
    for strategy in ("ddp", "fsdp"):
        fit_on(2, config, f"name={strategy}", f"train.strategy={strategy}", "train.precision=bf16", task=task)
    assert_close(weights("runs/fsdp"), weights("runs/ddp"))


class Taught(toys.Language):
    """Its frozen layer follows a trained one, as MoCo's teacher does."""

    def forward(self, batch):
        self.frozen.weight.data.lerp_(self.blocks[0].linear.weight.data, 0.1)
        return super().forward(batch)


def test_a_teacher_that_forward_calls_update_is_pointed_out(fit_on, capsys):
    config = toys.language(task={"_target_": f"{__name__}.Taught"})
    fit_on(2, config)
    assert capsys.readouterr().out.count("Forward calls change the frozen parameter frozen.weight") == 1
    with pytest.raises(runner.InputError, match=r"changed the parameter frozen\.weight"):
        runner.fit(config, overrides=["name=exact", "train.exact=true"])


class Annealed(runner.tasks.Supervised):
    def __init__(self):
        super().__init__(toys.net())
        self.calls, self.step, self.last = 0, 0, 0.0

    def before_step(self, run):
        self.step = run.step

    def predict(self, x):
        self.last = x.sum().item()
        self.calls += type(self) is not Steady
        return self.model(x)


class Steady(Annealed):
    pass


@pytest.mark.parametrize(("task", "warnings"), [(Annealed, 1), (Steady, 0)])
def test_a_counter_that_no_checkpoint_holds_is_pointed_out(capsys, task, warnings):
    runner.fit(toys.noisy(), task=task(), debug=True)
    printed = capsys.readouterr().err
    assert printed.count("warning") == printed.count("count up the task's calls") == warnings
