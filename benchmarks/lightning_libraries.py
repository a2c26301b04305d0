"""Unchanged LightningModules of other people's libraries: Lockstep's weights beside those of Lightning itself.

These libraries pin versions that `constraints.txt` rules out, so install them in an environment of their own. Those
that are missing are passed over. Noise is turned off, since the two trainers draw other random numbers.
"""

import copy
import importlib.util
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import lightning
import numpy as np
import pandas
import pytorch_lightning
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import runner
from benchmarks.harness import print_table
from tests.support.runs import in_children

WAVES = np.sin(np.arange(48) / np.arange(2, 6)[:, None]).astype(np.float32) + 2


@dataclass
class Case:
    """What a library's user hands to `Trainer.fit`, and that Trainer's arguments."""

    module: Any
    loaders: list[Any] = field(default_factory=list)
    datamodule: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    own_trainer: Any = None  # of a library that has a subclass

    def trainer(self) -> Any:
        if self.own_trainer:
            return self.own_trainer
        package = lightning if isinstance(self.module, lightning.LightningModule) else pytorch_lightning
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        return package.Trainer(max_epochs=3, accelerator="cpu", num_sanity_val_steps=0, **quiet | self.options)


def tft() -> Case:
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    rows = [
        {"series": str(name), "time": time, "y": y} for name, wave in enumerate(WAVES) for time, y in enumerate(wave)
    ]
    lengths = {"max_encoder_length": 8, "max_prediction_length": 3}
    kinds = {"time_varying_unknown_reals": ["y"], "static_categoricals": ["series"], "add_relative_time_idx": True}
    table = pandas.DataFrame(rows)
    train = TimeSeriesDataSet(table[table.time < 20], "time", "y", ["series"], **lengths, **kinds)
    val = TimeSeriesDataSet.from_dataset(train, table, predict=True)
    module = TemporalFusionTransformer.from_dataset(
        train, hidden_size=8, dropout=0.0, learning_rate=0.01, optimizer="sgd"
    )
    loaders = [each.to_dataloader(train=False, batch_size=16) for each in (train, val)]
    return Case(module, loaders, options={"gradient_clip_val": 0.1})


def scvi_case(is_adversarial: bool) -> Case:
    import scvi

    torch.distributions.normal._standard_normal = lambda shape, **options: torch.full(shape, 0.5, **options)
    cells = scvi.data.synthetic_iid(batch_size=32, n_genes=12)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=8, n_latent=3, dropout_rate=0, use_batch_norm="none", use_layer_norm="both")
    loaders = [scvi.dataloaders.AnnDataLoader(model.adata_manager, range(*span), 16) for span in ((0, 48), (48, 64))]
    if not is_adversarial:
        return Case(scvi.train.TrainingPlan(model.module, n_epochs_kl_warmup=2), loaders)
    plan = scvi.train.AdversarialTrainingPlan(model.module, n_epochs_kl_warmup=4, adversarial_classifier=True)
    plan.adversarial_classifier = scvi.module.Classifier(3, 8, 2, dropout_rate=0, logits=True, use_batch_norm=False)
    return Case(plan, loaders)


def deepar() -> Case:
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import DeepAREstimator

    sizes = {"hidden_size": 8, "batch_size": 4, "num_batches_per_epoch": 4}
    estimator = DeepAREstimator("h", 3, lags_seq=[1, 2], dropout_rate=0, **sizes)
    series = ListDataset([{"start": "2020-01-01", "target": wave} for wave in WAVES], "h")
    prepared = estimator.create_transformation().apply(series)
    module = estimator.create_lightning_module()
    loaders = [
        estimator.create_training_data_loader(prepared, module),
        estimator.create_validation_data_loader(prepared, module),
    ]
    return Case(module, [DataLoader(list(loader), None) for loader in loaders], options={"gradient_clip_val": 10.0})


