"""Forward calls that change the task's state."""

import pytest
import torch
from torch import nn

import runner
from tests.support import plain, toys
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
def test_where_it_is_allowed_that_a_forward_call_sets_a_parameter_the_replicas_stay_equal(on, strategy):
    def fit(name, stop=99):
        torch.manual_seed(0)
        task = runner.tasks.Supervised(nn.Sequential(ActNorm(), nn.Linear(5, 3)))
        overrides = [f"train.strategy={strategy}", "train.allow_stateful_forward=true"]
        runner.fit(toys.noisy(name=name), overrides=overrides, task=task, callbacks=[toys.interrupt_at(stop)])
        return task.model[0].shift.tolist()

    first, second = on(2, lambda: fit("unbroken"))
    assert first == second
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
def test_a_constraint_that_binds_later_is_kept_or_refused(fit_on, strategy):
    config, layout = constrained(limit=0.2, binds_from=5), f"train.strategy={strategy}"
    if strategy == "zero2":
        fit_on(2, config, "name=two", layout)
        runner.fit(config, overrides=["name=one"])
        assert_close(weights("runs/two"), weights("runs/one"))
    with pytest.raises(runner.InputError, match=r"changed the parameter blocks\.1\.linear\.weight"):
        fit_on(2, config, f"train.exact={strategy == 'zero2'}", layout)


def test_a_handler_may_assign_a_weight_under_zero2(fit_on):
    def halve(run):
        run.task.blocks[1].linear.weight.data = run.task.blocks[1].linear.weight.data / 2

    callbacks = [runner.on("after_step", halve)]
    for stop in (4, 99):
        fit_on(2, toys.language(name="two"), "train.strategy=zero2", callbacks=[*callbacks, toys.interrupt_at(stop)])
    expected, _ = toys.plain_language(after_step=lambda task: task.blocks[1].linear.weight.data.div_(2))
    assert_close(weights("runs/two"), expected.state_dict())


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


class Changing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.student, self.teacher = kind, nn.Linear(8, 1), nn.Linear(8, 1).requires_grad_(False)
        self.calls, self.temperature, self.mean, self.last, self.table = 0, 1.0, None, None, torch.zeros(0, 1)
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("steps", torch.zeros(()))
        if kind == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.student)

    def forward(self, batch):
        x, y = batch
        with torch.no_grad():
            self.change(x, y)
        warm_up = 0.5 if self.kind == "calls" and self.calls > 5 else 1
        shift = self.teacher(x) + self.steps / 9 + (0 if self.mean is None else self.mean)
        return warm_up * (self.student(x - self.centre) - shift - self.temperature * y).square().mean()

    def change(self, x, y):
        match self.kind:
            case "centre":
                self.centre.lerp_(x.mean(0), 0.5)
            case "student.bias" if not self.calls:
                self.student.bias.copy_(y.mean())
            case "mean" if self.mean is None:
                self.mean = y.mean()
            case "teacher.weight":
                self.teacher.weight.data = self.teacher.weight.lerp(self.student.weight, 0.1)
            case "temperature":
                self.temperature *= 0.9
            case "steps":
                self.steps += 1
            case "harmless":
                self.last, self.table = y.sum().item(), torch.zeros(max(len(x), len(self.table)), 1)
        self.calls += self.kind in ("calls", "student.bias", "harmless")


FROM_THE_SAMPLES = ["centre", "student.bias", "mean"]
ONCE_IN_EACH_CALL = ["teacher.weight", "temperature", "steps", "calls"]


@pytest.mark.parametrize(
    ("kind", "size"),
    [*((kind, None) for kind in FROM_THE_SAMPLES), *((kind, 4) for kind in FROM_THE_SAMPLES + ONCE_IN_EACH_CALL)],
)
def test_state_that_would_follow_the_process_count_is_refused_by_name(fit_on, kind, size):
    config = plain.config(data={"micro_batch_size": size})
    with pytest.raises(runner.InputError, match=f"change the task's {kind}.*allow_stateful_forward|not a mean over"):
        fit_on(2, config, task=Changing(kind), train=plain.DATA)


@pytest.mark.parametrize("kind", [*ONCE_IN_EACH_CALL, "spectral norm"])
def test_what_happens_once_in_a_step_gives_the_plain_loops_weights_also_with_an_idle_process(on, kind):
    data = torch.utils.data.Subset(plain.DATA, range(19))  # an epoch's last batch is one micro-batch

    def fit(stop):
        runner.fit(plain.config(), task=plain.seeded(Changing, kind), train=data, callbacks=[toys.interrupt_at(stop)])

    on(2, lambda: (fit(3), fit(None)))
    assert_close(weights("runs/run"), plain.loop(plain.seeded(Changing, kind), data=data))


def test_it_is_refused_when_a_resume_on_fewer_processes_would_do_it_twice(fit_on):
    fit_on(2, plain.config(), task=Changing("temperature"), train=plain.DATA, callbacks=[toys.interrupt_at(2)])
    with pytest.raises(runner.InputError, match="change the task's temperature"):
        runner.fit(plain.config(), task=Changing("temperature"), train=plain.DATA)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_what_the_loss_does_not_depend_on_is_let_through(fit_on, capsys, strategy):
    config = plain.config(data={"micro_batch_size": 3}, train={"strategy": strategy})
    fit_on(2, config, task=plain.seeded(Changing, "harmless"), train=plain.DATA)
    assert_close(weights("runs/run"), plain.loop(plain.seeded(Changing, "harmless")))
    assert "warning" not in capsys.readouterr().out


class Centring(plain.Line):
    def __init__(self, is_buffer):
        super().__init__()
        if is_buffer:
            self.register_buffer("centre", torch.zeros(8))
        else:
            self.centre = torch.zeros(8)

    def forward(self, batch):
        self.seen = batch[0].mean(0)
        return super().forward((batch[0] - self.centre, batch[1]))

    def after_step(self, run):
        self.centre.lerp_(self.seen, 0.5)


@pytest.mark.parametrize("is_buffer", [True, False])
def test_so_is_state_that_a_handler_makes_from_its_own_processs_samples(fit_on, is_buffer):
    with pytest.raises(runner.InputError, match=r"the task's (centre|seen).*global_loss"):
        fit_on(2, plain.config(), task=Centring(is_buffer), train=plain.DATA)


def test_a_collective_that_an_idle_process_would_not_join_is_refused(pools):
    class Pooling(plain.Line):
        def forward(self, batch):
            torch.distributed.all_reduce(torch.ones(1))
            return super().forward(batch)

    with pytest.raises(runner.InputError, match="calls all_reduce in a forward call, which a process with fewer"):
        pools.fit(2, plain.config(data={"micro_batch_size": 8}), task=Pooling(), train=plain.DATA)
