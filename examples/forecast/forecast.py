"""A probabilistic forecaster on an endless stream, with a model that computes its own loss.

The data: monthly sea surface temperatures off Peru, 1950 to 2010, from NOAA, as statsmodels ships them.
"""

import random
from collections.abc import Iterator

import torch
from statsmodels.datasets import elnino
from torch import Tensor, nn
from torch.utils.data import IterableDataset

PAST, FUTURE, SEASON = 36, 6, 12
SERIES = torch.tensor(elnino.load().data.drop(columns="YEAR").to_numpy().ravel(), dtype=torch.float32)
HELD_OUT = len(SERIES) - 10 * SEASON  # the last ten years


def window(now: int) -> dict[str, Tensor]:
    return {"future": SERIES[now : now + FUTURE], "past": SERIES[now - PAST : now]}


class RandomWindows(IterableDataset[dict[str, Tensor]]):
    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        while True:
            yield window(random.randint(PAST, HELD_OUT - FUTURE))


def held_out() -> list[dict[str, Tensor]]:
    return [window(now) for now in range(HELD_OUT, len(SERIES) - FUTURE + 1)]


class Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(PAST, width), nn.GELU(), nn.Dropout(0.2), nn.Linear(width, 2 * FUTURE))

    def forward(self, past: Tensor, future: Tensor) -> dict[str, Tensor]:
        level = past.mean(1, keepdim=True)
        offset, spread = self.net(past - level).chunk(2, dim=1)
        forecast = torch.distributions.Normal(level + offset, nn.functional.softplus(spread) + 0.1)
        return {
            "loss": -forecast.log_prob(future).mean(),
            "mae": (forecast.mean - future).abs().mean(),
            "seasonal_naive_mae": (past[:, -SEASON:][:, :FUTURE] - future).abs().mean(),
        }
