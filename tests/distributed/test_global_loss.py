"""A loss over the whole batch gives plain torch's gradient on any layout."""

from types import SimpleNamespace

import pytest
import torch

import runner
from runner.setup.check import load_checked
from runner.tools.preflight import Preflight
from tests.support import plain, toys
from tests.support.contrastive import Clip, config, pairs
from tests.support.exact import assert_same_bits, through
from tests.support.runs import assert_close, curve, weights


@pytest.mark.parametrize(
    ("processes", "strategy", "micro_batch_size"), [(1, "ddp", 10), (2, "ddp", 3), (3, "fsdp", 4), (2, "zero2", 3)]
)
def test_the_updates_and_the_validation_are_plain_torchs(fit_on, processes, strategy, micro_batch_size):
    result = fit_on(processes, config(micro_batch_size, strategy=strategy))
    task, losses = Clip(), []
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    for batch in [*torch.utils.data.DataLoader(pairs(), 10)] * 2:
        optimizer.zero_grad()
        losses.append(task.global_loss(task(batch))["loss"])
        losses[-1].backward()
        optimizer.step()
    assert_close(weights(result.run_dir), task.state_dict())
    assert curve(result.run_dir) == pytest.approx([each.item() for each in losses], abs=1e-5)
    held_out = [
        len(each[0]) * task.global_loss(task(each))["loss"] for each in torch.utils.data.DataLoader(pairs(13), 10)
    ]
    assert result.metrics["val/loss"] == pytest.approx(sum(held_out).item() / 13, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_same_bits_on_any_layout(on, precision):
    settings = config(noisy=True, exact=True, precision=precision)
    moved = through(on, "moved", settings, [(2, "ddp"), (3, "fsdp"), (2, "zero1")])
    assert_same_bits(moved, through(on, "alone", settings, [(1, "ddp")]))


def test_dropout_and_batchnorm_see_each_micro_batch_as_if_once():
    task, seen = Clip(noisy=True), {True: [], False: []}
    task.left.register_forward_hook(lambda _, __, output: seen[torch.is_grad_enabled()].append(output.detach()))
    settings = config(noisy=True, epochs=1)
    del settings["data"]["val"]
    runner.fit(settings, task=task)
    assert len(seen[True]) == task.left[1].num_batches_tracked == 9
    assert torch.equal(torch.cat(seen[False]), torch.cat(seen[True]))


def test_other_uses_of_the_name_leave_the_global_loss_in_force():
    class WithOption(Clip):
        options = SimpleNamespace(global_loss="contrastive")

        def forward(self, batch):
            assert self.options.global_loss == "contrastive"
            return super().forward(batch)

    class Reporting(Clip):
        def after_step(self, run):
            self.reported = self.global_loss(self(pairs(4).tensors))["loss"].item()

    def trained(kind, micro_batch_size):
        return weights(runner.fit(config(micro_batch_size) | {"name": kind.__name__}, task=kind()).run_dir)

    expected = trained(Clip, 10)
    assert_close(trained(WithOption, 3), expected)
    assert_close(trained(Reporting, 3), expected)


class WithHelper(runner.Task):
    """Its outputs pass for rows, and its helper would take them, so the loss could be counted twice unseen."""

    def __init__(self, calls_in_training=True):
        super().__init__()
        self.model = torch.nn.Linear(5, 1)
        self.calls_in_training = calls_in_training

    def forward(self, batch):
        terms = {"size": self.model(batch[0]).square().mean(0)}
        if self.training and not self.calls_in_training:
            return terms
        return terms | {"loss": self.global_loss(terms)}

    def global_loss(self, terms):
        return sum(terms.values())


@pytest.mark.parametrize("where", ["training", "validation", "ready-made validation"])
def test_a_forward_that_calls_global_loss_is_told_to_rename_it(where):
    task = WithHelper(calls_in_training=where == "training")
    val = {"training": {}, "validation": pairs(10), "ready-made validation": [pairs(10).tensors]}[where]
    with pytest.raises(runner.InputError, match=r"forward calls its global_loss.*rename it"):
        runner.fit(config(10), task=task, val=val)
    assert "global_loss" not in vars(task)


def test_an_update_beside_a_helper_of_that_name_is_told_to_rename_it():
    class Updating(WithHelper):
        def update(self, step):
            step.minimize(self)

    with pytest.raises(runner.InputError, match="rename it"):
        runner.fit(config(), task=Updating())


def test_what_cannot_work_is_refused():
    class Scalar(Clip):
        def forward(self, batch):
            return super().forward(batch) | {"scale": self.scale.exp()}

    with pytest.raises(runner.InputError, match="output scale has no rows"):
        runner.fit(config(), task=Scalar())
    found = Preflight(print).check(load_checked(config(strategy="zero3")))
    assert [message for _, message in found if "global_loss cannot use zero3" in message]


class Bank(runner.Task):
    """Its loss fills a memory bank, and `forward` counts, moves a teacher and reads what the loss has changed."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4).requires_grad_(False)
        self.scale, self.position, self.calls = torch.nn.Parameter(torch.ones(())), 0, 0
        self.register_buffer("bank", torch.zeros(32, 4))

    def forward(self, batch):
        if self.moves_teacher:
            self.calls += 1
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1 * self.calls)
        query = self.student(batch[0]) * (1 + self.position / 99) - self.bank.mean(0)
        return {"query": query, "key": self.teacher(batch[0].flip(1))}

    def global_loss(self, outputs):
        count = len(outputs["key"])
        logits = self.scale * outputs["query"] @ torch.cat([outputs["key"], self.bank]).T
        self.bank[self.position : self.position + count] = outputs["key"].detach()
        self.position = (self.position + 8) % 32
        return torch.nn.functional.cross_entropy(logits, torch.arange(count))


@pytest.mark.parametrize(("processes", "strategy", "size"), [(1, "ddp", None), (1, "ddp", 3), (2, "fsdp", 3)])
def test_it_runs_once_in_a_step(fit_on, processes, strategy, size):
    task = plain.seeded(Bank)
    task.moves_teacher = size is None
    config = plain.config(data={"micro_batch_size": size}, train={"strategy": strategy})
    for stop in (3, None):
        fit_on(processes, config, task=task, train=plain.DATA, callbacks=[toys.interrupt_at(stop)])
    task.register_forward_hook(lambda task, _, outputs: task.global_loss(outputs))
    assert_close(weights("runs/run"), plain.loop(task))
