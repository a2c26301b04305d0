"""`train.freeze` and layer-wise rates."""

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.exact import assert_same_bits, through
from tests.support.runs import assert_close, weights

FREEZE = [{"params": ["model.0", "model.1"], "until_epoch": 1}, {"params": "4.bias", "until_step": 6}]


def config(**train):
    settings = toys.noisy(optimizer={"name": "AdamW", "lr": 0.02}, schedule={"name": "constant"})
    settings["train"] |= {"freeze": FREEZE, "clip_grad_norm": None, **train}
    return settings


@pytest.mark.parametrize("strategies", ["ddp ddp ddp ddp", "zero3 zero2 ddp zero3", "fsdp zero2 zero2 fsdp"])
def test_parts_join_when_their_time_has_come_also_across_resumes(fit_on, strategies):
    data, settings = toys.points(64), config()
    settings["data"] |= {"shuffle": False, "micro_batch_size": 16}
    for stop, strategy in zip((2, 4, 5, 99), strategies.split(), strict=True):
        settings["train"]["strategy"] = strategy
        result = fit_on(
            2, settings, task=toys.supervised(batchnorm=True), train=data, callbacks=[toys.interrupt_at(stop)]
        )
    task = toys.supervised(batchnorm=True)
    optimizer = torch.optim.AdamW(task.parameters(), lr=0.02)
    for step, batch in enumerate([*torch.utils.data.DataLoader(data, 16)] * 3):
        task.model[:2].requires_grad_(step >= 4).train(step >= 4)
        task.model[4].bias.requires_grad_(step >= 6)
        optimizer.zero_grad()
        task(batch)["loss"].backward()
        optimizer.step()
    assert_close(weights(result.run_dir), task.state_dict())
    assert task.model[1].num_batches_tracked == 8


def test_the_same_bits_on_any_layout(on):
    settings = config(exact=True, ema_decay=0.9)
    moved = through(on, "moved", settings, [(2, "zero2"), (3, "fsdp"), (2, "ddp"), (2, "fsdp")])
    assert_same_bits(moved, through(on, "alone", settings, [(1, "ddp")]))


def test_what_is_frozen_for_good_has_no_gradient_and_no_state_and_comes_back_trainable():
    task, held = toys.supervised(batchnorm=True), []
    watch = runner.on("after_step", lambda run: held.append(len(run.optimizers["main"].state)))
    runner.fit(config(freeze=[{"params": "model.0"}]), task=task, callbacks=[watch])
    assert set(held) == {4}
    assert torch.equal(task.model[0].weight, toys.supervised(batchnorm=True).model[0].weight)
    assert task.model[0].weight.requires_grad
    with pytest.raises(runner.InputError, match=r"train\.freeze: backbone matches no parameter"):
        runner.fit(config(freeze=[{"params": "backbone"}]) | {"name": "other"})


class Momentum(runner.Task):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = toys.net(batchnorm=True), toys.net(batchnorm=True).requires_grad_(False)

    def forward(self, batch):
        return (self.student(batch[0]) - self.teacher(batch[0])).square().mean()


@pytest.mark.parametrize(("freeze", "batches"), [([], 0), ([{"params": "teacher", "batchnorm": "train"}], 42)])
def test_a_teacher_can_keep_its_batchnorm_in_training_mode(fit_on, freeze, batches):
    for stop in (5, 99):
        result = fit_on(2, config(freeze=freeze), task=Momentum(), callbacks=[toys.interrupt_at(stop)])
    assert weights(result.run_dir)["teacher.1.num_batches_tracked"] == batches


def test_rates_fall_layer_by_layer():
    blocks = nn.Sequential(*(nn.Linear(5, 5) for _ in range(11)))
    task = runner.tasks.Supervised(nn.Sequential())
    for name, part in {
        "stem": nn.Linear(5, 5),
        "norm": nn.LayerNorm(5),
        "blocks": blocks,
        "head": nn.Linear(5, 3),
    }.items():
        task.model.add_module(name, part)
    layers = {"decay": 0.5, "layers": [["stem", "norm"], "blocks.*"]}
    groups, names = [], {each: name for name, each in task.model.named_parameters()}
    watch = runner.on("before_step", lambda run: groups.extend(map(dict, run.optimizers["main"].param_groups)), once=1)
    settings = config(freeze=[]) | {"optimizer": {"lr": 0.1, "no_decay": "bias", "layer_rates": layers}}
    runner.fit(settings, task=task, callbacks=[watch])
    found = {names[each]: (group["lr"], group["weight_decay"]) for group in groups for each in group["params"]}
    depths = {"head": 0, "stem": 12, "norm": 12} | {f"blocks.{number}": 11 - number for number in range(11)}
    assert found == {
        f"{part}.{key}": (0.1 * 0.5**depth, decay)
        for part, depth in depths.items()
        for key, decay in [("weight", 0.01), ("bias", 0)]
    }


def test_a_handlers_change_to_the_weights_lasts_under_zero(fit_on):
    shrink = runner.on("after_step", lambda run: run.task.model[0].weight.data.mul_(0.5))
    found = [
        fit_on(2, config(freeze=[], strategy=each) | {"name": each}, callbacks=[shrink]) for each in ("ddp", "zero2")
    ]
    assert_close(*(weights(each.run_dir) for each in found))
