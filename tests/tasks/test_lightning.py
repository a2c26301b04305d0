"""LightningModules, beside Lightning itself."""

import re
from collections import defaultdict

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader

import runner
from runner.tasks import Lightning
from runner.tools.replay.replay import replay
from runner.tools.samples import list_samples
from tests.support import toys
from tests.support.exact import assert_same_bits, through
from tests.support.lightning import fit_with_lightning
from tests.support.runs import assert_close, curve, json_lines, weights


class Module(lightning.LightningModule):
    def __init__(self, form="one cycle", dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.kept, self.epochs_seen = [], []
        self.accuracy, self.error = torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.MeanSquaredError()
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.F1Score("multiclass", num_classes=3, average="macro")]
        )

    def setup(self, stage):
        torch.manual_seed(0)
        self.net = toys.net(self.hparams.dropout)

    def forward(self, x):
        return self.net(x.to(self.device))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = (
            nn.functional.cross_entropy(logits, batch[1])
            * (1 + self.current_epoch + batch_idx / 9)
            / len(self.epochs_seen)
        )
        self.accuracy(logits, batch[1])
        self.log_dict({"train_loss": loss, "train_acc": self.accuracy})
        return {"loss": loss}

    def on_train_epoch_start(self):
        self.epochs_seen = (*self.epochs_seen, self.global_step)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_seen"] = self.epochs_seen

    def on_load_checkpoint(self, checkpoint):
        self.epochs_seen = checkpoint["epochs_seen"]

    def validation_step(self, batch):
        logits = self(batch[0])
        self.kept.append(logits[:, 0])
        self.error(logits[:, 0], batch[1].float())
        self.scores.update(logits, batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_error", self.error)

    def on_validation_epoch_end(self):
        kept = torch.cat(self.kept)
        self.kept.clear()
        self.log(
            "val_trend",
            (kept * torch.arange(len(kept), device=kept.device)).mean() + self.trainer.callback_metrics["val_loss"],
        )
        self.log("val_f1", self.scores.compute()["MulticlassF1Score"])
        self.scores.reset()

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]) + dataloader_idx)

    def predict_step(self, batch):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        adam, total = Adam(self.parameters(), 0.02), self.trainer.estimated_stepping_batches
        first, last = SGD(self.net[0].parameters(), 0.1), Adam(self.net[3].parameters(), 0.01)
        return {
            "bare": lambda: adam,
            "list": lambda: [adam],
            "two lists": lambda: ([adam], [lr_scheduler.StepLR(adam, 1, 0.5)]),
            "one cycle": lambda: (
                [adam],
                [{"scheduler": lr_scheduler.OneCycleLR(adam, 0.05, total), "interval": "step"}],
            ),
            "dict": lambda: {
                "optimizer": adam,
                "lr_scheduler": {"scheduler": lr_scheduler.ExponentialLR(adam, 0.5), "frequency": 2},
            },
            "plateau": lambda: {
                "optimizer": adam,
                "lr_scheduler": lr_scheduler.ReduceLROnPlateau(adam, "max", patience=0),
                "monitor": "val_loss",
            },
            "dicts": lambda: ({"optimizer": first, "lr_scheduler": lr_scheduler.StepLR(first, 1)}, {"optimizer": last}),
        }[self.hparams.form]()


class OwnStep(Module):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()
        scheduler.step()


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = toys.points(55), toys.points(37, 1)

    def train_dataloader(self):
        return DataLoader(self.train, 16)

    def val_dataloader(self):
        return DataLoader(self.val, 16)

    def test_dataloader(self):
        return [DataLoader(self.val, 16)] * 2

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]


def config(form="one cycle", dropout=0.0, **train):
    module = {"_target_": f"{__name__}.Module", "form": form, "dropout": dropout}
    task = {"_target_": "runner.tasks.Lightning", "module": module, "datamodule": {"_target_": f"{__name__}.Data"}}
    return toys.bare(
        task=task, data={"micro_batch_size": 6}, train={"epochs": 3, **train}, eval={"monitor": "val_loss"}
    )


def assert_as_lightning(result, module):
    trainer = fit_with_lightning(lightning, module, Data(), max_epochs=3)
    assert_close(weights(result.run_dir), {f"model.{name}": each for name, each in module.state_dict().items()})
    for name in ("loss", "error", "trend", "f1"):
        assert result.metrics[f"val/{name}"] == pytest.approx(trainer.callback_metrics[f"val_{name}"].item(), abs=1e-4)


