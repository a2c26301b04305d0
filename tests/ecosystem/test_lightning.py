"""LightningModules from other people's packages, beside Lightning itself."""

import copy
import itertools

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import runner
from tests.support import toys
from tests.support.lightning import fit_with_lightning
from tests.support.runs import assert_close, weights

pytestmark = pytest.mark.ecosystem
WAVES = np.sin(np.arange(60) / np.arange(2, 10)[:, None]).astype(np.float32)


def chemprop():
    from chemprop import data, models, nn

    molecules = ["".join(atoms) for atoms in itertools.product("CNO", "CN", "CO", ["", "C"])]
    points = [data.MoleculeDatapoint.from_smi(each, np.array([each.count("C") / 2])) for each in molecules]
    loaders = [
        data.build_dataloader(data.MoleculeDataset(part), 8, shuffle=False) for part in (points[:18], points[18:])
    ]
    module = models.MPNN(
        nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), nn.RegressionFFN(input_dim=16, hidden_dim=8)
    )
    return lightning, module, None, loaders, "val_loss"


def darts():
    from darts import TimeSeries
    from darts.models import NBEATSModel

    sizes = {"num_stacks": 2, "num_layers": 2, "layer_widths": 16, "batch_size": 16}
    halving = {
        "lr_scheduler_cls": torch.optim.lr_scheduler.StepLR,
        "lr_scheduler_kwargs": {"step_size": 1, "gamma": 0.5},
    }
    model, series = NBEATSModel(8, 2, **sizes, **halving), [TimeSeries.from_values(wave) for wave in WAVES[:2]]
    _, arguments = model._setup_for_fit_from_dataset(series[0], val_series=series[1])
    arguments = (
        arguments
        if isinstance(arguments, dict)
        else dict(zip(("train_dataset", "val_dataset"), arguments, strict=False))
    )
    prepared = model._setup_for_train(arguments["train_dataset"], arguments["val_dataset"])
    own = prepared["datamodule"]
    loaders = [
        DataLoader(each.dataset, 16, collate_fn=each.collate_fn)
        for each in (own.train_dataloader(), own.val_dataloader())
    ]
    return pytorch_lightning, prepared["model"], None, loaders, "val_loss"


def neuralforecast():
    import pandas
    from neuralforecast.losses.pytorch import MSE
    from neuralforecast.models import NHITS
    from neuralforecast.tsdataset import TimeSeriesDataModule, TimeSeriesDataset

    rows = [
        {"unique_id": number, "ds": time, "y": y} for number, wave in enumerate(WAVES) for time, y in enumerate(wave)
    ]
    data = TimeSeriesDataModule(TimeSeriesDataset.from_df(pandas.DataFrame(rows))[0], 4, 4, shuffle_train=False)
    module = NHITS(4, 8, loss=MSE(), mlp_units=[[8, 8]] * 3, windows_batch_size=None, max_steps=6)
    module.val_size, module.test_size = 4, 0
    return pytorch_lightning, module, data, [], "ptl/val_loss"


@pytest.mark.parametrize("make", [chemprop, darts, neuralforecast])
def test_the_weights_are_lightnings(on, make):
    def fit(name, stop=99):
        torch.manual_seed(0)
        _, module, datamodule, loaders, monitor = make()
        config = toys.bare(name=name, train={"epochs": 3}, eval={"monitor": monitor})
        data = dict(zip(("train", "val"), loaders, strict=False))
        task, callbacks = runner.tasks.Lightning(module, datamodule), [toys.interrupt_at(stop)]
        return runner.fit(config, task=task, callbacks=callbacks, **data).best

    torch.manual_seed(0)
    package, module, datamodule, loaders, monitor = make()
    before = copy.deepcopy(module.state_dict())
    trainer = fit_with_lightning(package, module, datamodule, loaders, max_epochs=3)
    assert any((before[name] - each).abs().max() > 1e-3 for name, each in module.state_dict().items())
    best = fit("alone")
    assert best["value"] == pytest.approx(trainer.callback_metrics[monitor].item(), abs=1e-5)
    for stop in (3, 99):
        on(2, lambda stop=stop: fit("moved", stop))
    for name in ("alone", "moved"):
        assert_close(weights(f"runs/{name}"), {f"model.{key}": each for key, each in module.state_dict().items()})
