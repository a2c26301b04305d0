"""Updates that a task replaces, that are skipped, and what a step costs in collectives and host reads."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Subset, TensorDataset

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, history, lines, saved_steps, summary, weights


class Adversarial(runner.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))

    def critic_loss(self, batch):
        real, fake = functional.softplus(-self.critic(batch[0])).mean(), self.critic(self.generator(batch[0].cos()))
        return {"loss": real + functional.softplus(fake).mean(), "real": real}

    def generator_loss(self, batch):
        return functional.softplus(-self.critic(self.generator(batch[0].cos()))).mean()

    def update(self, step):
        step.minimize(self.critic_loss, "critic")
        step.minimize(self.generator_loss, "generator")


GAN = toys.bare(
    data={"batch_size": 8, "micro_batch_size": 3, "shuffle": False},
    train={"epochs": 2, "clip_grad_norm": 0.3},
    optimizers={
        name: {"name": "Adam", "lr": lr, "params": name} for name, lr in [("critic", 0.02), ("generator", 0.01)]
    },
    schedule={"name": "constant"},
)


def test_alternating_updates_match_plain_torch(fit_on):
    task, logged = Adversarial(), []
    parts = [
        (task.critic, lambda batch: task.critic_loss(batch)["loss"], 0.02),
        (task.generator, task.generator_loss, 0.01),
    ]
    optimizers = [torch.optim.Adam(module.parameters(), lr) for module, _, lr in parts]
    for batch in [*torch.utils.data.DataLoader(toys.points(17), 8)] * 2:
        for (module, loss_of, _), optimizer in zip(parts, optimizers, strict=True):
            task.zero_grad()
            (loss := loss_of(batch)).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.3)
            optimizer.step()
        logged.append(loss.item())

    for processes in (1, 2):
        result = fit_on(processes, GAN, f"name=on{processes}", task=Adversarial(), train=toys.points(17))
        assert_close(weights(result.run_dir), task.state_dict())
        assert curve(result.run_dir, "train/generator/loss") == pytest.approx(logged, rel=1e-5)
    assert {"train/critic/real", "train/loss", "train/generator/lr"} <= result.metrics.keys()
    for stop in (2, 99):
        fit_on(2, GAN, task=Adversarial(), train=toys.points(17), callbacks=[toys.interrupt_at(stop)])
    assert_same_run("runs/run", "runs/on2")
    half = fit_on(2, GAN, "name=half", "train.precision=fp16", task=Adversarial(), train=toys.points(17))
    assert 0 < abs(half.last_loss - result.last_loss) < 0.1


@pytest.mark.parametrize("strategy", ["zero1", "fsdp"])
def test_sharded_strategies_refuse_an_own_update(fit_on, strategy):
    with pytest.raises(runner.InputError, match="the task has an update of its own"):
        fit_on(2, GAN, f"train.strategy={strategy}", task=Adversarial(), train=toys.points(17))


class Distil(runner.Task):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = toys.net(0.5, batchnorm=True).requires_grad_(False), toys.net(0.5)

    def forward(self, batch):
        assert not self.teacher.training and self.student.training == self.training
        return functional.mse_loss(self.student(batch[0]), self.teacher(batch[0]))


def test_a_frozen_teacher_stays_in_eval_mode_and_out_of_the_optimizer():
    task = Distil()
    before, optimizer = copy.deepcopy(task.teacher.state_dict()), torch.optim.AdamW(task.parameters())
    config = toys.bare(data={"batch_size": 8}, train={"epochs": 2})
    runner.fit(config, task=task, train=toys.points(16), val=toys.points(4), optimizer=optimizer)
    assert_close(task.teacher.state_dict(), before, 0)
    assert len(optimizer.param_groups[0]["params"]) == 4
    thaw = runner.on("after_step", lambda run: run.task.teacher.requires_grad_(True))
    with pytest.raises(runner.InputError, match=r"teacher.0.weight was unfrozen"):
        runner.fit(config | {"name": "thawed"}, task=task, train=toys.points(16), callbacks=[thaw])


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


class Operations(TorchDispatchMode, runner.Callback):
    """Counts collectives and reads of a tensor's value, from the end of step 2 to the end of step 7."""

    def __init__(self):
        super().__init__()
        self.counts, self._tolist = Counter(), torch.Tensor.tolist

    def after_step(self, run):
        if run.step == 2:
            torch.Tensor.tolist = lambda tensor: self.counts.update(["read"]) or self._tolist(tensor)
            self.__enter__()
        elif run.step == 7:
            self.__exit__(None, None, None)
            del torch.Tensor.tolist

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.counts["small" if args[0][0].numel() < 10 else "gradients"] += 1
        elif function.overloadpacket in (
            torch.ops.aten._local_scalar_dense,
            torch.ops.aten.nonzero,
            torch.ops.aten.equal,
        ):
            self.counts["read"] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("overrides", "reads"),
    [
        (["data.micro_batch_size=8"], 0),
        (["data.micro_batch_size=2", "train.precision=bf16"], 0),
        (["train.precision=fp16", "guard.spike_factor=10"], 0),
        (["optimizer={name: SGD, fused: false}"], 5),
    ],
)
def test_collectives_and_host_reads_between_log_lines(on, overrides, reads):
    def count():
        config = toys.bare(data={"batch_size": 16}, train={"steps": 9, "clip_grad_norm": 1}, log={"every_steps": 10})
        runner.fit(
            config,
            overrides=overrides,
            task=toys.supervised(),
            train=toys.points(400),
            callbacks=[operations := Operations()],
        )
        return operations.counts

    assert on(2, count) == [Counter(gradients=5, small=5, read=reads)] * 2


