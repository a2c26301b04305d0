"""A batch that grows repeats and loses no sample, and the run knows its length."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

import runner
from runner.tools.samples import list_samples
from tests.support import toys
from tests.support.runs import assert_same_run, summary

STAGES = [{"batch_size": 2, "until_step": 2}, {"batch_size": 4, "until_tokens": 120}]
_names = itertools.count()


class Tokens(runner.Task):
    """Each sample is its number, and weighs ten tokens."""

    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(1, 1)

    def forward(self, batch):
        return self.model(batch[:, None] / 50).square().mean()

    def weight(self, batch):
        return 10 * len(batch)


class Stream(IterableDataset):
    def __init__(self, start=0, stop=30):
        self.numbers = range(start, stop)

    def __iter__(self):
        return iter(self.numbers)


def numbers(count=30):
    return list(range(count))


def shards():
    return runner.Shards([Stream(0, 100), Stream(100, 200)])


def config(source="numbers", stages=STAGES, **train):
    data = {"train": {"_target_": f"{__name__}.{source}"}, "batch_size": 8, "micro_batch_size": 2, "shuffle": False}
    task = {"_target_": f"{__name__}.Tokens"}
    return toys.bare(name=f"run-{next(_names)}", task=task, data=data | {"batch_schedule": stages}, train=train)


def watched(config, *overrides, stop=None):
    """Each step's samples, the total that the run gave at it, and its rate."""
    steps = []

    def note(run):
        steps.append((torch.cat(run.batch).tolist(), run.total_steps, run.optimizers["main"].param_groups[0]["lr"]))

    callbacks = [runner.on("before_step", note), *([toys.interrupt_at(stop)] if stop else [])]
    runner.fit(config, overrides=overrides, callbacks=callbacks)
    return steps


@pytest.mark.parametrize(("source", "workers"), [("numbers", 0), ("numbers", 2), ("Stream", 0), ("Stream", 1)])
def test_the_sizes_follow_steps_and_tokens_through_a_resume(source, workers):
    settings = config(source, steps=8)
    steps = watched(settings, f"data.workers={workers}", stop=3) + watched(settings, f"data.workers={workers}")
    assert [len(batch) for batch, _, _ in steps] == [2, 2, 4, 4, 8, 8, 2, 8]
    assert [number for batch, _, _ in steps for number in batch] == [*range(30), *range(8)]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_lane_of_shards_goes_on_where_it_was(workers):
    steps = watched(config("shards", steps=6), f"data.workers={workers}")
    assert sorted(number for batch, _, _ in steps for number in batch) == [*range(14), *range(100, 114)]


@settings(max_examples=12)
@given(
    count=st.integers(9, 40),
    sizes=st.lists(st.integers(1, 8), min_size=1, max_size=3).map(sorted),
    lengths=st.lists(st.integers(1, 9), min_size=3, max_size=3),
    drop_last=st.booleans(),
)
def test_epochs_hold_each_sample_once_and_their_steps_are_known_from_the_start(count, sizes, lengths, drop_last):
    ends = itertools.accumulate(lengths)
    stages = [{"batch_size": size, "until_step": end} for size, end in zip(sizes, ends, strict=False)]
    steps = watched(config(stages=stages, epochs=2), f"data.train.count={count}", f"data.drop_last={drop_last}")
    assert {total for _, total, _ in steps} == {len(steps)}
    seen = [number for batch, _, _ in steps for number in batch]
    first = seen.index(0, 1)
    assert seen == [*range(first), *range(len(seen) - first)]
    assert min(first, len(seen) - first) > count - (8 if drop_last else 1)


def test_under_a_budget_of_tokens_a_decay_in_steps_counts_from_the_true_end():
    wsd = ["schedule={name: wsd, decay: 4}", "optimizer.lr=1", "data.train.count=800"]
    growing = watched(config(tokens=600), *wsd)
    assert [total for _, total, _ in growing] == [10] * 10

    changed = config(stages=[], tokens=600, allow_changes=["data.batch_size"])
    by_hand = watched(changed, *wsd, "data.batch_size=2", stop=6) + watched(changed, *wsd)
    assert [total for _, total, _ in by_hand] == [30] * 6 + [12] * 6
    for steps in (growing, by_hand):
        assert [rate for _, _, rate in steps[-5:]] == [1, 1, 0.75, 0.5, 0.25]


def test_the_time_left_counts_the_larger_batches_to_come():
    settings = config(stages=STAGES[:1], steps=5)
    watched(settings, "data.train.count=800", stop=1)
    assert summary(f"runs/{settings['name']}")["work_left"] == (2 + 3 * 8) / 2


def test_an_epoch_that_drops_its_last_batch_ends_once_when_a_resume_changes_the_size():
    for first, stop, second, expected in ((4, 6, 8, [range(24), range(24)]), (8, 3, 2, [range(24), range(30)])):
        settings = config(stages=[], epochs=2, allow_changes=["data.batch_size"])
        steps = watched(settings, "data.drop_last=true", f"data.batch_size={first}", stop=stop)
        steps += watched(settings, "data.drop_last=true", f"data.batch_size={second}")
        assert [number for batch, _, _ in steps for number in batch] == [*itertools.chain(*expected)]


def test_two_processes_end_on_the_bits_of_one_and_the_samples_of_a_step_can_be_listed(fit_on):
    alone = runner.fit(config(epochs=2, exact=True))
    settings = config(epochs=2, exact=True)
    fit_on(2, settings, callbacks=[toys.interrupt_at(3)])
    assert_same_run(fit_on(2, settings).run_dir, alone.run_dir)
    assert [int(row.split()[1]) for row in list_samples(alone.run_dir, 5, []).splitlines()[2:]] == [*range(12, 20)]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"batch_size": 2}], "needs one end"),
        ([{"batch_size": 16, "until_step": 2}], "Let it grow"),
        ([STAGES[0], {"batch_size": 4, "until_step": 2}], "counts from the run's start"),
        ([{"batch_size": 3, "until_step": 2}], "each size in data.batch_schedule a multiple"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(stages, message):
    with pytest.raises(runner.InputError, match=message):
        runner.fit(config("shards", stages, steps=4))