@pytest.mark.parametrize("form", ["bare", "list", "two lists", "dict", "plateau"])
def test_each_form_of_configure_optimizers(form):
    assert_as_lightning(runner.fit(config(form)), Module(form))


def test_lr_scheduler_step_and_several_optimizers():
    assert_as_lightning(runner.fit(config(), task=Lightning(OwnStep("two lists"), Data())), OwnStep("two lists"))
    several = runner.fit(config("dicts") | {"name": "several"}).run_dir
    assert curve(several, "train/0/lr")[::4] == pytest.approx([0.1, 0.01, 0.001])
    assert set(curve(several, "train/1/lr")) == {0.01}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_several_processes_and_resumes_give_lightnings_weights_and_metrics(fit_on, on, strategy):
    for stop in (2, 4, 99):
        result = fit_on(2, config(strategy=strategy), callbacks=[toys.interrupt_at(stop)])
    assert_as_lightning(result, Module())
    assert result.best["value"] == min(curve(result.run_dir, "val/loss"))
    assert result.metrics["test/1/loss"] == pytest.approx(1 + result.best["value"])
    assert len(curve(result.run_dir, "train/acc")) == 12
    on(2, lambda: runner.predict(result.run_dir, "a.jsonl", data=toys.points(9)))
    expected = runner.load_task(result.run_dir, "best").model(2 * toys.points(9).tensors[0]).argmax(1)
    assert [row["prediction"] for row in json_lines("a.jsonl")] == expected.tolist()


@pytest.mark.slow
def test_the_same_bits_on_any_layout(on):
    settings = config(dropout=0.3, exact=True)
    moved = through(on, "moved", settings, [(2, "ddp"), (3, "fsdp"), (2, "zero1")], every=5)
    assert_same_bits(moved, through(on, "alone", settings, [(1, "ddp")]))


def test_a_step_is_replayed_on_the_datamodules_data(capsys):
    assert replay(runner.fit(config(dropout=0.3, exact=True)).run_dir, 6, []) == 0
    assert "bit for bit" in capsys.readouterr().out


class Shuffled(Data):
    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True)


def test_a_steps_samples_are_listed_from_the_datamodule():
    seen = []
    note = runner.on("before_step", lambda run: seen.extend(each[0] for each in run.batch), once=6)
    run_dir = runner.fit(
        config(), overrides=[f"task.datamodule._target_={__name__}.Shuffled"], callbacks=[note]
    ).run_dir
    indices = [int(row.split()[1]) for row in list_samples(run_dir, 6, []).splitlines()[2:]]
    assert len(indices) == 16
    assert torch.equal(toys.points(55).tensors[0][indices], torch.cat(seen))


def test_the_config_wins():
    result = runner.fit(
        config(), overrides=["optimizer={name: SGD, lr: 0.3}", "schedule.name=constant", "data.batch_size=55"]
    )
    assert curve(result.run_dir, "train/lr") == [0.3] * 3
    own_schedule = runner.fit(config(), overrides=["name=other", "schedule.name=constant"])
    assert set(curve(own_schedule.run_dir, "train/lr")) == {0.05}
    with pytest.raises(runner.InputError, match="AdamW alone is the default"):
        runner.fit(config() | {"optimizer": {"name": "AdamW"}})


def test_a_half_finished_run_of_lightning_goes_on_as_it_would_have():
    class Steady(Module):
        def on_train_epoch_start(self):
            self.epochs_seen = [1]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_epochs=1, save_top_k=-1)
    fit_with_lightning(
        lightning, module := Steady(), Data(), max_epochs=3, callbacks=[saving], enable_checkpointing=True
    )
    result = runner.fit(config(init_from="step=4.ckpt", init_progress=True), task=Lightning(Steady(), Data()))
    assert curve(result.run_dir, "step")[0] == 5
    tried = runner.fit(
        config(init_from="step=8.ckpt", init_progress=True), task=Lightning(Steady(), Data()), debug=True
    )
    assert tried.step == 5
    assert_close(result.task.model.state_dict(), module.state_dict())


