"""What a handler does to a sharded weight holds, or is refused. So do weights that are tied through `data`."""

import pytest
import torch
from torch import nn

import runner
from tests.support import plain, toys
from tests.support.runs import assert_close, weights

MASK = torch.rand(9, 9, generator=torch.Generator().manual_seed(0)) < 0.5


def assign(weight, value):
    weight.data = value


CHANGES = {
    "clamp_": lambda weight: weight.data.clamp_(-0.1, 0.1),
    "assigned": lambda weight: assign(weight, weight.data.clamp(-0.1, 0.1)),
    "assigned a plain tensor": lambda weight: assign(weight, MASK.float()),
    "masked": lambda weight: weight.data.mul_(MASK),
    "a row": lambda weight: weight.data[7].zero_(),
    "a row and then all": lambda weight: (weight.data.__setitem__(2, 1.0), weight.data.mul_(0.5)),
    "normalised": lambda weight: assign(weight, nn.functional.normalize(weight.data, dim=0)),
}


class Net(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.change, self.layers = change, nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 9), nn.Linear(9, 1))

    def forward(self, batch):
        return (self.layers(batch[0]) - batch[1]).square().mean()

    def after_step(self, run):
        if self.change:
            CHANGES[self.change](self.layers[1].weight)


@pytest.mark.parametrize("change", CHANGES)
def test_a_handlers_change_holds_under_fsdp(fit_on, change):
    task = plain.seeded(Net, change)
    result = fit_on(2, plain.config(4, train={"strategy": "fsdp"}), task=task, train=plain.DATA)
    assert_close(weights(result.run_dir), plain.loop(task, 4, after_step=task.after_step))


def test_under_zero3_it_is_refused_and_the_line_mends_it(fit_on):
    def gathered(run):
        import deepspeed

        weight = run.task.layers[1].weight
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            CHANGES["clamp_"](weight)

    config = plain.config(4, train={"strategy": "zero3"})
    for change in ("clamp_", "assigned"):
        with pytest.raises(runner.InputError, match=r"A handler uses the weight layers.1.weight.*GatheredParameters"):
            fit_on(2, config, task=Net(change), train=plain.DATA)
    result = fit_on(2, config, task=plain.seeded(Net), train=plain.DATA, callbacks=[runner.on("after_step", gathered)])
    task = plain.seeded(Net, "clamp_")
    assert_close(weights(result.run_dir), plain.loop(task, 4, after_step=task.after_step))


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self[2].weight.data = self[0].weight.data

    def forward(self, batch):
        return (super().forward(batch[0]) - batch[1]).square().mean()


def test_weights_that_are_tied_through_data_stay_so_under_fsdp_and_are_refused_under_zero(on):
    def fit(strategy, stop=None):
        config = plain.config(train={"strategy": strategy})
        runner.fit(config, task=plain.seeded(Tied), train=plain.DATA, callbacks=[toys.interrupt_at(stop)])

    with pytest.raises(runner.InputError, match=r"0.weight and 2.weight are two parameters in the same memory"):
        on(2, lambda: fit("zero2"))
    on(2, lambda: (fit("fsdp", stop=3), fit("ddp", stop=5), fit("fsdp")))
    assert_close(weights("runs/run"), plain.loop(plain.seeded(Tied)))
