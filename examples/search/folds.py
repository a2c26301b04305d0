"""The handwritten digits in five folds, and a small classifier."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import TensorDataset

FOLDS = 5


def digits(fold: int, held_out: bool) -> TensorDataset:
    """Return one fold, or all the others."""
    images, labels = load_digits(return_X_y=True)
    others, own = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(images, labels))[fold]
    rows = own if held_out else others
    return TensorDataset(torch.tensor(images[rows] / 16, dtype=torch.float32), torch.tensor(labels[rows]))


def classifier(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
