"""A dataset that is told the epoch sees it from that epoch's first batch, with any workers and after a resume."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import runner
from tests.support import toys

EXPECTED = [0, 0, 1, 1, 2, 2]


class Plain(Dataset):
    epoch = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((5,), float(self.epoch)), index % 3


class Told(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        return ((torch.full((5,), float(self.epoch)), index % 3) for index in range(8))


def epochs_seen(train, *handlers, workers=0, stop=99):
    seen = []
    note = runner.on("after_step", lambda run: seen.extend(torch.cat([x for x, _ in run.batch]).unique().tolist()))
    config = toys.bare(data={"batch_size": 4, "workers": workers}, train={"steps": 6})
    runner.fit(config, task=toys.supervised(), train=train, callbacks=[*handlers, note, toys.interrupt_at(stop)])
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Subset(ConcatDataset([Told(), Told()]), range(4, 12)),
        lambda: DataLoader(Told(), 4, sampler=list(range(8))),
    ],
)
def test_set_epoch(make, workers):
    assert epochs_seen(make(), workers=workers, stop=3) + epochs_seen(make(), workers=workers) == EXPECTED


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "event", "ahead"), [(Plain, "before_epoch", 0), (Plain, "after_epoch", 1), (Stream, "before_epoch", 0)]
)
def test_a_handler(kind, event, ahead, workers):
    def launch(stop):
        data = kind()
        tell = runner.on(event, lambda run: setattr(data, "epoch", run.epoch + ahead))
        return epochs_seen(data, tell, workers=workers, stop=stop)

    assert launch(3) + launch(99) == EXPECTED


@pytest.mark.parametrize("workers", [0, 2])
def test_a_handler_changes_a_sampler(workers):
    rows = torch.utils.data.TensorDataset(torch.arange(3.0)[:, None].expand(3, 5), torch.arange(3))
    order = [0] * 8

    def choose(run):
        order[:] = [run.epoch] * 8

    loader = DataLoader(rows, 4, sampler=order)
    assert epochs_seen(loader, runner.on("before_epoch", choose), workers=workers) == EXPECTED


@pytest.mark.parametrize("sampler", [None, list(range(8))])
def test_workers_last_while_nothing_changes(sampler):
    starts = torch.zeros(1).share_memory_()
    loader = DataLoader(Plain(), 4, sampler=sampler, worker_init_fn=lambda _: starts.add_(1))
    epochs_seen(loader, runner.on("after_epoch", lambda run: None), workers=1)
    assert starts == 1


@pytest.mark.parametrize(("event", "steps"), [("before_epoch", 1), ("after_epoch", 2)])
def test_an_epoch_that_has_begun_makes_a_step_and_begins_once(fit_on, event, steps):
    def note(run):
        with Path(f"begun-{run.rank}").open("a") as file:
            file.write(str(run.epoch))

    config = toys.bare(data={"batch_size": 4}, train={"steps": 6})
    callbacks = [runner.on("before_epoch", note), runner.on(event, lambda run: run.rank and run.interrupt(), once=1)]
    assert fit_on(2, config, task=toys.supervised(), train=Plain(), callbacks=callbacks).step == steps
    assert fit_on(2, config, task=toys.supervised(), train=Plain(), callbacks=callbacks).step == 6
    assert Path("begun-0").read_text() == "012"
