"""A classifier, and the data that the distillation and GAN examples use too.

The data: E. Alpaydin and C. Kaynak's handwritten digits, from the UCI repository, as scikit-learn ships them.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def split(name: str) -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = {"train": order[:1200], "val": order[1200:1400], "test": order[1400:]}[name]
    return TensorDataset(torch.tensor(images / 16, dtype=torch.float32)[rows], torch.tensor(labels)[rows])


def mlp(width: int, dropout: float = 0.0, inputs: int = 64, outputs: int = 10) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.GELU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))
