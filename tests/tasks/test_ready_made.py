"""The ready-made tasks."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.tasks import ModelLoss, Supervised, WholeGraph
from tests.support import toys
from tests.support.runs import assert_close, weights

ONE_STEP = toys.bare(
    data={"batch_size": 12, "micro_batch_size": 5},
    train={"steps": 1},
    optimizer={"name": "SGD", "lr": 1},
    schedule={"name": "constant"},
)


def after_one_step(task, loss):
    gradients = torch.autograd.grad(loss, list(task.parameters()))
    return task.state_dict() | {
        name: each - gradient for (name, each), gradient in zip(task.named_parameters(), gradients, strict=True)
    }


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        ("cross_entropy", functional.cross_entropy),
        ("torch.nn.functional.nll_loss", functional.nll_loss),
        (functional.cross_entropy, functional.cross_entropy),
        (weighted := nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.5])), weighted),
    ],
)
def test_supervised_losses_are_means_over_the_global_batch(fit_on, loss, plain):
    task, data = Supervised(toys.net(), loss), toys.points(12)
    x, y = data.tensors
    y[1:4] = -100
    assert_close(
        weights(fit_on(2, ONE_STEP, task=task, train=data).run_dir), after_one_step(task, plain(task.model(x), y))
    )


class OwnLoss(nn.Linear):
    def __init__(self, wrap):
        super().__init__(5, 3)
        self.wrap = wrap

    def forward(self, x, y):
        return self.wrap(functional.cross_entropy(super().forward(x), y))


@pytest.mark.parametrize(
    "wrap", [lambda loss: loss, lambda loss: (loss, "more"), lambda loss: SimpleNamespace(loss=loss)]
)
@pytest.mark.parametrize(("names", "keys"), [(("x", "y"), None), (("past", "future"), ["past", "future"])])
def test_a_model_with_its_own_loss(wrap, names, keys):
    task, (x, y) = ModelLoss(OwnLoss(wrap), keys), toys.points(12).tensors
    expected = after_one_step(
        task, functional.cross_entropy(functional.linear(x, task.model.weight, task.model.bias), y)
    )
    samples = [{names[1]: label, names[0]: row} for row, label in zip(x, y, strict=True)]
    assert_close(weights(runner.fit(ONE_STEP, task=task, train=samples).run_dir), expected)


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.unused = nn.Parameter(torch.zeros(20)), nn.Parameter(torch.ones(2))

    def forward(self):
        return self.scores * 1


def test_each_edge_of_a_whole_graph_counts_once_an_epoch(fit_on):
    data = WholeGraph.dataset(torch.ones(20), torch.arange(3, 19))
    result = fit_on(2, ONE_STEP, "data.batch_size=4", "train.steps=4", task=WholeGraph(Edges()), train=data)
    # Each edge's gradient is (sigmoid(0) - 1) / 4, once.
    assert weights(result.run_dir)["model.scores"].tolist() == [0] * 3 + [0.125] * 16 + [0]
    assert result.last_loss == result.best_loss == pytest.approx(0.693147)


def test_an_unknown_loss_is_named():
    with pytest.raises(runner.InputError, match=r"no loss crossentropy. Did you mean cross_entropy"):
        Supervised(toys.net(), "crossentropy")


@pytest.mark.parametrize("micro_batch_size", [1, 5])
def test_accuracy_counts_each_label_once_whatever_the_loss_weighs(micro_batch_size):
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 20.0, 3.0]), ignore_index=255)
    task, val = Supervised(toys.net(), loss, "accuracy"), toys.points(40, 1)
    x, y = val.tensors
    y[:3] = 255
    overrides = [f"data.micro_batch_size={micro_batch_size}"]
    metrics = runner.fit(ONE_STEP, overrides=overrides, task=task, train=toys.points(12), val=val).metrics
    assert metrics["val/accuracy"] == pytest.approx((task.model(x).argmax(1) == y)[3:].float().mean().item())
    assert metrics["val/loss"] == pytest.approx(loss(task.model(x), y).item())
    assert sorted(name for name in metrics if name.startswith("val/")) == ["val/accuracy", "val/loss"]


class Unusual(nn.ModuleDict):
    """A container with an `update` of torch's, a sparse buffer, and an object for an output."""

    def __init__(self):
        super().__init__({"layer": nn.Linear(5, 5)})
        self.register_buffer("adjacency", torch.eye(5).to_sparse())

    def forward(self, batch):
        return SimpleNamespace(loss=(self.adjacency @ self["layer"](batch[0]).T).square().mean())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_unusual_module_trains(fit_on, strategy):
    task, data = Unusual(), toys.points(12)
    result = fit_on(2, ONE_STEP, f"train.strategy={strategy}", task=task, train=data)
    assert_close(weights(result.run_dir) | {"adjacency": task.adjacency}, after_one_step(task, task(data.tensors).loss))
