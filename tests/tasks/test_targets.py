"""`Supervised` on the shapes and types of prediction and target that people have."""

import pytest
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchmetrics import MeanAbsoluteError, R2Score, classification

import runner
from tests.support import plain

X = plain.X
YES = X[:, 0] > 0
CLASSES = (X[:, 0] > 0).long() + (X[:, 1] > 0)
TOKENS = (X[:, :5] > 0).long()


def validated(model, loss, target, metrics=()):
    """The metrics of an untrained model, on batches that are cut unevenly."""
    config = plain.config(1, data={"micro_batch_size": 3}, optimizer={"name": "SGD", "lr": 0})
    data = TensorDataset(X, target)
    return runner.fit(config, task=runner.tasks.Supervised(model, loss, metrics), train=data, val=data).metrics


@pytest.mark.parametrize("target", [X[:, 0], X[:, :1], X[:, 0].double(), CLASSES])
@pytest.mark.parametrize("loss", ["mse", "l1", "smooth_l1", "huber"])
def test_a_regression_is_never_broadcast(loss, target):
    model = nn.Linear(8, 1)
    metrics = validated(model, loss, target, {"r2": R2Score(), "mae": MeanAbsoluteError()})
    pair = model(X).detach().flatten(), target.flatten().float()
    assert metrics["val/loss"] == pytest.approx(getattr(functional, f"{loss}_loss")(*pair).item())
    assert metrics["val/r2"] == pytest.approx(R2Score()(*pair).item(), rel=1e-4)


@pytest.mark.parametrize("target", [YES, YES.long(), YES.float()[:, None], YES.double()])
@pytest.mark.parametrize(
    "loss", ["bce", "bce_with_logits", "mse", lambda p, y: (p.flatten() - y.flatten() * 1).abs().mean()]
)
def test_yes_or_no_from_probabilities_and_from_logits(loss, target):
    linear = nn.Linear(8, 1)
    model = linear if loss == "bce_with_logits" else nn.Sequential(linear, nn.Sigmoid())
    metrics = validated(model, loss, target, {"accuracy": "accuracy", "auroc": classification.BinaryAUROC()})
    logits = linear(X).detach().flatten()
    assert metrics["val/accuracy"] == pytest.approx(((logits > 0) == YES).float().mean().item())
    assert metrics["val/auroc"] == pytest.approx(classification.BinaryAUROC()(logits.sigmoid(), YES.long()).item())


@pytest.mark.parametrize(
    "target", [CLASSES[:, None], CLASSES.int(), CLASSES.byte(), functional.one_hot(CLASSES).double()]
)
def test_classes_as_a_column_in_any_integer_type_or_one_hot(target):
    model = nn.Linear(8, 3)
    metrics = validated(model, "cross_entropy", target, ["accuracy", classification.MulticlassF1Score(3)])
    logits = model(X).detach()
    assert metrics["val/loss"] == pytest.approx(functional.cross_entropy(logits, CLASSES).item())
    assert metrics["val/accuracy"] == pytest.approx((logits.argmax(1) == CLASSES).float().mean().item())
    assert metrics["val/MulticlassF1Score"] == pytest.approx(
        classification.MulticlassF1Score(3)(logits, CLASSES).item()
    )


@pytest.mark.parametrize("shape", [(5, 2), (2, 5)])
def test_a_sequences_classes_in_the_last_dimension_or_the_second(shape):
    model = nn.Sequential(nn.Linear(8, 10), nn.Unflatten(1, shape))
    metrics = validated(model, "cross_entropy", TOKENS, ["accuracy"])
    logits = model(X).detach().movedim(shape.index(2) + 1, 1)
    assert metrics["val/loss"] == pytest.approx(functional.cross_entropy(logits, TOKENS).item())
    assert metrics["val/accuracy"] == pytest.approx((logits.argmax(1) == TOKENS).float().mean().item())


@pytest.mark.parametrize(
    ("width", "loss", "target", "message"),
    [
        (3, "mse", X[:, :1], r"predicts \[3, 3\] values, and the target has \[3, 1\]"),
        (1, "cross_entropy", YES.float()[:, None], "use the loss bce_with_logits"),
        (3, "cross_entropy", CLASSES.float(), "For classes, give integers"),
    ],
)
def test_what_torch_would_get_wrong_or_explain_badly_is_refused(width, loss, target, message):
    with pytest.raises(runner.InputError, match=message):
        validated(nn.Linear(8, width), loss, target)