def test_a_line_holds_the_means_since_the_last():
    _, steps = toys.plain_language()
    logged = [
        line
        for line in lines(runner.fit(toys.language(), overrides=["log.every_steps=5"]).run_dir)
        if "train/loss" in line
    ]
    assert [(line["step"], line["epoch"]) for line in logged] == [(5, 1), (10, 3), (12, 3)]
    for line, window in zip(logged, (steps[:5], steps[5:10], steps[10:]), strict=True):
        losses, rates, _ = zip(*window, strict=True)
        assert (line["train/loss"], line["train/lr"]) == pytest.approx((sum(losses) / len(losses), rates[-1]), rel=1e-5)


def test_compile_is_applied_once(monkeypatch):
    graphs, real, modes = [], torch.compile, []

    def counting(function, mode):
        modes.append(mode)
        return real(function, backend=lambda graph, inputs: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", counting)
    config = toys.bare(data={"batch_size": 8, "micro_batch_size": 4}, train={"epochs": 3})
    compiled = runner.fit(
        config,
        overrides=["train.compile=reduce-overhead"],
        task=toys.supervised(),
        train=toys.points(16),
        val=toys.points(5),
    )
    assert (modes, len(graphs)) == (["reduce-overhead"], 1)
    plain = runner.fit(config | {"name": "plain"}, task=toys.supervised(), train=toys.points(16))
    assert_close(weights(compiled.run_dir), weights(plain.run_dir))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda y: None, "returned None as its loss"),
        (lambda y: y, r"a loss of shape \(4, 3\)"),
        (lambda y: {"mse": y.mean()}, r"keys \['mse'\], and no loss"),
        (lambda y: y.mean().item(), "returned a float as its loss"),
        (lambda y: y.mean().detach(), "does not depend on a trainable parameter"),
    ],
)
def test_a_task_without_a_scalar_loss_is_refused(output, message, tmp_path):
    class Wrong(nn.Linear):
        def forward(self, batch):
            return output(super().forward(batch[0]))

    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.bare(data={"batch_size": 4}, train={"steps": 1}), task=Wrong(5, 3), train=toys.points(4))
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_says_what_to_change():
    greedy = runner.on("before_step", lambda run: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"(?s)micro_batch_size.*activation_checkpointing.*strategy.*resumes"):
        runner.fit(toys.noisy(), callbacks=[greedy])


def test_a_part_that_no_optimizer_holds_counts_as_frozen():
    task = Distil().requires_grad_(True)
    optimizer = torch.optim.SGD(task.student.parameters())
    runner.fit(
        toys.bare(data={"batch_size": 8}, train={"steps": 2}), task=task, train=toys.points(16), optimizer=optimizer
    )
    assert task.teacher[1].num_batches_tracked == 0 and task.teacher[0].weight.requires_grad
