"""A task and its data. Replace both with your own."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner


class Classify(runner.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        points, labels = batch
        logits = self.model(points)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


def points(count: int, seed: int) -> TensorDataset:
    """Points in the plane, labelled by whether they lie outside the unit circle."""
    xy = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(xy, (xy.norm(dim=1) > 1).long())
