"""Two-source separation: a model, a permutation-invariant loss and DataLoaders, handed in. The mixtures are made up."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

LENGTH = 512


class Mixtures(Dataset[tuple[Tensor, Tensor]]):
    """A low and a high tone, in random order. Training mixtures are new in each epoch, and held-out ones are not."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pitch, phase, loudness = torch.rand(3, 2, 1)
        frequency = torch.tensor([[0.15], [0.9]]) * (1 + 2 * pitch)
        sources = (0.3 + loudness) * torch.sin(frequency * torch.arange(LENGTH) + 6.28 * phase)
        return sources.sum(0) + 0.02 * torch.randn(LENGTH), sources[torch.randperm(2)]


def loader(count: int, shuffle: bool) -> DataLoader[tuple[Tensor, Tensor]]:
    return DataLoader(Mixtures(count), batch_size=32, shuffle=shuffle)


class Separator(nn.Module):
    """Learned filters, a mask for each source, and the way back to a waveform."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        self.encode = nn.Conv1d(1, filters, 32, stride=16, padding=16, bias=False)
        self.masks = nn.Sequential(nn.Conv1d(filters, 64, 3, padding=1), nn.PReLU(), nn.Conv1d(64, 2 * filters, 1))
        self.decode = nn.ConvTranspose1d(filters, 1, 32, stride=16, padding=16, bias=False)

    def forward(self, mixture: Tensor) -> Tensor:
        frames = self.encode(mixture[:, None])
        masked = self.masks(frames.abs()).sigmoid().unflatten(1, (2, -1)) * frames[:, None]
        return self.decode(masked.flatten(0, 1)).view(-1, 2, LENGTH)


def si_sdr(estimate: Tensor, sources: Tensor) -> Tensor:
    """In dB, for each mixture, under the better of the two pairings."""

    def paired(target: Tensor) -> Tensor:
        signal = (estimate * target).sum(-1, keepdim=True) / target.square().sum(-1, keepdim=True) * target
        return 10 * torch.log10(signal.square().sum(-1) / (estimate - signal).square().sum(-1) + 1e-8).mean(1)

    return torch.maximum(paired(sources), paired(sources.flip(1)))


def loss(estimate: Tensor, sources: Tensor) -> Tensor:
    return -si_sdr(estimate, sources).mean()


def improvement(estimate: Tensor, sources: Tensor) -> Tensor:
    mixture = sources.sum(1, keepdim=True).expand_as(sources)
    return (si_sdr(estimate, sources) - si_sdr(mixture, sources)).mean()
