"""Which way a monitored metric is better."""

import pytest
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.tasks.scores import better_direction
from tests.support import plain
from tests.support.runs import curve


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("min", "val/loss val/code/loss val_rmse val/MeanSquaredError val/accuracy_loss val/top1_error"),
        ("max", "val/accuracy val_acc val/acc1 val/F1 val/f1/0 val/mAP50 val/mean_iou val/loss_set/bleu"),
        (None, "score val/elbo val/neg_loss val/accuracy_drop val/loss/mine"),
    ],
)
def test_well_known_names(direction, names):
    assert {better_direction(name, nn.Identity()) for name in names.split()} == {direction}


@pytest.mark.parametrize(
    ("name", "metrics", "best"),
    [
        ("accuracy", ["accuracy"], max),
        ("agreement", {"agreement": torchmetrics.classification.BinaryCohenKappa()}, max),
        ("misses", torchmetrics.MetricCollection({"misses": torchmetrics.classification.BinaryHammingDistance()}), min),
    ],
)
def test_the_best_checkpoint_is_the_best_with_no_mode(name, metrics, best):
    data = TensorDataset(plain.X, plain.X[:, 0] > 0)
    task = runner.tasks.Supervised(nn.Linear(8, 1), "bce_with_logits", metrics)
    result = runner.fit(plain.config(24, eval={"monitor": f"val/{name}"}), task=task, train=data, val=data, test=data)
    scores = curve(result.run_dir, f"val/{name}")
    assert result.metrics[f"test/{name}"] == best(scores) and len(set(scores)) > 1


def test_an_unknown_score_is_refused_before_training():
    with pytest.raises(runner.InputError, match=r"less or more val/elbo is better. Set eval.mode=min or max"):
        runner.fit(plain.config(eval={"monitor": "val/elbo"}), task=plain.Line(), train=plain.DATA, val=plain.DATA)
