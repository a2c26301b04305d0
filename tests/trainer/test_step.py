"""Updates that a task replaces, and what a step costs in collectives and host reads."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from runner.data.nested import tensors_in
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, weights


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
            self.counts["small" if next(iter(tensors_in(args))).dtype == torch.float64 else "gradients"] += 1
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

    assert on(2, count) == [Counter(gradients=5, small=10, read=reads)] * 2


def test_skipped_steps_leave_every_other_batch_and_rate_in_place():
    config = toys.language(optimizer={"name": "SGD", "lr": 0.1}, schedule={"name": "linear", "warmup": 0})
    rates = curve(runner.fit(config, overrides=["name=whole"]).run_dir, "train/lr")
    runner.fit(config, overrides=["train.skip_steps=2"], callbacks=[toys.interrupt_at(4)])
    with pytest.raises(runner.InputError, match=r"(?s)skip_steps=\[2\], and now it is \[2-4\].*lockstep rewind"):
        runner.fit(config, overrides=["train.skip_steps=[2, 3-7]"])
    result = runner.fit(config, overrides=["train.skip_steps=[5-7, 2]"])

    torch.manual_seed(0)
    task = toys.Language()
    batches = list(torch.utils.data.DataLoader(toys.Sentences(23), batch_size=11)) * 4
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True), 1):
        if step not in (2, 5, 6, 7):
            task.zero_grad()
            task(batch)["loss"].backward()
            nn.utils.clip_grad_norm_(task.parameters(), 1.0)
            torch.optim.SGD(task.parameters(), lr=rate).step()
    assert_close(weights(result.run_dir), task.state_dict())


@pytest.mark.parametrize("steps", ["0", "[5-3]", "[1.5]", "[true]", "[-4]", "[3-]"])
def test_steps_to_skip_must_be_steps(steps):
    with pytest.raises(runner.InputError, match="or a range such as 300-310"):
        runner.fit(toys.language(), overrides=[f"train.skip_steps={steps}"])
