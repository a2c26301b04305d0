"""From indices to what the task is called with."""

import collections
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, default_collate

from runner.data.batch import BatchSplitter
from runner.data.fetch import GatherFetcher, fetcher_for
from runner.data.nested import map_leaves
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
