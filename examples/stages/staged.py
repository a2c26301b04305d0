"""A pretrained ResNet with a new head, on handwritten digits."""

import torch
import transformers
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

SPLITS = {"train": slice(0, 640), "val": slice(640, 840), "unlabelled": slice(840, 1040)}


class Net(nn.Module):
    def __init__(self, backbone: str, classes: int) -> None:
        super().__init__()
        self.backbone = transformers.ResNetModel.from_pretrained(backbone)
        self.head = nn.Linear(self.backbone.config.hidden_sizes[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        enlarged = nn.functional.interpolate(images, size=64, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.backbone(enlarged).pooler_output.flatten(1))


def digits(split: str) -> TensorDataset:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[SPLITS[split]]
    images = (images[chosen].float().view(-1, 1, 8, 8) - 8) / 4
    return TensorDataset(images) if split == "unlabelled" else TensorDataset(images, labels[chosen])
