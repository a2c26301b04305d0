"""The processes compare what they read. Another order is refused before an update, and other noise is warned of."""

import os
import random

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset, Subset

import runner
from tests.support import toys
from tests.support.runs import lines

ROWS = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.randint(3, (48,), generator=torch.Generator().manual_seed(1))


def rank():
    return int(os.environ["RANK"])


class Stream(IterableDataset):
    def __init__(self, order=lambda epoch: range(48), noise=0.0, labels=LABELS):
        self.order, self.noise, self.labels, self.epoch = order, noise, labels, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        own = torch.Generator().manual_seed(rank())
        for index in self.order(self.epoch):
            yield ROWS[index] + self.noise * torch.randn(5, generator=own), self.labels[index]


class Batches:
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(DataLoader(self.stream, 8))


def own_part(epoch):
    return range(rank(), 48, 2)


def shuffled(epoch):
    return random.Random(rank()).sample(range(48), 48)


def table():
    return datasets.Dataset.from_dict({"x": range(48)}).to_iterable_dataset(num_shards=4)


def refusal_and_steps(on, objects, **data):
    def fit():
        steps = []
        config = toys.bare(data=data, train={"epochs": 2}, schedule={"name": "constant"})
        count = runner.on("after_step", lambda run: steps.append(run.step))
        with pytest.raises(runner.InputError) as refusal:
            runner.fit(config, task=toys.supervised(), callbacks=[count], **objects())
        return str(refusal.value), len(steps)

    (outcome,) = set(on(2, fit))
    return outcome


@pytest.mark.parametrize(
    ("train", "message", "steps"),
    [
        (lambda: Stream(own_part), "gives other samples", 0),
        (lambda: Stream(own_part, labels=LABELS * 0), "gives other samples", 0),
        (lambda: Stream(shuffled, noise=0.1), "gives other samples", 0),
        (lambda: Stream(lambda epoch: shuffled(epoch) if epoch else range(48)), "gives other samples", 6),
        (lambda: Stream(lambda epoch: range(48 - 8 * rank())), "on rank 1 it ends after item 40", 4),
        (lambda: Stream(lambda epoch: range(48 * rank())), "on rank 0 it has no more samples", 0),
        (lambda: DataLoader(toys.points(48), 8, sampler=own_part(0)), "gives other samples", 0),
        (lambda: Subset(toys.points(47), range(rank(), 47, 2)), "24 on rank 0, and 23 on rank 1", 0),
        (lambda: split_dataset_by_node(table(), rank(), 2), "Remove split_dataset_by_node", 0),
    ],
)
def test_data_that_differs_is_refused_before_a_wrong_update(on, train, message, steps):
    refusal, made = refusal_and_steps(on, lambda: {"train": train()}, batch_size=8)
    assert refusal.startswith("data.train") and message in refusal
    assert made == steps


def test_an_unseeded_shuffle_is_named(on):
    def objects():
        return {"train": table().shuffle(buffer_size=9), "collate": lambda rows: (ROWS[:4], LABELS[:4])}

    refusal, steps = refusal_and_steps(on, objects, batch_size=8)
    assert ".shuffle(seed=0)" in refusal and steps == 0


def test_validation_ready_made_batches_and_workers_are_compared_too(on):
    def objects():
        return {"train": Batches(Stream()), "val": Batches(Stream(shuffled))}

    refusal, steps = refusal_and_steps(on, objects, workers=1)
    assert refusal.startswith("data.val gives other samples") and steps == 6


@pytest.mark.parametrize(
    ("train", "data"),
    [
        (Stream(noise=5.0), {"batch_size": 8}),
        (Stream(noise=0.05, labels=LABELS * 0), {"batch_size": 8}),
        (Batches(Stream(noise=5.0)), {}),
    ],
)
def test_other_noise_in_the_same_order_gets_one_warning(fit_on, capsys, train, data):
    config = toys.bare(data=data, train={"epochs": 2}, schedule={"name": "constant"})
    assert len(lines(fit_on(2, config, task=toys.supervised(), train=train).run_dir)) == 12
    assert capsys.readouterr().out.count("but sample[0] differs") == 1
