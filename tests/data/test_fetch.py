"""From indices to what the task is called with."""

import collections
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from runner.data.batch import BatchSplitter
from runner.data.fetch import GatherFetcher, fetcher_for
from runner.data.nested import count_samples, map_leaves
from runner.data.samplers import IndexSampler
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive, seed_host
from tests.support import toys


class RarelyRandom(Dataset):
    def __getitem__(self, index):
        draws = {17: random.random, 23: np.random.rand, 31: lambda: torch.rand(()).item()}
        return draws.get(index, float)()


def test_seeding_only_what_is_used_gives_what_seeding_everything_gives():
    sequential = IndexSampler(name="data", seed=5, splitter=BatchSplitter(4), batch_size=4, length=40, shuffle=False)
    fetcher, expected = fetcher_for(RarelyRandom(), 5, list), []
    actual = [
        value for batch in sequential.batches(Cursor(), once=True) for value in fetcher[batch].micro_batches[0].data
    ]
    for index in range(40):
        seed_host(derive(5, Purpose.SAMPLE, 0, index))
        expected.append(RarelyRandom()[index])
    assert actual == expected
    assert len(set(actual)) == 4


def test_a_gather_gives_what_collating_gives():
    data = Subset(Subset(toys.points(20), range(3, 18)), [9, -1, 1, 4, 7])
    batch = next(
        IndexSampler(name="data", seed=0, splitter=BatchSplitter(4), batch_size=4, length=5, shuffle=True).batches(
            Cursor()
        )
    )
    expected = default_collate([data[index] for index in batch.micro_batches[0].data])
    fetcher = fetcher_for(data, 0, default_collate)
    assert isinstance(fetcher, GatherFetcher)
    torch.testing.assert_close(fetcher[batch].micro_batches[0].data, expected)


def test_nested_containers_and_objects_are_moved():
    class Graph:
        def to(self, device):
            return device

    @dataclass
    class Pair:
        left: object
        right: str

    Point = collections.namedtuple("Point", "x")
    moved = map_leaves(lambda leaf: leaf.to("meta"), {"a": [Point(torch.ones(1)), Pair(Graph(), "text")], "b": 3})
    assert moved["a"][0].x.is_meta and moved["a"][1] == Pair("meta", "text") and moved["b"] == 3


class Rows(Dataset):
    """As a `datasets` table with a transform, which gets all rows of a call together."""

    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        return self.transform([index])[0]

    def __getitems__(self, indices):
        return self.transform(indices)


def fetched(data, micro_batch_size, collate=default_collate, **options):
    splitter, fetcher = BatchSplitter(micro_batch_size), fetcher_for(data, 5, collate, **options)
    order = IndexSampler(name="data", seed=5, splitter=splitter, batch_size=4, length=8, shuffle=False)
    return [micro.data for batch in order.batches(Cursor(), once=True) for micro in fetcher[batch].micro_batches]


@pytest.mark.parametrize(
    ("transform", "collate"),
    [
        (lambda rows: [torch.full((max(rows),), row) for row in rows], default_collate),
        (lambda rows: [torch.full((max(rows),), row + 0 * random.random()) for row in rows], default_collate),
        (lambda rows: {"rows": torch.tensor(rows)}, lambda batch: batch),
    ],
)
def test_getitems_gives_what_a_dataloader_gives(transform, collate):
    data = Subset(Rows(transform), range(1, 9))
    torch.testing.assert_close(fetched(data, 4, collate), list(DataLoader(data, 4, collate_fn=collate)))


@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_getitems_leaves_each_sample_its_draws(micro_batch_size):
    data, expected = Rows(lambda rows: [random.random() if row % 7 else 0.0 for row in rows]), []
    for index in range(8):
        seed_host(derive(5, Purpose.SAMPLE, 0, index))
        expected.append(data[index])
    assert torch.cat(fetched(data, micro_batch_size)).tolist() == expected


@dataclass
class Graphs:
    nodes: torch.Tensor

    def __len__(self):
        return 3


class Fields(Graphs):
    def __len__(self):
        return 1

    def __iter__(self):
        yield self.nodes


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        (SimpleNamespace(x=torch.ones(9), num_graphs=3, to=print), 3),
        ((SimpleNamespace(x=torch.ones(9), batch_size=3, to=print), torch.ones(9)), 3),
        (Graphs(torch.ones(9)), 3),
        (torch.nn.utils.rnn.pack_sequence([torch.ones(3)] * 3), 3),
        (Fields(torch.ones(9)), 9),
        (collections.UserDict(x=torch.ones(9)), 9),
    ],
)
def test_a_ready_made_batch_counts_as_many_samples_as_it_says(batch, count):
    assert count_samples(batch) == count
