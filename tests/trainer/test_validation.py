"""Validation, the best checkpoint, early stopping, the final test and the moving average."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torchmetrics
from sklearn import metrics

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, history, lines, saved_steps, weights


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 1), ("ddp", 3), ("zero3", 2), ("fsdp", 3)])
def test_whole_set_metrics_are_exact_on_several_sets(fit_on, strategy, processes):
    whole_set = {
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "auc": torchmetrics.AUROC("multiclass", num_classes=3),
    }
    task = runner.tasks.Supervised(toys.net(), metrics={"accuracy": "accuracy", **whole_set})
    tiny = torch.utils.data.TensorDataset(toys.points(5, 7).tensors[0], torch.arange(5) % 3)
    sets = {"large": toys.points(41, 1), "tiny": tiny}  # which leaves a process with no sample
    config = toys.bare(data={"batch_size": 12, "micro_batch_size": 3}, train={"epochs": 2, "strategy": strategy})
    result = fit_on(processes, config, task=task, train=toys.points(30), val=sets)

    task.load_state_dict(weights(result.run_dir))
    for name, data in sets.items():
        x, y = data.tensors
        chances = task.model(x).softmax(1).detach()
        expected = {
            "accuracy": metrics.accuracy_score(y, chances.argmax(1)),
            "f1": metrics.f1_score(y, chances.argmax(1), average="macro"),
            "auc": metrics.roc_auc_score(y, chances, multi_class="ovr"),
        }
        assert {key: result.metrics[f"val/{name}/{key}"] for key in expected} == pytest.approx(expected)
    together = (41 * result.metrics["val/large/loss"] + 5 * result.metrics["val/tiny/loss"]) / 46
    assert result.metrics["val/loss"] == pytest.approx(together)
    assert "train/accuracy" in result.metrics


@pytest.mark.parametrize("classes", [1, 3])
def test_logits_between_0_and_1_are_not_taken_for_probabilities(classes):
    logits = torch.rand(40, classes) * 1.6 - 0.3
    if classes == 1:
        loss, auc, labels = "bce_with_logits", torchmetrics.AUROC("binary"), (torch.arange(40) % 2).float()[:, None]
        expected = metrics.roc_auc_score(labels, logits)
    else:
        loss, auc, labels = "cross_entropy", torchmetrics.AUROC("multiclass", num_classes=3), torch.arange(40) % 3
        expected = metrics.roc_auc_score(labels, logits.softmax(1), multi_class="ovr")
    identity = torch.nn.PReLU(init=1.0)  # which so small a rate leaves alone
    task = runner.tasks.Supervised(identity, loss, {"auc": auc})
    config = toys.bare(data={"batch_size": 4, "micro_batch_size": 1}, train={"steps": 1}, optimizer={"lr": 1e-30})
    data = torch.utils.data.TensorDataset(logits, labels)
    assert runner.fit(config, task=task, train=data, val=data).metrics["val/auc"] == pytest.approx(expected)


def test_early_stopping_resumes_and_the_best_checkpoint_is_tested(fit_on):
    x, y = toys.points(30).tensors
    contrary = torch.utils.data.TensorDataset(x, 2 - y)  # which gets worse as the model learns
    config = toys.bare(
        data={"batch_size": 10},
        train={"epochs": 9},
        eval={"patience": 2},
        optimizer={"lr": 0.05},
        schedule={"name": "constant"},
    )
    objects = {"task": toys.supervised(), "train": toys.points(30), "val": contrary, "test": contrary}
    unbroken = fit_on(2, config, "name=unbroken", **objects)
    assert (unbroken.status, unbroken.step, unbroken.best["step"], unbroken.best_epoch) == ("finished", 9, 3, 0)
    assert unbroken.metrics["test/loss"] == unbroken.best_loss < unbroken.last_loss
    for stop in (7, 99, 99):
        fit_on(2, config, **objects, callbacks=[toys.interrupt_at(stop)])
    assert_same_run("runs/run", "runs/unbroken")
    alone = runner.fit(config | {"name": "alone"}, **objects)
    assert_close(alone.task.state_dict(), weights("runs/unbroken"))


def test_without_validation_the_epochs_training_loss_is_monitored():
    result = runner.fit(toys.language(), overrides=["data.val=null", "log.every_steps=5"])
    losses = [loss for loss, *_ in toys.plain_language()[1]]
    epochs = [sum(losses[start : start + 3]) / 3 for start in range(0, 12, 3)]
    assert (result.last_loss, result.best_loss) == pytest.approx((epochs[-1], min(epochs)), rel=1e-5)
    assert result.best_epoch == result.best["epoch"] == epochs.index(min(epochs))


def test_a_stop_does_not_wait_for_a_long_validation(on):
    def passes_before_the_stop():
        passes = []

        def watch(run):
            run.task.register_forward_hook(
                lambda *_: passes.append(1) or (run.interrupt() if len(passes) == 5 and run.rank else None)
            )

        result = runner.fit(
            toys.noisy(), overrides=["data.val.count=100000"], callbacks=[runner.on("before_eval", watch)]
        )
        return result.status, result.step, len(passes)

    assert on(2, passes_before_the_stop) == [("interrupted", 4, 6)] * 2
    assert curve("runs/run", "val/loss") == []


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_the_moving_average_is_validated_and_loaded(fit_on, strategy):
    torch.manual_seed(0)
    average = toys.Language()

    def follow(task):
        for mean, parameter in zip(average.parameters(), task.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * parameter.data

    task, _ = toys.plain_language(after_step=follow)
    fit_on(2, toys.language(), "train.ema_decay=0.8", f"train.strategy={strategy}", callbacks=[toys.interrupt_at(5)])
    result = fit_on(3, toys.language(), "train.ema_decay=0.8", f"train.strategy={strategy}")
    assert_close(weights(result.run_dir), task.state_dict())
    assert_close(runner.load_task(result.run_dir).state_dict(), average.state_dict())
    expected = average(toys.whole(toys.Sentences(13, seed=1)))["loss"].item()
    assert lines(result.run_dir)[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_best_that_has_no_checkpoint_is_explained_wherever_it_is_used(capsys):
    config = toys.scored(checkpoint={"every_steps": 2, "keep": 3, "keep_best": 0})
    result = runner.fit(config, test=toys.points(5))
    runner.load_task(result.run_dir, "best")
    printed = capsys.readouterr()
    assert printed.err.count("at step 4, but its checkpoint was not kept. step-00000008 takes its place") == 2
    assert "Testing step-00000008" in printed.out and "at step 4. Its checkpoint was not kept" in printed.out


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda path: os.truncate(path / "values.json", 9)])
def test_a_best_that_was_lost_gives_way_to_one_that_can_be_exported(capsys, lose):
    runner.fit(toys.scored(), callbacks=[toys.interrupt_at(7)])
    lose(Path("runs/run/checkpoints/step-00000004"))
    result = runner.fit(toys.scored(), test=toys.points(5))
    printed = capsys.readouterr()
    assert result.best["step"] == 8 and "Testing step-00000008" in printed.out
    assert "The best evaluation so far was at step 4, but its checkpoint" in printed.err


@pytest.mark.parametrize("change", [{"overrides": ["data.limit_val=100"]}, {"val": toys.points(9, seed=5)}])
def test_a_change_of_the_validation_set_does_not_prune_the_best(capsys, change):
    handed = {"val": toys.points(9)} if "val" in change else {}
    runner.fit(toys.scored(), **handed, callbacks=[toys.interrupt_at(7)])
    better = runner.on("after_eval", lambda run: run.log({"score": -run.step}))
    assert runner.fit(toys.scored(), **change, callbacks=[better]).best["step"] == 12
    assert saved_steps("runs/run") == [4, 10, 12]
    assert "The best until now is kept" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("processes", "strategy", "mistake"), [(1, "ddp", "weight"), (1, "ddp", "bug"), (2, "fsdp", "bug")]
)
def test_a_mistake_at_the_first_validation_loses_no_step(fit_on, processes, strategy, mistake):
    class Mistaken(toys.Language):
        def weight(self, batch):
            return 0 if mistake == "weight" and not self.training else super().weight(batch)

        def before_eval(self, run):
            if mistake == "bug" and run.rank == processes - 1:
                raise runner.InputError("a mistake on one rank")

    def fit(task, *overrides):
        return fit_on(processes, toys.language(), f"train.strategy={strategy}", *overrides, task=task)

    torch.manual_seed(0)
    Mistaken.__name__, task = "Language", Mistaken()
    with pytest.raises(runner.InputError, match=r"weight\(\) is 0|a mistake on one rank"):
        fit(task)
    assert saved_steps("runs/run") == [3]
    torch.manual_seed(0)
    mended = toys.Language()
    assert_same_run(fit(mended).run_dir, fit(mended, "name=unbroken").run_dir)
    assert history("runs/run", "start")[-1]["step"] == 3