def schnet() -> Case:
    vars(torch.utils.data.dataloader).setdefault("T_co", TypeVar("T_co"))  # SchNetPack 2.1 imports it
    import ase
    import schnetpack

    converter = schnetpack.interfaces.AtomsConverter(schnetpack.transform.ASENeighborList(3.0))
    places = np.random.rand(6, 4, 3, 3) * 2
    batches = [converter([ase.Atoms("H2O", each) for each in of_batch]) for of_batch in places]
    for batch, of_batch in zip(batches, places, strict=True):
        batch["energy"] = torch.tensor(of_batch.sum((1, 2)), dtype=torch.float32)
    layers = schnetpack.representation.SchNet(8, 2, schnetpack.nn.GaussianRBF(4, 3.0), schnetpack.nn.CosineCutoff(3.0))
    heads = [schnetpack.atomistic.Atomwise(8, output_key="energy")]
    potential = schnetpack.model.NeuralNetworkPotential(layers, [schnetpack.atomistic.PairwiseDistances()], heads)
    output = schnetpack.task.ModelOutput("energy", torch.nn.MSELoss(), metrics={})
    plateau = {
        "scheduler_cls": torch.optim.lr_scheduler.ReduceLROnPlateau,
        "scheduler_args": {},
        "scheduler_monitor": "val_loss",
    }
    module = schnetpack.task.AtomisticTask(potential, [output], optimizer_args={"lr": 0.01}, warmup_steps=6, **plateau)
    average = schnetpack.train.ExponentialMovingAverage(0.9)
    return Case(
        module, [DataLoader(batches[:4], None), DataLoader(batches[4:], None)], options={"callbacks": [average]}
    )


def tabular() -> Case:
    from pytorch_tabular import TabularModel, config, models

    table = pandas.DataFrame({"a": WAVES[0], "b": WAVES[1], "kind": np.arange(48) % 3, "y": WAVES[2]})
    columns = config.DataConfig(["y"], ["a", "b"], ["kind"], num_workers=0, pin_memory=False)
    layers = models.CategoryEmbeddingModelConfig("regression", layers="8", batch_norm_continuous_input=False)
    halving = config.OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 1, "gamma": 0.5})
    wrapper = TabularModel(None, columns, layers, halving, config.TrainerConfig(batch_size=16), verbose=False)
    in_order = torch.utils.data.SequentialSampler(range(32))
    data = wrapper.prepare_dataloader(table[:32], table[32:], train_sampler=in_order)
    return Case(wrapper.prepare_model(data), [data.train_dataloader(), data.val_dataloader()])


def prophet() -> Case:
    from neuralprophet import NeuralProphet

    class Captured(Exception):
        """Has the arguments of `Trainer.fit`."""

    def capture(trainer: Any, module: Any, loader: Any, *_: Any, **__: Any) -> None:
        raise Captured(module, loader)

    table = pandas.DataFrame({"ds": pandas.date_range("2020-01-01", periods=48), "y": WAVES[0]})
    with mock.patch.object(pytorch_lightning.Trainer, "fit", capture):  # the library builds its module only within fit
        try:
            NeuralProphet(epochs=3, batch_size=16, learning_rate=0.05).fit(table, "D", progress=None)
        except Captured as captured:
            module, loader = captured.args
    return Case(module, [DataLoader(loader.dataset, 16)])


def collective_variables() -> Case:
    from mlcolvar.cvs import AutoEncoderCV
    from mlcolvar.data import DictDataset, DictModule

    data = DictModule(DictDataset({"data": torch.tensor(WAVES.T)}), [0.75, 0.25], 12, random_split=False, shuffle=False)
    return Case(AutoEncoderCV([4, 8, 2]), datamodule=data)


