"""A user's own Trainer, callbacks, hooks that shape the result and manual optimization, beside Lightning itself."""

import copy
import warnings
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, Subset

import runner
from runner.tasks import Lightning
from tests.support import toys
from tests.support.runs import assert_close, curve, weights

pytestmark = pytest.mark.slow


class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = toys.net()

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), 0.3, momentum=0.5)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8)]

    def train_dataloader(self):
        return DataLoader(toys.points(48), 8)

    def val_dataloader(self):
        return DataLoader(toys.points(20, 1), 8)


def trainer_of(**options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    has_writer = any(isinstance(each, callbacks.Checkpoint) for each in options.get("callbacks", ()))
    usual = {"accelerator": "cpu", "max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": has_writer}
    return lightning.Trainer(**quiet | usual | options)


def theirs(kind, **options):
    trainer = trainer_of(**options)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(kind())
    return trainer


def ours(kind, *overrides, stop=None, handlers=(), **options):
    task = Lightning(kind(), trainer=trainer_of(**options))
    config = {"log": {"every_steps": 1, "wandb": {"mode": "disabled"}}, "train": {"device": "cpu"}}
    return runner.fit(config, task=task, overrides=overrides, callbacks=[toys.interrupt_at(stop), *handlers])


def assert_same_weights(run_dir, trainer):
    assert_close(weights(run_dir), {f"model.{key}": each for key, each in trainer.model.state_dict().items()})


def assert_as_lightning(on, kind, options=dict, stops=(4, 12), overrides=()):
    """On one process, and on two with resumes within an epoch and at its end. Returns Lightning's Trainer."""
    trainer = theirs(kind, **options())
    assert_same_weights(ours(kind, "name=alone", *overrides, **options()).run_dir, trainer)
    for stop in (*stops, None):
        on(2, lambda stop=stop: ours(kind, "name=moved", *overrides, stop=stop, **options()).step)
    assert_same_weights("runs/moved", trainer)
    return trainer


# The Trainer's arguments


class ByBatchIndex(Base):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + batch_idx / self.trainer.num_training_batches) + 0 * self.trainer.max_epochs


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": None, "max_steps": 14, "gradient_clip_val": 0.1},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        {"limit_train_batches": 4, "accumulate_grad_batches": 2},
        {"limit_train_batches": 0.5, "limit_val_batches": 0},
    ],
    ids=str,
)
def test_a_trainers_arguments_give_its_weights(on, options):
    assert_as_lightning(on, ByBatchIndex, lambda: options, stops=(4,))


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 4},
        {"val_check_interval": 0.5, "accumulate_grad_batches": 3},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_validation_comes_when_the_trainer_has_it_and_after_the_last_step(options):
    class Noting(lightning.Callback):
        def __init__(self):
            self.steps = []

        def on_validation_end(self, trainer, module):
            self.steps.append(trainer.global_step)

    last = theirs(Base, callbacks=[expected := Noting()], **options).global_step
    ours(Base, callbacks=[actual := Noting()], **options)
    assert actual.steps == sorted({*expected.steps, last})


class Scaling(Base):
    def configure_optimizers(self):
        self.seen = self.trainer.world_size, len(self.trainer.train_dataloader), self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Bucketed(Base):
    def train_dataloader(self):
        return DataLoader(toys.points(48), batch_sampler=BatchSampler(SequentialSampler(range(48)), 8, False))


def test_devices_and_nodes_give_the_global_batch_and_the_config_wins(capsys):
    layout = {"devices": 2, "num_nodes": 3, "strategy": "ddp", "accumulate_grad_batches": 1, "max_epochs": 2}
    result = ours(Scaling, **layout)
    assert result.task.model.seen == (6, 1, 2)
    reference = theirs(Base, accumulate_grad_batches=6, max_epochs=2)
    assert_same_weights(result.run_dir, reference)
    assert_same_weights(ours(Bucketed, "name=bucketed", **layout).run_dir, reference)
    own = ours(Scaling, "name=own", "data.batch_size=24", "train.epochs=4", **layout)
    assert own.task.model.seen == (1, 2, 8)
    assert "train.epochs=4, so the Trainer's max_epochs is not used" in capsys.readouterr().out


