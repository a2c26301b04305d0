"""A dataset's own generators are seeded for each sample, and what cannot be seeded is warned of."""

import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

import runner
from tests.support import toys
from tests.support.runs import assert_close, weights

CONFIG = toys.bare(data={"batch_size": 4, "micro_batch_size": 2}, train={"steps": 6})


class Jitter:
    """As an augmentation library's transform: its generators take their seeds from the operating system."""

    def __init__(self):
        self.parts = [{"new": np.random.default_rng(), "other": np.random.Generator(np.random.Philox())}]
        self.old, self.python, self.torch = np.random.RandomState(), random.Random(), torch.Generator()
        self.torch.seed()

    def __call__(self):
        draws = [each.random() for each in (*self.parts[0].values(), self.old, self.python)]
        return torch.tensor([*draws, torch.rand((), generator=self.torch)], dtype=torch.float32)


class Drawn(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.draw(), index % 3


class Streamed(IterableDataset):
    def __init__(self, draw, seed=0):
        self.draw, self.order = draw, random.Random(seed)

    def __iter__(self):
        return ((self.draw(), self.order.randrange(3)) for _ in range(12))


def jittering():
    jitter = Jitter()

    def collate(samples):
        x, y = default_collate(samples)
        return x + jitter(), y

    return collate


def seen(train, *overrides, stop=99, **objects):
    batches = []
    note = runner.on("before_step", lambda run: batches.extend(run.batch))
    callbacks = [note, toys.interrupt_at(stop)]
    runner.fit(CONFIG, overrides=overrides, task=toys.supervised(), train=train, callbacks=callbacks, **objects)
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@pytest.mark.parametrize("make", [lambda: Subset(Drawn(Jitter()), range(12)), lambda: Streamed(Jitter())])
def test_the_same_model_on_any_layout_and_after_a_resume(fit_on, capsys, make):
    task = toys.supervised()

    def fit(processes, *overrides, stop=99):
        objects = {"train": make(), "collate": jittering(), "callbacks": [toys.interrupt_at(stop)]}
        return fit_on(processes, CONFIG, *overrides, task=task, **objects).run_dir

    fit(2, "data.workers=1", stop=4)
    assert_close(weights(fit(1)), weights(fit(2, "name=unbroken")))
    assert "warning" not in capsys.readouterr().out


def test_no_two_draws_are_equal_but_those_of_generators_that_start_equal():
    assert len(seen(Drawn(Jitter()))[0].unique()) == 6 * 4 * 5
    image, mask = random.Random(3), random.Random(3)
    x, _ = seen(Drawn(lambda: torch.tensor([image.random(), mask.random(), 0, 0, 0])), "name=twins")
    assert torch.equal(x[:, 0], x[:, 1]) and len(x[:, 0].unique()) == 24


def test_a_stream_keeps_the_order_that_its_own_seed_gives():
    order = random.Random(7)
    assert seen(Streamed(Jitter(), seed=7))[1].tolist() == [order.randrange(3) for _ in range(24)]


def test_a_checkpoint_that_names_no_way_of_reading_goes_on_with_seeded_generators(capsys):
    """The first release's checkpoints name none either."""

    def data():
        generator = torch.Generator().manual_seed(5)
        return Drawn(lambda: torch.rand(5, generator=generator))

    unbroken, _ = seen(data(), "name=unbroken")
    before, _ = seen(data(), "name=resumed", stop=2)
    (values,) = Path().glob("**/resumed/checkpoints/step-*/values.json")
    assert "reading" not in json.loads(values.read_text())["about"]
    after, _ = seen(data(), "name=resumed")
    assert torch.equal(torch.cat([before, after]), unbroken)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_out_of_reach_is_warned_of_once(capsys, workers):
    data = Drawn(lambda: torch.tensor(np.random.default_rng().random(5), dtype=torch.float32))
    runner.fit(CONFIG, overrides=[f"data.workers={workers}"], task=toys.supervised(), train=data, debug=not workers)
    assert capsys.readouterr().err.count("data.train (Drawn) gave other values") == 1


def test_reading_twice_leaves_a_counter_alone():
    class Counting(Drawn):
        def __init__(self):
            self.reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return torch.full((5,), float(self.reads)), 0

    assert seen(Counting())[0][:, 0].tolist() == list(range(1, 25))


def test_a_replay_that_gives_other_samples_is_refused():
    class Numbers(IterableDataset):
        def __init__(self, seed):
            self.order = lambda: random.Random(seed).sample(range(99), 12)  # which no look at the object shows

        def __iter__(self):
            return ((torch.full((5,), float(number)), 0) for number in self.order())

    seen(Numbers(0), stop=2)
    with pytest.raises(runner.InputError, match="gave other samples when it was read again"):
        seen(Numbers(1))
    seen(Numbers(0))


def test_an_unseeded_shuffle_is_refused_on_one_process_too():
    def collate(rows):
        return torch.ones(len(rows), 5), torch.tensor([row["y"] for row in rows])

    stream = datasets.Dataset.from_dict({"y": [0, 1, 2] * 8}).to_iterable_dataset()
    with pytest.raises(runner.InputError, match="shuffles without a seed"):
        seen(stream.shuffle(buffer_size=9), collate=collate)
    stream = stream.shuffle(seed=0, buffer_size=9)
    assert seen(stream, collate=collate)[1].tolist() == [row["y"] for row in stream]
