"""A tensor comes back from a checkpoint on the kind of device that it was on, wherever it was kept."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import runner
from tests.support import toys
from tests.support.runs import assert_same_run


class Keeper:
    """Has a tensor on the run's device and one on the CPU, and notes where a checkpoint puts them."""

    def __init__(self, bare):
        self.bare, self.kept, self.came_back_on = bare, None, None

    def use(self, value):
        earlier = torch.zeros_like(value) if self.kept is None else self.kept
        self.kept = earlier.lerp(value.detach(), 0.1)
        return self.kept

    def state_dict(self):
        return self.kept if self.bare else {"nested": (self.kept, torch.ones(2))}

    def load_state_dict(self, state):
        tensors = [state] if self.bare else state["nested"]
        self.kept = tensors[0]
        self.came_back_on = [tensor.device.type for tensor in tensors]


class Plain(runner.Task):
    def __init__(self, keeper=None):
        super().__init__()
        self.model, self.keeper = nn.Linear(5, 1), keeper

    def forward(self, batch):
        return self.model(batch[0]).square().mean()


def in_a_callback(keeper):
    class Average(runner.Callback):
        state_dict, load_state_dict = keeper.state_dict, keeper.load_state_dict

        def after_step(self, run):
            keeper.use(run.task.model.weight)

    return {"task": Plain(), "callbacks": [Average()]}


def in_extra_state(keeper):
    class Centred(Plain):
        def get_extra_state(self):
            return keeper.state_dict()

        def set_extra_state(self, state):
            keeper.load_state_dict(state)

        def forward(self, batch):
            return super().forward([batch[0] - keeper.use(batch[0].mean(0))])

    return {"task": Centred()}


def in_an_optimizer(keeper):
    class Smoothed(torch.optim.SGD):
        def step(self):
            if "mean" in self.state and keeper.kept is None:
                keeper.load_state_dict(self.state["mean"])
            keeper.use(self.param_groups[0]["params"][0].grad)
            self.state["mean"] = keeper.state_dict()
            super().step()

    task = Plain()
    return {"task": task, "optimizer": Smoothed(task.parameters())}


def in_a_lightning_hook(keeper):
    lightning = pytest.importorskip("lightning", reason="needs Lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(5, 1)

        def training_step(self, batch):
            return self.net(batch[0] - keeper.use(batch[0].mean(0))).square().mean()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["centre"] = keeper.state_dict()

        def on_load_checkpoint(self, checkpoint):
            keeper.load_state_dict(checkpoint["centre"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return {"task": runner.tasks.Lightning(Module())}


def fit(where, bare, *overrides, stop=None):
    torch.manual_seed(0)
    keeper = Keeper(bare)
    objects = where(keeper)
    objects["callbacks"] = [*objects.get("callbacks", []), *([toys.interrupt_at(stop)] if stop else [])]
    config = toys.bare(train={"steps": 4})
    result = runner.fit(config, overrides=overrides, train=DataLoader(toys.points(32), 8), **objects)
    return result.run_dir, keeper.came_back_on


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("where", [in_a_callback, in_extra_state, in_an_optimizer, in_a_lightning_hook])
def test_on_a_gpu_and_after_a_move_to_a_cpu(device, where, bare):
    count = 1 if bare else 2
    for name in ("resumed", "moved"):
        fit(where, bare, device, f"name={name}", stop=2)
    resumed, devices = fit(where, bare, device, "name=resumed")
    assert devices == ["cuda", "cpu"][:count]
    assert_same_run(resumed, fit(where, bare, device, "name=unbroken")[0])
    assert fit(where, bare, "name=moved")[1] == ["cpu", "cpu"][:count]
