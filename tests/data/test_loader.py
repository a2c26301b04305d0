"""A loader weighs each batch's micro-batches, and can weigh them again."""

import gc
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import runner
from runner.config.schema import DataSection, TrainSection
from runner.data.batch import BatchSplitter
from runner.data.loader import Loader
from runner.data.sources import SourceBuilder
from runner.data.train_loader import TrainLoader
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from tests.support import toys


def loader_of(counts, weight_of):
    """Return a loader whose one batch has these counts, in micro-batches of two."""
    builder = SourceBuilder("data.train", DataSection(shuffle=False), seed=0, splitter=BatchSplitter(2))
    source = builder.build(TensorDataset(torch.tensor(counts)), batch_size=len(counts), collate=None)
    return Loader(source, weight_of, torch.device("cpu"))


def total_count(data):
    return data[0].sum()


def weights_by_index(batch):
    return {micro.index: micro.weight for micro in batch.micro_batches}


def test_weighing_again_follows_the_data_and_drops_what_has_no_weight():
    loader = loader_of([1, 2, 0, 0, 3, 4, 5, 6], total_count)
    (batch,) = loader.one_epoch()
    assert weights_by_index(batch) == {0: 3, 2: 7, 3: 11}
    loader.weigh(batch)
    assert weights_by_index(batch) == {0: 3, 2: 7, 3: 11}

    batch.micro_batches[0].data[0].zero_()
    batch.micro_batches[1].data[0].mul_(10)
    TrainLoader(loader, TrainSection(steps=1), Clock()).weigh(batch)
    assert weights_by_index(batch) == {2: 70, 3: 11}


def test_weighing_again_refuses_a_negative_weight():
    loader = loader_of([1, 2], total_count)
    (batch,) = loader.one_epoch()
    batch.micro_batches[0].data[0].neg_()
    with pytest.raises(InputError, match="Return one number, 0 or more"):
        loader.weigh(batch)


def test_without_a_weight_function_each_micro_batch_weighs_its_samples():
    loader = loader_of([0, 0, 0], None)
    (batch,) = loader.one_epoch()
    loader.weigh(batch)
    assert weights_by_index(batch) == {0: 2, 1: 1}


def test_a_worker_never_collects_the_garbage_that_it_inherited():
    class Cycle:
        def __del__(self):
            Path(f"freed-by-{os.getpid()}").touch()

    class Collecting(toys.Augmented):
        def __getitem__(self, index):
            gc.collect()
            return super().__getitem__(index)

    def litter(run):
        gc.set_threshold(0)  # so that it is still there at the fork
        garbage = Cycle()
        garbage.itself = garbage

    thresholds = gc.get_threshold()
    config = toys.bare(data={"batch_size": 1, "workers": 1}, train={"steps": 1})
    try:
        runner.fit(config, task=toys.supervised(), train=Collecting(2), callbacks=[runner.on("before_epoch", litter)])
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert [path.name for path in Path().glob("freed-by-*")] == [f"freed-by-{os.getpid()}"]
