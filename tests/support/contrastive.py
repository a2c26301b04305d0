"""A task whose loss needs the whole batch."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import runner
from tests.support import toys


class Clip(runner.Task):
    def __init__(self, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        noise = [nn.BatchNorm1d(6), nn.Dropout(0.3)] * noisy
        self.left = nn.Sequential(nn.Linear(5, 6, bias=False), *noise, toys.Block(6, 0), toys.Block(6, 0))
        self.right, self.head, self.scale = nn.Linear(3, 6), nn.Linear(6, 6), nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return {"left": self.left(batch[0]), "right": self.right(batch[1]), "is_odd": batch[2] % 2 == 1}

    def global_loss(self, outputs):
        logits = self.scale * self.head(outputs["left"]) @ outputs["right"].T
        # The weights tell a wrong order of the rows.
        rows = torch.arange(len(logits), device=logits.device)
        losses = functional.cross_entropy(logits, rows, reduction="none") * (1 + rows / 10 + outputs["is_odd"])
        return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == rows).float().mean()}


def pairs(count=23):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x[:, :5], x[:, 3:6] + 0.1 * x[:, 5:], torch.arange(count))


def config(micro_batch_size=3, noisy=False, **train):
    data = {"train": {"_target_": f"{__name__}.pairs"}, "val": {"_target_": f"{__name__}.pairs", "count": 13}}
    return toys.bare(
        task={"_target_": f"{__name__}.Clip", "noisy": noisy},
        data=data | {"batch_size": 10, "micro_batch_size": micro_batch_size, "shuffle": False},
        train={"epochs": 2, **train},
        optimizer={"name": "SGD", "lr": 0.1},
        schedule={"name": "constant"},
    )