def test_the_older_package_its_own_loaders_a_logger_and_hooks_that_are_not_called():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = toys.net()

        def train_dataloader(self):
            return DataLoader(toys.points(8), 4, shuffle=True)

        def training_step(self, batch):
            self.logger.log_metrics({"size": len(batch[0])}, step=self.global_step)
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1)

        def backward(self, loss): ...

        def training_epoch_end(self, outputs): ...

    hooks = ["backward", "training_epoch_end"]
    with pytest.raises(runner.InputError, match=re.escape(f"ignore_hooks={hooks}")):
        runner.fit(toys.bare(train={"epochs": 1}), task=Lightning(Old()))
    result = runner.fit(toys.bare(train={"epochs": 1}), task=Lightning(module := Old(), ignore_hooks=hooks))
    assert curve(result.run_dir, "train/size") == [4, 4]
    with pytest.raises(RuntimeError, match="not attached"):
        _ = module.trainer


class Collecting(Module):
    """It keeps outputs as tutorials do: in a list that an epoch's start makes, in a dict, and for each loader."""

    def __init__(self):
        super().__init__("bare")
        self.by_name, self.by_set, self.total = defaultdict(list), [[], []], torch.zeros(())
        self.counts = nn.ModuleList(torchmetrics.SumMetric() for _ in range(2))

    def on_train_epoch_start(self):
        self.sizes = []

    def training_step(self, batch):
        self.sizes.append(len(batch[0]))
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.by_name["x"].append(batch[0][:, 0])
        self.by_set[dataloader_idx].extend(batch[1].tolist())
        self.total += 1
        self.counts[dataloader_idx].update(len(batch[0]))
        self.log_dict({"val_loss": 1.0, "loss": 2.0, "val_count": self.counts[dataloader_idx]})

    def on_validation_epoch_end(self):
        self.seen = torch.cat(self.by_name.pop("x")).tolist(), self.by_set, sum(self.sizes)
        self.by_set = [[], []]


def test_outputs_that_are_kept_by_hand_are_whole_on_every_process(on):
    sets = {"a": toys.points(17, 1), "b": toys.points(8, 2)}

    def fit(stop):
        task, settings = Lightning(Collecting(), Data()), config(epochs=2) | {"eval": {}}
        del settings["task"]
        result = runner.fit(settings, task=task, val=sets, test={}, callbacks=[toys.interrupt_at(stop)])
        return getattr(task.model, "seen", None), result.metrics

    on(2, lambda: fit(2))
    for seen, metrics in on(2, lambda: fit(99)):
        x = torch.cat([2 * each.tensors[0][:, 0] for each in sets.values()])
        assert seen == (x.tolist(), [each.tensors[1].tolist() for each in sets.values()], 55)
        assert [metrics[f"val/{name}"] for name in ("loss", "loss_2", "0/count", "1/count")] == [1, 2, 17, 8]


class Summing(Module):
    def __init__(self):
        super().__init__("bare")
        self.total, self.rows, self.kept = 0, torchmetrics.SumMetric(), []

    def training_step(self, batch, index):
        self.rows.update(len(batch[0]))
        self.kept.append(len(batch[0]))
        self.total += len(batch[0])
        self.log("rows_by_hand", len(batch[0]), reduce_fx="sum", on_epoch=True)
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.log_dict({"rows": self.rows.compute(), "kept": sum(self.kept), "total": self.total})


def test_an_epochs_lists_sums_and_metrics_are_whole_after_a_resume(on):
    def fit(module, stop=None, *overrides):
        settings = toys.bare(data={"batch_size": 8, "micro_batch_size": 2}, train={"epochs": 1})
        given = {"task": Lightning(module()), "train": toys.points(40), "callbacks": [toys.interrupt_at(stop)]}
        return runner.fit(settings, overrides=overrides, **given).metrics

    on(3, lambda: fit(Summing, 1))
    on(2, lambda: fit(Summing, 3))
    metrics = fit(Summing)
    names = ("rows", "kept", "total", "rows_by_hand_epoch", "rows_by_hand")
    assert [metrics[f"train/{name}"] for name in names] == [40, 40, 40, 40, 8]


def test_a_collate_function_reaches_every_set_and_the_test_is_set_up_apart():
    class ByStage(Data):
        def setup(self, stage):
            self.train = self.val = toys.points(55 if stage == "fit" else 3)

    def zeros(samples):
        return torch.zeros(len(samples), 5), torch.zeros(len(samples), dtype=torch.long)

    task = Lightning(Module(), data := ByStage())
    result = runner.fit(config(epochs=1), task=task, val=toys.points(5), collate=zeros)
    assert result.metrics["val/loss"] == pytest.approx(-task.model(torch.zeros(1, 5)).log_softmax(1)[0, 0].item())
    assert len(data.train) == 55
