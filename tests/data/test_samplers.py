"""Which samples of a map-style dataset go where."""

import itertools
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import runner
from runner.data.batch import BatchSplitter
from runner.data.samplers import IndexSampler
from runner.runtime.progress import Cursor
from tests.support import toys


def order(length, batch_size, splitter, **options):
    return IndexSampler(
        name="data", seed=0, splitter=splitter, batch_size=batch_size, length=length, shuffle=True, **options
    )


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.integers(0, 9))
def test_the_processes_together_hold_each_batch_once(length, batch_size, micro, processes, drop_last, start):
    drop_last = drop_last and length >= batch_size
    alone = order(length, batch_size, BatchSplitter(batch_size), drop_last=drop_last)
    steps = alone.steps_left()
    expected = list(itertools.islice(alone.batches(Cursor()), start + 2 * steps))
    seen = [index for batch in expected[:steps] for index in batch.micro_batches[0].data]
    assert len(seen) == len(set(seen)) == (length - length % batch_size if drop_last else length)

    cursor = expected[start - 1].cursor if start else Cursor()
    ranks = [
        order(length, batch_size, BatchSplitter(micro, rank, processes), drop_last=drop_last)
        for rank in range(processes)
    ]
    for whole, *parts in zip(expected[start:], *(each.batches(cursor) for each in ranks), strict=False):
        micros = sorted((each for part in parts for each in part.micro_batches), key=lambda each: each.index)
        sizes = [len(each.data) for each in micros]
        assert [index for each in micros for index in each.data] == list(whole.micro_batches[0].data)
        assert max(sizes) <= min(micro, min(sizes) + 1)
        assert {part.rounds for part in parts} == {max(len(part.micro_batches) for part in parts)}
        assert {(part.cursor, part.ends_data_epoch) for part in parts} == {(whole.cursor, whole.ends_data_epoch)}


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
        if os.environ["RANK"] == "0":  # a launch reads its first micro-batch twice, to see that it repeats
            assert data.reads[:4] == data.reads[4:8]
            del data.reads[:4]
        return data.reads

    before = on(2, lambda: reads(toys.interrupt_at(3, "after_epoch")))
    first = before[0][:11] + before[1][:10]
    second = [index for own in on(2, reads) for index in own]
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second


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
