"""Data from other people's packages."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import runner
from tests.support import toys
from tests.support.ecosystem import STEPS, Case, Loss

pytestmark = pytest.mark.ecosystem
READY_MADE = ("data.batches_per_step=2",)


def web_dataset(**options):
    import webdataset

    return webdataset.WebDataset([f"shard-{number}.tar" for number in range(4)], **options)


def test_webdataset(on, capsys):
    import webdataset

    x, y = toys.points(8 * STEPS).tensors
    for shard in range(4):
        with webdataset.TarWriter(f"shard-{shard}.tar") as writer:
            for index in range(shard, len(x), 4):
                writer.write({"__key__": f"{index:03}", "x.npy": x[index].numpy(), "y.cls": int(y[index])})

    def mended():
        stream = web_dataset(nodesplitter=None, shardshuffle=100, detshuffle=True, seed=0)
        return stream.compose(webdataset.detshuffle(10)).decode().to_tuple("x.npy", "y.cls")

    seen = Case(toys.supervised, mended).check(on, capsys)
    assert sorted(torch.cat([micro[0][:, 0] for step in seen for micro in step]).tolist()) == sorted(x[:, 0].tolist())

    def usual():
        return (
            web_dataset(nodesplitter=webdataset.split_by_node, shardshuffle=False).decode().to_tuple("x.npy", "y.cls")
        )

    with pytest.raises(runner.InputError, match="nodesplitter=None"):
        on(2, lambda: Case(toys.supervised, usual).fit("usual"))
    assert not Path("runs/usual").exists()


class Frames(Dataset):
    def __getitem__(self, cuts):
        return torch.tensor([[cut.duration] * 5 for cut in cuts]), torch.tensor([int(cut.id[-1]) % 3 for cut in cuts])


def test_lhotse(on, capsys):
    def loader(**options):
        from lhotse import CutSet
        from lhotse.dataset import SimpleCutSampler
        from lhotse.testing.dummies import dummy_cut

        cuts = CutSet.from_cuts(dummy_cut(number, duration=0.4 + number % 7 / 10) for number in range(40))
        return DataLoader(Frames(), None, sampler=SimpleCutSampler(cuts, max_duration=4, shuffle=True, **options))

    Case(toys.supervised, lambda: loader(world_size=1, rank=0), overrides=READY_MADE).check(on, capsys)
    with pytest.raises(runner.InputError, match="world_size=1"):
        on(2, lambda: Case(toys.supervised, loader, overrides=READY_MADE).fit("usual"))


class Photos(Dataset):
    def __init__(self):
        import albumentations

        self.images = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
        self.augment = albumentations.Compose([albumentations.RandomCrop(4, 4), albumentations.GaussNoise(p=1)])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return torch.tensor(self.augment(image=self.images[index])["image"] / 255).float().permute(2, 0, 1), index % 3


def test_albumentations(on, capsys):
    def task():
        return runner.tasks.Supervised(
            nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
        )

    overrides = "data.batch_size=8", "data.micro_batch_size=4", "data.shuffle=false", "data.workers=1"
    seen = Case(task, Photos, overrides=overrides).check(on, capsys)
    assert not torch.equal(seen[0][0][0], seen[3][0][0]), "the second epoch is augmented anew"


def test_torch_geometric(on, capsys):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def batches():
        generator = torch.Generator().manual_seed(0)

        def graph(nodes):
            edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
            return Data(torch.randn(nodes, 5, generator=generator), edges, y=torch.tensor([nodes % 3]))

        return [Batch.from_data_list([graph(3 + 7 * (size % 2) + n) for n in range(size)]) for size in range(2, 8)]

    def loss(model, batch):
        return functional.cross_entropy(global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y)

    Case(lambda: Loss(GCNConv(5, 3), loss), batches, overrides=READY_MADE, count=len).check(on, capsys)


def test_a_datasets_stream(on, capsys):
    def stream():
        import datasets

        x, y = toys.points(24).tensors
        return (
            datasets.Dataset.from_dict({"x": x, "y": y})
            .to_iterable_dataset(3)
            .shuffle(0, buffer_size=9)
            .with_format("torch")
        )

    def task():
        return Loss(toys.net(), lambda model, batch: functional.cross_entropy(model(batch["x"]), batch["y"]))

    Case(task, stream).check(on, capsys)
