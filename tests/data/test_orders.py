"""Which samples go where: the permutation, the cut, and what is seeded."""

import collections
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import runner
from runner.data.batch import Dealer
from runner.data.computed import ComputedOrder
from runner.data.fetch import GatherFetcher, fetcher_for
from runner.data.nested import map_leaves
from runner.data.permutation import permute
from runner.progress import Cursor
from runner.seeds import Purpose, derive, mix, seed_host
from tests.support import toys


def order(length, batch_size, dealer, **options):
    return ComputedOrder(
        name="data", seed=0, dealer=dealer, batch_size=batch_size, length=length, shuffle=True, **options
    )


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(length, key):
    assert sorted(permute(np.arange(length), length, key)) == list(range(length))


def test_the_shuffle_is_even():
    counts = collections.Counter(tuple(permute(np.arange(4), 4, mix(0, key))) for key in range(1200))
    assert len(counts) == 24
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 49.7  # chi-squared at 0.001


def test_the_shuffle_and_the_seeds_never_change():
    """A resumed run depends on both. SplitMix64's first output from state 0 is a published value."""
    assert mix(0, 0) == 0xE220A8397B1DCDAF
    assert permute(np.arange(4), 10**9, derive(0, Purpose.SHUFFLE, 0)).tolist() == [
        990832227,
        844292748,
        336223067,
        560586243,
    ]


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.integers(0, 9))
def test_the_processes_together_hold_each_batch_once(length, batch_size, micro, processes, drop_last, start):
    drop_last = drop_last and length >= batch_size
    alone = order(length, batch_size, Dealer(batch_size), drop_last=drop_last)
    steps = alone.steps_left()
    expected = list(itertools.islice(alone.batches(Cursor()), start + 2 * steps))
    seen = [index for batch in expected[:steps] for index in batch.micro_batches[0].data]
    assert len(seen) == len(set(seen)) == (length - length % batch_size if drop_last else length)

    cursor = expected[start - 1].cursor if start else Cursor()
    ranks = [
        order(length, batch_size, Dealer(micro, rank, processes), drop_last=drop_last) for rank in range(processes)
    ]
    for whole, *parts in zip(expected[start:], *(each.batches(cursor) for each in ranks), strict=False):
        micros = sorted((each for part in parts for each in part.micro_batches), key=lambda each: each.index)
        sizes = [len(each.data) for each in micros]
        assert [index for each in micros for index in each.data] == list(whole.micro_batches[0].data)
        assert max(sizes) <= min(micro, min(sizes) + 1)
        assert {part.rounds for part in parts} == {max(len(part.micro_batches) for part in parts)}
        assert {(part.cursor, part.ends_pass) for part in parts} == {(whole.cursor, whole.ends_pass)}


class Counted(toys.Augmented):
    def __init__(self):
        super().__init__(21)
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        return super().__getitem__(index)


def test_each_sample_is_read_once_an_epoch_and_a_resume_reads_no_earlier_one(on):
    def reads(*callbacks):
        data, config = Counted(), toys.bare(data={"batch_size": 8, "micro_batch_size": 4}, train={"epochs": 2})
        runner.fit(config, task=toys.supervised(), train=data, callbacks=callbacks)
        return data.reads

    before = on(2, lambda: reads(toys.interrupt_at(3, "after_epoch")))
    first = before[0][:11] + before[1][:10]
    second = [index for own in on(2, reads) for index in own]
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second


class RarelyRandom(Dataset):
    def __getitem__(self, index):
        draws = {17: random.random, 23: np.random.rand, 31: lambda: torch.rand(()).item()}
        return draws.get(index, float)()


def test_seeding_only_what_is_used_gives_what_seeding_everything_gives():
    sequential = ComputedOrder(name="data", seed=5, dealer=Dealer(4), batch_size=4, length=40, shuffle=False)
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
    batch = next(order(5, 4, Dealer(4)).batches(Cursor()))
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


@pytest.mark.parametrize(
    ("data", "train", "steps"),
    [
        ({"limit_train": 2}, {"epochs": 3}, 6),
        ({"limit_train": 0.5}, {"epochs": 3}, 9),
        ({"limit_train": 1.0}, {"epochs": 1}, 6),
        ({"drop_last": True}, {"epochs": 2}, 10),
        ({}, {"epochs": 2, "steps_per_epoch": 8}, 16),
        ({}, {"epochs": 2, "steps": 7}, 7),
    ],
)
def test_the_number_of_steps_is_exact_and_known_before(data, train, steps):
    known = []
    result = runner.fit(
        toys.bare(data={"batch_size": 4, "limit_val": 0.5, "limit_test": 1, **data}, train=train),
        task=(task := toys.supervised()),
        train=toys.points(22),
        val=(val := toys.points(16, 1)),
        callbacks=[runner.on("before_run", lambda run: known.append(run.total_steps))],
    )
    assert known == [result.step] == [steps]
    assert result.metrics["val/loss"] == pytest.approx(task(val[:8])["loss"].item())


@pytest.mark.parametrize(
    ("count", "data", "message"),
    [
        (0, {"batch_size": 4}, "data.train is empty"),
        (3, {"batch_size": 4, "drop_last": True}, "fewer samples than one batch"),
        (3, {}, "data.batch_size is not set"),
    ],
)
def test_unusable_data_is_refused_and_leaves_no_folder(count, data, message, tmp_path):
    with pytest.raises(runner.InputError, match=message):
        runner.fit(
            toys.bare(data=data, train={"steps": 1}), task=toys.supervised(), train=TensorDataset(torch.ones(count))
        )
    assert not list(tmp_path.iterdir())