def test_the_trainers_precision_counts_unless_the_config_has_one():
    seen = []
    note = runner.on("before_run", lambda run: seen.append(run.config.train.precision))
    ours(Base, precision="bf16-mixed", max_epochs=1, handlers=[note])
    ours(Base, "name=other", "train.precision=fp32", precision="bf16-mixed", max_epochs=1, handlers=[note])
    assert seen == ["bf16", "fp32"]


def test_a_trainer_in_a_config_goes_on_from_the_runs_own_config():
    trainer = {"_target_": f"{__name__}.trainer_of", "accumulate_grad_batches": 2, "limit_train_batches": 4}
    task = {"_target_": "runner.tasks.Lightning", "module": {"_target_": f"{__name__}.Base"}, "trainer": trainer}
    config = {"task": task, "optimizer": {"lr": 0.3}, "log": {"wandb": {"mode": "disabled"}}}
    run_dir = runner.fit(config, callbacks=[toys.interrupt_at(3)]).run_dir
    assert runner.fit(run_dir / "config.yaml").step == 6
    assert_same_weights(run_dir, theirs(Base, accumulate_grad_batches=2, limit_train_batches=4))


class Stretching(lightning.Callback):
    def on_train_start(self, trainer, module):
        trainer.fit_loop.max_epochs += 1


