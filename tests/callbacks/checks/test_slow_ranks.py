"""Naming a slow rank."""

import os
import socket
import time

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import history


class Sluggish(torch.utils.data.Dataset):
    def __init__(self, slow):
        self.data, self.slow = toys.points(200), slow

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(0.025 * (self.slow and os.environ["RANK"] == "1"))
        return self.data[index]


@pytest.mark.parametrize("cause", ["waits for data", "computes slowly", None])
def test_a_slow_rank_is_named(on, cause):
    def train():
        task, slowed = toys.supervised(), cause == "computes slowly" and os.environ["RANK"] == "1"
        task.register_forward_hook(lambda *_: time.sleep(0.15 if slowed else 0.05))
        config = toys.bare(data={"batch_size": 8}, train={"steps": 16}, guard={"slow_rank_steps": 4})
        runner.fit(config, task=task, train=Sluggish(cause == "waits for data"))

    on(2, train)
    named = [(each["rank"], each["host"], each["cause"]) for each in history("runs/run", "slow_rank")]
    assert named == [(1, socket.gethostname(), cause)] * bool(cause)
