"""Data that differs between the processes or from one reading to the next, and objects that must not be woken."""

import os
import random

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

import runner
from tests.support import plain, toys
from tests.support.runs import assert_same_run


def rank():
    return int(os.environ["RANK"])


class ByRank(Dataset):
    def __len__(self):
        return 15

    def __getitem__(self, index):
        return plain.DATA[2 * index + rank()]


class WithOwnScratch(Dataset):
    def __init__(self):
        self.scratch = f"cache-{rank()}"

    def __len__(self):
        return len(plain.DATA)

    def __getitem__(self, index):
        return plain.DATA[index]


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("train", lambda: Subset(plain.DATA, range(rank(), 30, 2))),
        ("train", ByRank),
        ("val", lambda: Subset(plain.DATA, random.Random(rank()).sample(range(30), 8))),
    ],
)
def test_a_dataset_that_differs_by_rank_is_refused_unless_that_is_allowed(on, key, make):
    def fit(*overrides):
        data = {"train": plain.DATA, key: make()}
        return runner.fit(plain.config(2), overrides=overrides, task=plain.Line(), **data).status

    with pytest.raises(runner.InputError, match=f"data.{key} holds other samples on each process"):
        on(2, fit)
    assert on(2, lambda: fit("name=allowed", "data.allow_differences=true")) == ["finished"] * 2


def test_one_that_only_looks_different_is_not(on, capsys):
    assert on(2, lambda: runner.fit(plain.config(), task=plain.Line(), train=WithOwnScratch()).step) == [8, 8]
    assert "warning" not in capsys.readouterr().out


class Labelled(Dataset):
    def __init__(self):
        self.labels, self.scales, self.transform = list(plain.Y), torch.ones(30), torch.abs

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(plain.X[index]) * self.scales[index], self.labels[index]


def fit_with_change(change, *overrides, stop=None):
    data = Labelled()
    callbacks = [runner.on("after_epoch", lambda _: change(data), once=1), toys.interrupt_at(stop)]
    task = plain.seeded(plain.Line)
    return runner.fit(plain.config(), overrides=overrides, task=task, train=data, callbacks=callbacks).run_dir


@pytest.mark.parametrize(
    "change",
    [
        lambda data: setattr(data, "labels", list(-plain.Y)),
        lambda data: data.labels.reverse(),
        lambda data: data.scales.mul_(2),
    ],
)
def test_the_lists_and_tensors_that_a_handler_changes_outlast_a_resume(change):
    fit_with_change(change, stop=6)
    assert_same_run(fit_with_change(change), fit_with_change(change, "name=unbroken"))


def test_a_resume_without_a_change_is_refused_unless_that_is_allowed():
    def change(data):
        data.transform = torch.neg

    fit_with_change(change, stop=6)
    with pytest.raises(runner.InputError, match=r"changed data.train.transform between epochs.*set_epoch"):
        fit_with_change(change)
    assert (fit_with_change(change, "data.allow_differences=true") / "model.safetensors").exists()


def test_a_dataset_that_grows_is_refused():
    with pytest.raises(runner.InputError, match="had 30 samples, and now has 31"):
        fit_with_change(lambda data: data.labels.append(plain.Y[0]))


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return ((plain.X[0] + random.SystemRandom().random(), plain.Y[0]) for _ in range(99))


@pytest.mark.parametrize(
    "make", [Unrepeatable, lambda: runner.Shards([Unrepeatable()]), lambda: runner.Shards([Unrepeatable()], lanes=1)]
)
def test_a_stream_that_a_resume_cannot_read_again_is_refused_unless_that_is_allowed(make):
    runner.fit(plain.config(), task=plain.Line(), train=make(), callbacks=[toys.interrupt_at(3)])
    with pytest.raises(runner.InputError, match="gave other samples when it was read again"):
        runner.fit(plain.config(), task=plain.Line(), train=make())
    assert runner.fit(plain.config(data={"allow_differences": True}), task=plain.Line(), train=make()).step == 8


class CatchAll:
    """As the objects within a function under `numba.njit` are."""

    __slots__ = ()

    def __getattr__(self, name):
        return lambda wave: wave

    def __call__(self, wave):
        return wave


def test_looking_into_a_dataset_does_not_trip_over_a_catch_all():
    data = Labelled()
    data.transform = CatchAll()
    assert runner.fit(plain.config(), task=plain.Line(), train=data).step == 8
