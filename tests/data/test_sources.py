"""Streams, shards, DataLoaders and ready-made batches keep the promise too."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler, default_collate

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, lines, weights


class Stream(IterableDataset):
    """It draws from the global generators, and from its own, which runs on from pass to pass."""

    def __init__(self, count=None, seed=0):
        self.count, self.own, self.reads = count, random.Random(seed), 0

    def sample(self):
        self.reads += 1
        x = torch.randn(5) + self.own.random()
        return x, int(x[0] > 0.5)

    def __iter__(self):
        return (self.sample() for _ in itertools.islice(itertools.count(), self.count))


class Resumable(Stream):
    position = 0

    def __iter__(self):
        while self.position < self.count:
            self.position += 1
            yield self.sample()
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "own": self.own.getstate()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.own.setstate(state["own"])


class Buckets:
    def __iter__(self):
        indices = torch.randperm(23).tolist()
        return iter([indices[:9], indices[9:10], indices[10:16], indices[16:]])


class Batches:
    def __iter__(self):
        return ([torch.randn(size, 5), torch.randint(3, (size,))] for size in (3, 7, 2, 5, 4))


def mixup(samples):
    x, y = default_collate(samples)
    return x + 0.1 * torch.randn_like(x), y


CUT = {"batch_size": 6, "micro_batch_size": 2}
KINDS = {
    "endless": (Stream, CUT),
    "uneven": (lambda: Stream(19), CUT),
    "stateful": (lambda: Resumable(19), CUT),
    "shards": (lambda: runner.Shards([Stream(7, 1), Resumable(9, 2), Stream(None, 3)]), CUT),
    "lanes": (lambda: runner.Shards([Resumable(3 + seed, seed) for seed in range(7)], lanes=3), CUT),
    "lanes that replay": (lambda: runner.Shards([list(toys.points(4, seed)) for seed in range(7)], lanes=3), CUT),
    "mixture": (lambda: runner.datasets.Mixture({"a": toys.Augmented(23), "b": toys.Augmented(5, 1)}), CUT),
    "weighted": (
        lambda: DataLoader(toys.Augmented(23), 6, sampler=WeightedRandomSampler(range(23), 19), collate_fn=mixup),
        {"micro_batch_size": 2},
    ),
    "shuffled": (lambda: DataLoader(toys.Augmented(23), 6, shuffle=True, drop_last=True), {"micro_batch_size": 2}),
    "bucketed": (lambda: DataLoader(toys.Augmented(23), batch_sampler=Buckets()), {"micro_batch_size": 2}),
    "loader of a stream": (lambda: DataLoader(Stream(19), 6), {"micro_batch_size": 2}),
    "ready-made": (Batches, {"batches_per_step": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_model_on_any_layout_and_after_resumes(fit_on, kind):
    make, data = KINDS[kind]
    config = toys.bare(data=data, train={"steps": 11})

    def fit(processes, *overrides, stop=99):
        objects = {"task": toys.supervised(dropout=0.2), "train": make(), "callbacks": [toys.interrupt_at(stop)]}
        return fit_on(processes, config, *overrides, **objects).run_dir

    unbroken = fit(2, "name=unbroken")
    for stop, workers in [(2, 0), (4, 2), (5, 0), (9, 1), (99, 0)]:
        resumed = fit(2, f"data.workers={workers}", stop=stop)
    assert_same_run(resumed, unbroken)
    fit(3, "name=moved", "train.strategy=zero2", stop=6)
    assert_close(weights(fit(1, "name=moved")), weights(unbroken))


def test_a_stream_with_a_state_dict_is_not_replayed():
    config, task = toys.bare(data=CUT, train={"steps": 12}), toys.supervised()
    runner.fit(config, task=task, train=Resumable(1000), callbacks=[toys.interrupt_at(10)])
    runner.fit(config, task=task, train=(stream := Resumable(1000)))
    assert stream.reads == 2 * 6 + 1  # two steps, and the look ahead


def test_each_shard_is_read_by_one_process(on):
    def reads():
        shards = [Stream(None, seed) for seed in range(3)]
        runner.fit(toys.bare(data=CUT, train={"steps": 5}), task=toys.supervised(), train=runner.Shards(shards))
        return [shard.reads for shard in shards]

    assert on(2, reads) == [[11, 0, 11], [0, 11, 0]]


def test_epochs_of_a_stream():
    fixed = toys.bare(data=CUT, train={"epochs": 2, "steps_per_epoch": 3})
    sizes = []
    watch = runner.on("after_step", lambda run: sizes.append((run.epoch, sum(len(x) for x, _ in run.batch))))
    runner.fit(fixed, task=toys.supervised(), train=Stream(8), callbacks=[watch])
    assert sizes == [(0, 6), (0, 2), (0, 6), (1, 2), (1, 6), (1, 2)]

    by_passes = toys.bare(name="passes", data=CUT, train={"epochs": 2})
    with pytest.raises(runner.InputError, match="schedule needs the run's length"):
        runner.fit(by_passes, task=toys.supervised(), train=Stream(8))
    result = runner.fit(by_passes | {"schedule": {"name": "constant"}}, task=toys.supervised(), train=Stream(8))
    assert [line["epoch"] for line in lines(result.run_dir)] == [0, 0, 1, 1]


def test_ready_made_batches_match_plain_torch(fit_on):
    batches, task = list(Batches()), toys.supervised()
    config = toys.bare(train={"epochs": 1}, optimizer={"name": "SGD", "lr": 0.1}, schedule={"name": "constant"})
    result = fit_on(2, config, task=task, train=batches, val=batches)
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        task(batch)["loss"].backward()
        optimizer.step()
    assert_close(weights(result.run_dir), task.state_dict())
    together = [torch.cat(parts) for parts in zip(*batches, strict=True)]
    assert result.metrics["val/loss"] == pytest.approx(task(together)["loss"].item())


@pytest.mark.parametrize(
    ("train", "data", "message"),
    [
        (lambda d: DataLoader(d, 4, sampler=DistributedSampler(d, 2, 0)), {}, "has a DistributedSampler"),
        (lambda d: DataLoader(d, 4), {"batch_size": 8}, "data.batch_size is 8, but the DataLoader's is 4"),
        (lambda d: iter(Batches()), {}, "can be read only once"),
        (lambda d: Batches(), {"batch_size": 8}, "yields ready-made batches"),
        (lambda d: Stream(0), {"batch_size": 8, "workers": 1}, "^data.train is empty"),
        (lambda d: Stream(), {"batch_size": 8, "limit_train": 0.5}, "has no length. Give a count"),
        (lambda d: runner.Shards([Stream()] * 3), {"batch_size": 8}, "multiple"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(train, data, message):
    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.bare(data=data, train={"steps": 9}), task=toys.supervised(), train=train(toys.points(9)))


def test_a_limit_on_ready_made_batches_ignores_the_process_count(fit_on):
    batches, task = list(Batches()), toys.supervised()
    result = fit_on(3, toys.bare(data={"limit_val": 2}, train={"steps": 1}), task=task, train=batches, val=batches)
    task.load_state_dict(weights(result.run_dir))
    first_two = [torch.cat(parts) for parts in zip(*batches[:2], strict=True)]
    assert result.metrics["val/loss"] == pytest.approx(task(first_two)["loss"].item())


def test_a_sampler_is_told_the_epoch():
    class Sampler(list):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs, loader = [], DataLoader(toys.points(4), 2, sampler=Sampler([3, 1, 2]))
    runner.fit(toys.bare(train={"epochs": 3}), task=toys.supervised(), train=loader)
    assert epochs == [0, 1, 2]