def separation() -> Case:
    from asteroid import ConvTasNet, losses
    from asteroid.engine import System

    model = ConvTasNet(2, n_blocks=1, n_repeats=1, bn_chan=4, hid_chan=4, skip_chan=4, n_filters=8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sources = torch.randn(16, 2, 160)
    train, val = (DataLoader(TensorDataset(part.sum(1), part), 4) for part in sources.split(12))
    loss = losses.PITLossWrapper(losses.pairwise_neg_sisdr)
    halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return Case(System(model, optimizer, loss, train, val, halving), options={"gradient_clip_val": 5.0, "logger": True})


def physics() -> Case:
    from pina import Trainer
    from pina.model import FeedForward
    from pina.problem.zoo import SupervisedProblem
    from pina.solver import SupervisedSingleModelSolver

    rows = torch.tensor(WAVES.T)
    solver = SupervisedSingleModelSolver(
        SupervisedProblem(rows[:, :3], rows[:, 3:]), FeedForward(3, 1, 8), use_lt=False
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(solver, 12, 0.75, 0.0, 0.25, shuffle=False, max_epochs=3, accelerator="cpu", **quiet)
    return Case(solver, datamodule=trainer.data_module, own_trainer=trainer)


# By name: the package that it needs, and what builds it.
CASES: dict[str, tuple[str, Callable[[], Case]]] = {
    "TFT": ("pytorch_forecasting", tft),
    "scVI": ("scvi", lambda: scvi_case(is_adversarial=False)),
    "scVI, adversarial": ("scvi", lambda: scvi_case(is_adversarial=True)),
    "DeepAR": ("gluonts", deepar),
    "SchNet": ("schnetpack", schnet),
    "PyTorch Tabular": ("pytorch_tabular", tabular),
    "NeuralProphet": ("neuralprophet", prophet),
    "mlcolvar": ("mlcolvar", collective_variables),
    "Asteroid": ("asteroid", separation),
    "PINA": ("pina", physics),
}


def built(name: str) -> Case:
    lightning.seed_everything(0, verbose=False)
    return CASES[name][1]()


def with_lockstep(name: str, run: str, stop: int | None = None) -> None:
    case = built(name)
    config = {"name": run, "train": {"device": "cpu"}, "log": {"wandb": {"mode": "disabled"}}}
    task = runner.tasks.Lightning(case.module, case.datamodule, case.trainer())
    stopping = runner.on("after_step", runner.Run.interrupt, when=lambda run, _: run.step == stop)
    data = dict(zip(("train", "val"), case.loaders, strict=False))
    try:
        runner.fit(config, task=task, callbacks=[stopping], **data)
    except runner.RunError as error:
        print(error, file=sys.stderr, flush=True)  # a forked process would not show it
        raise


def gaps(name: str) -> list[str]:
    """Return how far Lightning moves a weight, and how far from its weights Lockstep ends on one process and on two."""
    case = built(name)
    first = copy.deepcopy(case.module.state_dict())
    case.trainer().fit(case.module, *case.loaders, datamodule=case.datamodule)
    expected = case.module.state_dict()
    with_lockstep(name, "alone")
    for stop in (4, 5, None):
        in_children(2, lambda stop=stop: with_lockstep(name, "moved", stop))

    def gap(weights: dict[str, Any]) -> str:
        return (
            f"{max((weights[key].double() - expected[key]).abs().max() for key in weights if weights[key].numel()):.0e}"
        )

    def gap_of(run: str) -> str:
        path = Path("runs", run, "model.safetensors")
        if not path.exists():
            return "fails"
        return gap({key.removeprefix("model."): value for key, value in load_file(path).items()})

    return [gap(first), gap_of("alone"), gap_of("moved")]


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    rows = []
    for name in sys.argv[1:] or [name for name, (package, _) in CASES.items() if importlib.util.find_spec(package)]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            rows.append([name, *gaps(name)])
    headings = ["Module", "Lightning moves a weight by", "Gap on one process", "On two, with resumes"]
    print_table("The largest differences after three epochs", headings, rows)


if __name__ == "__main__":
    main()
