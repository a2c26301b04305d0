"""Validation, the best checkpoint, early stopping, the final test and the moving average."""

import pytest
import torch
import torchmetrics
from sklearn import metrics

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, lines, weights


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
