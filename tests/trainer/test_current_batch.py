"""A batch that a handler has changed is weighed as it then is."""

import pytest
import torch
from torch import nn

import runner
from tests.support import toys


class Mean(runner.Task):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(1))

    def weight(self, batch):
        return batch["tokens"].numel()

    def forward(self, batch):
        return (self.scale * batch["tokens"]).mean()


class Lengthen(runner.Callback):
    """Gives a sample whose length is n that many tokens of the value n."""

    def before_step(self, run):
        for batch in run.batch:
            batch["tokens"] = torch.full((int(batch["length"]),), float(batch["length"]))


class LengthenOnRankZero(Lengthen):
    main_only = True


@pytest.mark.parametrize(
    ("processes", "callback", "lengths", "gradient"),
    [
        (1, Lengthen, (1, 9), (1 + 81) / 10),
        (2, Lengthen, (1, 9), (1 + 81) / 10),
        (2, Lengthen, (0, 3), 3),
        (2, LengthenOnRankZero, (3, 9), (9 + 0) / 4),
    ],
)
def test_the_gradient_is_the_mean_over_the_tokens_that_the_handler_left(on, processes, callback, lengths, gradient):
    def fit():
        config = toys.bare(
            data={"batch_size": 2, "micro_batch_size": 1, "shuffle": False},
            train={"steps": 1},
            optimizer={"name": "SGD", "lr": 1.0},
            schedule={"name": "constant"},
        )
        samples = [{"tokens": torch.zeros(1), "length": length} for length in lengths]
        return -runner.fit(config, task=Mean(), train=samples, callbacks=[callback()]).task.scale.item()

    assert on(processes, fit) == pytest.approx([gradient] * processes)