@pytest.mark.parametrize(
    ("options", "overrides", "named"),
    [
        ({"precision": "64-true"}, [], "precision=64-true"),
        ({"fast_dev_run": True}, [], "fast_dev_run"),
        ({"overfit_batches": 2}, [], "overfit_batches"),
        ({"val_check_interval": "00:00:01:00"}, [], "val_check_interval"),
        ({"max_epochs": -1}, [], "no length"),
        ({"callbacks": [callbacks.GradientAccumulationScheduler({1: 2})]}, [], "data.batch_schedule"),
        ({"callbacks": [Stretching()]}, [], "trainer.max_epochs"),
        ({"callbacks": [callbacks.WeightAveraging()]}, ["train.strategy=fsdp"], "WeightAveraging needs whole"),
        ({"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, ["train.strategy=fsdp"], "Clipping by value"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, overrides, named):
    with pytest.raises(runner.InputError, match=named):
        ours(Base, *overrides, **options)


# Hooks


class Hooked(Base):
    """Each hook leaves its mark on the weights, and their order matters."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.net(batch[0]) - self.teacher(batch[0])).square().mean()

    def on_before_zero_grad(self, optimizer):
        for average, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.3)

    def on_after_backward(self):
        self.net[0].weight.grad *= 3

    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad[:, :2] = 0

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        if self.current_epoch != 1:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if self.global_step < 5:
            optimizer.param_groups[0]["lr"] = 0.06 * (self.global_step + 1)
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(closure=optimizer_closure)


class SharpnessAware(Base):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        climbs = [0.05 * each.grad for each in self.parameters()]
        for each, climb in zip(self.parameters(), climbs, strict=True):
            each.data += climb
        optimizer_closure()
        for each, climb in zip(self.parameters(), climbs, strict=True):
            each.data -= climb
        optimizer.step()


class EndingEarly(Base):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 + self.current_epoch else None

    def configure_optimizers(self):
        return SGD(self.parameters(), 0.3)


@pytest.mark.parametrize(("kind", "stops"), [(Hooked, (4, 12)), (SharpnessAware, (4,)), (EndingEarly, (2, 4))])
def test_hooks_that_shape_the_result(on, kind, stops):
    assert_as_lightning(on, kind, lambda: {"gradient_clip_val": 0.3}, stops)


def test_optimizer_hooks_in_an_exact_run_and_left_out_under_fsdp():
    exact = ours(Hooked, "train.exact=true", "data.micro_batch_size=3", gradient_clip_val=0.3)
    assert_same_weights(exact.run_dir, theirs(Hooked, gradient_clip_val=0.3))
    with pytest.raises(runner.InputError, match=r"ignore_hooks=\['optimizer_step'\]"):
        ours(SharpnessAware, "name=sharded", "train.strategy=fsdp")
    task = Lightning(SharpnessAware(), trainer=trainer_of(), ignore_hooks=["optimizer_step"])
    assert_same_weights(runner.fit(toys.bare(name="ignored", train={}), task=task).run_dir, theirs(Base))


class Parts(Base):
    def train_dataloader(self):
        return DataLoader(Subset(toys.points(99), range(9 * self.current_epoch, 24 + 20 * self.current_epoch)), 8)

    def val_dataloader(self):
        return DataLoader(toys.points(20, self.current_epoch), 8)


@pytest.mark.parametrize("every", [0, 1, 2])
def test_loaders_are_made_anew_as_the_trainer_says(on, every):
    options = {"reload_dataloaders_every_n_epochs": every, "max_epochs": 4}
    trainer = assert_as_lightning(on, Parts, lambda: options, stops=(3, 7, 8))
    assert curve("runs/moved", "val/loss")[-1] == pytest.approx(trainer.callback_metrics["val_loss"].item(), abs=1e-5)


def test_with_no_trainer_a_loader_that_reads_the_epoch_is_made_in_each():
    result = runner.fit(toys.bare(train={"epochs": 3}), task=Lightning(Parts()))
    assert_same_weights(result.run_dir, theirs(Parts, reload_dataloaders_every_n_epochs=1))


def test_a_resume_is_refused_if_a_reloaded_loader_cannot_be_had_again():
    class Growing(Base):
        def train_dataloader(self):
            return DataLoader(toys.points(24, seed=self.global_step), 8)

    ours(Growing, stop=4, reload_dataloaders_every_n_epochs=1)
    with pytest.raises(runner.InputError, match="other data for epoch 1"):
        ours(Growing, reload_dataloaders_every_n_epochs=1)


class Counting(Base):
    def __init__(self):
        super().__init__()
        self.rows, self.largest, self.last, self.helper = 0, -np.inf, torch.zeros(()), nn.Module()
        self.by_class, self.table, self.helper.seen = defaultdict(int), np.zeros(3), []
        self.register_buffer("total", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", self.loss(batch))
        for name in ("sum", "max", "min"):
            self.log(f"val_{name}", getattr(x[:, 0], name)(), reduce_fx=name)
        self.rows += len(x)
        self.total += x.sum()
        self.largest = max(self.largest, x.max().item())
        self.last = x[-1, 0]
        self.helper.seen += y.tolist()
        for label in y.tolist():
            self.by_class[label] += 1
            self.table[label] += 2

    def on_validation_epoch_end(self):
        self.report()
        self.rows = 0
        self.total.zero_()

    def report(self):
        values = {"rows": self.rows, "total": self.total, "largest": self.largest, "last": self.last}
        values |= {"order": np.dot(self.helper.seen, range(len(self.helper.seen))), "table": self.table[1]}
        self.log_dict({f"val_{name}": float(value) for name, value in (values | {"class": self.by_class[2]}).items()})


@pytest.mark.parametrize(("processes", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_what_steps_add_up_is_over_all_batches(on, processes, strategy):
    expected = {key: each.item() for key, each in theirs(Counting, max_epochs=2).callback_metrics.items()}
    del expected["train_loss"]
    for metrics in on(processes, lambda: ours(Counting, f"train.strategy={strategy}", max_epochs=2).metrics):
        assert {key: metrics[key.replace("_", "/")] for key in expected} == pytest.approx(expected, abs=1e-5)


class Smoothing(Base):
    smooth = None

    def on_validation_epoch_start(self):
        self.smooth = 0.0

    def validation_step(self, batch, batch_idx):
        self.smooth = 0.9 * self.smooth + self.loss(batch).item()

    def on_validation_epoch_end(self):
        self.log("val_loss", self.smooth)


class Annealing(Base):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(batch) * min(1, self.calls / 9)

    def on_train_epoch_end(self):
        self.log("calls", float(self.calls))


def test_a_number_that_is_no_sum_is_refused_and_a_count_of_steps_is_left_alone(on):
    with pytest.raises(runner.InputError, match="Steps change smooth"):
        on(2, lambda: ours(Smoothing, "name=smooth").step)
    assert_as_lightning(on, Annealing, stops=(4,))


# Manual optimization


class Adversarial(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.calls = 0

    def training_step(self, batch, batch_idx):
        maker, judge = self.optimizers()
        self.calls += 1
        self.toggle_optimizer(judge)
        real, fake = nn.functional.one_hot(batch[1], 3).float(), self.net(batch[0]).softmax(1)
        judge.zero_grad()
        self.manual_backward(nn.functional.softplus(self.critic(fake.detach()) - self.critic(real)).mean())
        self.clip_gradients(judge, 0.1, "norm")
        judge.step()
        self.untoggle_optimizer(judge)

        with maker.toggle_model():  # its gradient is accumulated over five steps, also across an epoch's end
            loss = -self.critic(self.net(batch[0]).softmax(1)).mean() / (1 + self.global_step / 9)
            self.manual_backward(loss)
        self.log("maker_loss", loss)
        if self.calls % 5 == 0:
            maker.step()
            maker.zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        maker = SGD(self.net.parameters(), 0.5, momentum=0.5)
        return [maker, Adam(self.critic.parameters(), 0.02)], [lr_scheduler.StepLR(maker, 1, 0.7)]

    def train_dataloader(self):
        return DataLoader(toys.points(41), 8)  # the last batch leaves a process idle


@pytest.mark.parametrize("options", [{}, {"limit_val_batches": 0, "max_steps": 17}], ids=str)
def test_manual_optimization(on, options):
    assert_as_lightning(on, Adversarial, lambda: options)
    assert curve("runs/moved", "train/maker_loss") == pytest.approx(curve("runs/alone", "train/maker_loss"), abs=1e-5)


def test_manual_optimization_says_what_it_cannot_do(on):
    class Normed(Adversarial):
        def __init__(self):
            super().__init__()
            self.net = toys.net(batchnorm=True)

        def train_dataloader(self):
            return DataLoader(toys.points(40), 8)

    with pytest.raises(runner.InputError, match="only one micro-batch"):
        ours(Adversarial, "data.micro_batch_size=4")
    with pytest.raises(runner.InputError, match="Manual optimization cannot be used under fsdp"):
        ours(Adversarial, "name=sharded", "train.strategy=fsdp")
    with pytest.raises(runner.InputError, match="8 to keep each batch whole"):
        on(2, lambda: ours(Normed, "name=cut").step)
    assert_as_lightning(on, Normed, overrides=["data.micro_batch_size=8"])


# Callbacks


class Averaging(lightning.Callback):
    """As users write one: no state_dict, a copy that a start hook makes, and a counter."""

    def on_fit_start(self, trainer, module):
        self.average, self.count = copy.deepcopy(module.net), 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count += 1
        assert torch.isfinite(trainer.callback_metrics["train_loss"])
        for average, weight in zip(self.average.parameters(), module.parameters(), strict=True):
            average.data.lerp_(weight.data, 1 / self.count)

    def on_train_end(self, trainer, module):
        module.net.load_state_dict(self.average.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        Averaging,
        lambda: callbacks.EMAWeightAveraging(decay=0.7),
        lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=3),
    ],
    ids=["own", "ema", "swa"],
)
def test_weight_averaging(on, make):
    trainer = assert_as_lightning(on, Base, lambda: {"callbacks": [make()], "max_epochs": 4}, stops=(4, 9, 12))
    assert curve("runs/moved", "val/loss")[-1] == pytest.approx(trainer.callback_metrics["val_loss"].item(), abs=1e-5)


def test_checkpoints_offer_the_average_and_a_stop_waits_until_the_weights_are_back():
    class Stopping(callbacks.EMAWeightAveraging):
        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            if trainer.global_step == 6:
                runs[0].interrupt()

    runs = []
    note = runner.on("before_run", runs.append)
    assert ours(Base, callbacks=[Stopping(decay=0.7)], handlers=[note]).status == "interrupted"
    run_dir = ours(Base, callbacks=[Stopping(decay=0.7)]).run_dir
    trainer = theirs(Base, callbacks=[callbacks.EMAWeightAveraging(decay=0.7)])
    assert_same_weights(run_dir, trainer)
    assert_close(runner.load_task(run_dir, task=Lightning(Base())).model.state_dict(), trainer.model.state_dict())


class Worsening(Base):
    def on_validation_epoch_end(self):
        self.log("score", [1.0, 3.0, 2.0, 2.5, 2.0, 1.0, 9.0][self.current_epoch])

    @classmethod
    def watched(cls, folder, **options):
        writer = callbacks.ModelCheckpoint(folder, "{epoch}-{score:.1f}", "score", mode="max", save_top_k=2)
        return {
            "callbacks": [callbacks.EarlyStopping("score", mode="max", patience=2), writer],
            "max_epochs": 7,
            **options,
        }


@pytest.mark.parametrize(("strategy", "least"), [("ddp", None), ("fsdp", 5)])
def test_early_stopping_and_checkpoint_files(on, strategy, least):
    trainer = theirs(Worsening, **Worsening.watched("theirs", min_epochs=least))

    def fit(stop):
        options = Worsening.watched("ours", min_epochs=least)
        return ours(Worsening, f"train.strategy={strategy}", stop=stop, **options).best, options["callbacks"][
            1
        ].best_model_path

    on(2, lambda: fit(20))
    (best, path), _ = on(2, lambda: fit(None))
    assert curve("runs/run", "step")[-1] == trainer.global_step == 6 * (least or 4)
    assert (best["value"], best["epoch"]) == (3.0, 1)
    assert sorted(each.name for each in Path("ours").iterdir()) == ["epoch=1-score=3.0.ckpt", "epoch=3-score=2.5.ckpt"]
    expected = Worsening.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_close(Worsening.load_from_checkpoint(path).state_dict(), expected.state_dict())


def test_the_default_checkpoint_file_is_in_the_run_folder_and_the_modules_own_callbacks_run():
    class Own(Base):
        def configure_callbacks(self):
            return Averaging()

        def on_fit_start(self):
            nn.init.ones_(self.net[0].bias)

    ours(Own, stop=4, max_steps=8, enable_checkpointing=True)
    run_dir = ours(Own, max_steps=8, enable_checkpointing=True).run_dir
    assert [each.name for each in (run_dir / "lightning/checkpoints").iterdir()] == ["epoch=1-step=8.ckpt"]
    assert_same_weights(run_dir, theirs(Own, max_steps=8))


# One value of the optimizer


def tuned(rate, decay):
    class Tuned(Base):
        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[3].parameters(), "lr": rate / 2}]
            groups[1]["weight_decay"] = 0
            optimizer = SGD(groups, rate, weight_decay=decay)
            phases = [
                lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
                lr_scheduler.CosineAnnealingLR(optimizer, 14),
            ]
            return [optimizer], [{"scheduler": lr_scheduler.SequentialLR(optimizer, phases, [4]), "interval": "step"}]

    return Tuned


def test_one_value_keeps_the_modules_optimizer_and_schedule():
    for stop in (2, None):
        result = ours(tuned(0.1, 0.01), "optimizer.lr=0.4", "optimizer.weight_decay=0.1", stop=stop)
    assert_same_weights(result.run_dir, theirs(tuned(0.4, 0.1)))
    with pytest.raises(runner.InputError, match=r"optimizer\.betas is no setting of the module's SGD"):
        ours(Base, "name=other", "optimizer.betas=[0.9,0.9]")
    with pytest.raises(runner.InputError, match="optimizer_step has rates of its own"):
        ours(Hooked, "name=other", "optimizer.lr=0.1")


def test_a_test_loader_that_lightnings_fit_never_asked_for_may_be_missing():
    class Untested(Base):
        error = NotImplementedError

        def test_step(self, batch): ...

        def test_dataloader(self):
            raise self.error

    assert ours(Untested, max_epochs=1).status == "finished"
    Untested.error = FileNotFoundError
    with pytest.raises(FileNotFoundError, match="add test_dataloader to ignore_hooks"):
        ours(Untested, "name=other")
    task = Lightning(Untested(), ignore_hooks=["test_dataloader"])
    assert runner.fit(toys.bare(name="other", train={"epochs": 1}), task=task).status == "finished"


class Annealer:
    factor = 1.0


class Annealed(Base):
    def __init__(self):
        super().__init__()
        self.annealer, self.hidden = Annealer(), {Annealer()}  # no search of attributes looks into a set
        self.test_dataloader = super().test_dataloader

    def on_train_batch_start(self, batch, batch_idx):
        for annealer in (self.annealer, *self.hidden):
            annealer.factor *= 0.9

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.annealer.factor * next(iter(self.hidden)).factor

    def test_step(self, batch): ...

    def on_save_checkpoint(self, checkpoint):
        (checkpoint["hidden"],) = self.hidden
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["more"] = 1

    def on_load_checkpoint(self, checkpoint):
        self.hidden = {checkpoint["hidden"]}


def test_objects_with_state_outlast_a_resume():
    ours(Annealed, stop=4)
    assert_same_weights(ours(Annealed).run_dir, theirs(Annealed))


def test_all_gather_on_a_part_of_a_batch_is_refused_by_name(on):
    class Gathering(Base):
        def training_step(self, batch, batch_idx):
            return self.all_gather(self.net(batch[0]), sync_grads=True).flatten(0, 1).logsumexp(0).mean()

    with pytest.raises(runner.InputError, match="all_gather"):
        on(2, lambda: ours(Gathering).step)


# Further habits


class Starting(Base):
    """Its start hooks read the first weights, and set what later changes."""

    def __init__(self, beta=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("factor", torch.zeros(()))
        self.least = torchmetrics.MinMetric()

    def on_train_start(self):
        self.first = [each.detach().clone() for each in self.parameters()]
        self.factor.fill_(0.5)
        self.least.reset()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    def training_step(self, batch, batch_idx):
        pull = sum((each - first).square().sum() for each, first in zip(self.parameters(), self.first, strict=True))
        return self.factor * self.loss(batch) + self.hparams.beta * pull

    def on_train_epoch_end(self):
        self.least.update(self.current_epoch)
        self.factor += 0.4 + self.least.compute()
        self.hparams.beta += 0.1


def watching(on_epoch):
    class Watching(Base):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train_loss", loss + (batch_idx == 5) * 0.3 * self.current_epoch, on_epoch=on_epoch)
            return loss

        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), 0.3)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "train_loss"}

    return Watching


def test_start_hooks_and_changed_hparams_give_the_unbroken_run(on):
    assert_as_lightning(on, Starting, stops=(8, 12))


@pytest.mark.parametrize("on_epoch", [False, True])
def test_a_watched_training_value_is_the_one_that_lightning_watches(on, on_epoch):
    def options():
        return {"max_epochs": 8, "callbacks": [callbacks.EarlyStopping("train_loss", patience=2)]}

    assert assert_as_lightning(on, watching(on_epoch), options, stops=(8, 12)).global_step < 48


class Reporting(Base):
    def __init__(self):
        super().__init__()
        self.accuracy, self.val_total, self.seen = torchmetrics.Accuracy("multiclass", num_classes=3), 0.0, ()

    def training_step(self, batch, batch_idx):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("train_acc", self.accuracy, on_step=False, on_epoch=True)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("index", float(batch_idx), on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.seen += tuple(self.trainer.callback_metrics[name].item() for name in ("train_acc", "index", "val_loss"))

    def validation_step(self, batch, batch_idx):
        self.val_total += self.loss(batch).item() * (1 + batch_idx)

    def on_validation_epoch_end(self):
        stage = "val"
        self.log("val_loss", getattr(self, f"{stage}_total") / self.trainer.num_val_batches[0])


def test_hooks_read_the_values_that_lightning_shows_them(on):
    expected = theirs(Reporting).model.seen
    on(2, lambda: ours(Reporting, stop=8).step)
    for seen in on(2, lambda: ours(Reporting).task.model.seen):
        assert seen == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("hook", "action", "named"),
    [
        ("on_train_epoch_end", lambda self: self.trainer.strategy.setup_optimizers(self.trainer), "replaced"),
        (
            "on_train_epoch_end",
            lambda self: self.trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
            "group was added",
        ),
        ("on_train_batch_start", lambda self, batch, index: batch[0].mul_(2), "on_after_batch_transfer"),
    ],
)
def test_a_hook_whose_change_would_be_lost_is_refused(hook, action, named):
    with pytest.raises(runner.InputError, match=named):
        ours(type("Changing", (Base,), {hook: action}), accumulate_grad_batches=2)


class InASet(Base):
    def on_validation_epoch_start(self):
        self.labels = set()

    def validation_step(self, batch, batch_idx):
        self.labels.update(batch[1].tolist())

    def on_validation_epoch_end(self):
        self.log("val_loss", float(len(self.labels)))


class ByBatches(Base):
    def on_train_epoch_start(self):
        self.total = 0.0

    def training_step(self, batch, batch_idx):
        self.total += self.loss(batch).item()
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("mean", self.total / self.trainer.num_training_batches)


@pytest.mark.parametrize(("kind", "named"), [(InASet, "Steps change labels"), (ByBatches, "number of whole batches")])
def test_what_several_processes_cannot_put_together_is_refused(on, kind, named):
    with pytest.raises(runner.InputError, match=named):
        on(2, lambda: ours(kind).step)
