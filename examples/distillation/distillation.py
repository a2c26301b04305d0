"""A small student learns from a frozen teacher, with both parts of its loss logged."""

import torch
from digits import mlp, split
from torch import Tensor, nn
from torch.nn import functional

import runner


def trained_teacher() -> nn.Module:
    """A stand-in for a model that you would load. It trains in about a second."""
    teacher, (images, labels) = mlp(128, dropout=0.2), split("train").tensors
    optimizer = torch.optim.AdamW(teacher.parameters(), lr=1e-2)
    for _ in range(100):
        functional.cross_entropy(teacher(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return teacher


class Distil(runner.Task):
    def __init__(self, teacher: nn.Module, model: nn.Module, temperature: float) -> None:
        super().__init__()
        self.teacher, self.model, self.temperature = teacher.requires_grad_(False), model, temperature

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = self.model(images)
        ours, theirs = ((each / self.temperature).log_softmax(1) for each in (logits, self.teacher(images)))
        soft = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        hard = functional.cross_entropy(logits, labels)
        return {"loss": soft + hard, "soft": soft, "hard": hard, "accuracy": runner.tasks.accuracy(logits, labels)}
