"""Two encoders, trained as CLIP's are, learn which lower half of a handwritten digit belongs to which upper half."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import runner


def encoder(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 32)
    )


class Halves(runner.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.upper, self.lower = encoder(width), encoder(width)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {
            "upper": functional.normalize(self.upper(batch[0])),
            "lower": functional.normalize(self.lower(batch[1])),
        }

    def global_loss(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = self.log_scale.exp() * outputs["upper"] @ outputs["lower"].T
        own = torch.arange(len(logits), device=logits.device)
        loss = (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2
        return {"loss": loss, "accuracy": (logits.argmax(1) == own).float().mean()}


def halves(split: str) -> TensorDataset:
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    return TensorDataset(*(images[:256] if split == "val" else images[256:]).chunk(2, dim=1))
