"""A mean cross-entropy gives the whole batch's gradient and the whole set's loss, with no `weight`."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import runner
from runner.tasks.losses import linear_cross_entropy
from tests.support import plain, toys
from tests.support.runs import assert_close, assert_same_run, curve, weights

LABELS = torch.randint(4, (30, 6), generator=torch.Generator().manual_seed(1))
LABELS[torch.arange(30) % 8 < 4, 1:] = -100  # short rows and long ones
LABELS[8:12] = -100  # and a micro-batch with none
DATA = TensorDataset(plain.X, LABELS)
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 3.0, 0.7])


class Tagger(nn.Module):
    def __init__(self, kind="ignored"):
        super().__init__()
        self.kind, self.body, self.head = kind, nn.Linear(8, 18), nn.Linear(3, 4)

    def forward(self, batch):
        labels, hidden = batch[1], self.body(batch[0]).view(-1, 6, 3)
        logits = self.head(hidden).transpose(1, 2)
        right = (logits.argmax(1) == labels).sum() / (labels != -100).sum()
        return {"loss": self.loss(hidden, logits, labels), "accuracy": right}

    def loss(self, hidden, logits, labels):
        match self.kind:
            case "ignored":
                return functional.cross_entropy(logits, labels)
            case "class weights":
                return nn.CrossEntropyLoss(CLASS_WEIGHTS.to(logits.device), label_smoothing=0.1)(logits, labels)
            case "padding class":
                return functional.nll_loss(logits.log_softmax(1), labels.clamp(min=0), ignore_index=0)
            case "two heads":
                loss = functional.cross_entropy(logits, labels)
                loss += 0.4 * functional.cross_entropy(2 * logits, labels)
                return loss
            case "penalty":
                penalty = sum(parameter.square().sum() for parameter in self.parameters())
                return 0.5 * functional.cross_entropy(logits, labels) + 0.01 * penalty
            case "lean":
                return linear_cross_entropy(hidden, self.head, labels)
            case "each sample's mean":
                losses = [functional.cross_entropy(*pair) for pair in zip(logits.mT, labels.abs() % 4, strict=True)]
                return sum(losses) / len(losses)


KINDS = ["ignored", "class weights", "padding class", "two heads", "penalty", "lean", "each sample's mean"]


def assert_as_plain(result, kind, tolerance=1e-5):
    task = plain.seeded(Tagger, kind)
    first_losses = [task(DATA[:8])["loss"].item()]
    assert_close(weights(result.run_dir), plain.loop(task, data=DATA), tolerance)
    assert curve(result.run_dir)[:1] == pytest.approx(first_losses, abs=tolerance)
    expected = task(DATA[:])
    assert result.metrics["val/loss"] == pytest.approx(expected["loss"].item(), abs=tolerance)
    return expected


@pytest.mark.parametrize("size", [1, 3, 4, None])
@pytest.mark.parametrize("kind", KINDS)
def test_any_cut_gives_the_whole_batchs_gradient_and_the_whole_sets_loss(kind, size):
    config = plain.config(data={"micro_batch_size": size})
    result = runner.fit(config, task=plain.seeded(Tagger, kind), train=DATA, val=DATA)
    expected = assert_as_plain(result, kind)
    if kind in ("ignored", "class weights"):
        assert result.metrics["val/accuracy"] == pytest.approx(expected["accuracy"].item())


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 3), ("zero2", 2), ("zero3", 2), ("fsdp", 2)])
def test_so_does_any_strategy_through_a_resume(fit_on, strategy, processes):
    for stop in (3, None):
        objects = {"task": plain.seeded(Tagger, "class weights"), "train": DATA, "val": DATA}
        result = fit_on(
            processes, plain.config(train={"strategy": strategy}), callbacks=[toys.interrupt_at(stop)], **objects
        )
    assert_as_plain(result, "class weights")


def test_clipping_sees_the_whole_batchs_gradient():
    config = plain.config(train={"clip_grad_norm": 0.05})
    whole = runner.fit(config, overrides=["name=whole"], task=plain.seeded(Tagger), train=DATA)
    cut = runner.fit(config, overrides=["data.micro_batch_size=3"], task=plain.seeded(Tagger), train=DATA)
    assert_close(weights(cut.run_dir), weights(whole.run_dir))
    assert curve(cut.run_dir, "train/grad_norm") == pytest.approx(curve(whole.run_dir, "train/grad_norm"), rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_exact_run_keeps_its_bits(fit_on, precision):
    config = plain.config(data={"micro_batch_size": 3}, train={"exact": True, "precision": precision})
    objects = {"task": plain.seeded(Tagger, "class weights"), "train": DATA, "val": DATA}
    fit_on(2, config, callbacks=[toys.interrupt_at(3)], **objects)
    fit_on(3, config, "train.strategy=fsdp", **objects)
    assert_same_run("runs/run", runner.fit(config, overrides=["name=alone"], **objects).run_dir)


def test_a_compiled_task_is_counted_within_its_one_graph():
    graphs = []
    task = plain.seeded(Tagger, "penalty")
    task.forward = torch.compile(task.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_as_plain(runner.fit(plain.config(data={"micro_batch_size": 4}), task=task, train=DATA, val=DATA), "penalty")
    assert graphs


def test_supervised_with_a_function_that_ignores_labels():
    def task():
        model = nn.Sequential(nn.Linear(8, 24), nn.Unflatten(1, (4, 6)))
        return runner.tasks.Supervised(model, lambda scores, labels: functional.cross_entropy(scores, labels))

    result = runner.fit(plain.config(data={"micro_batch_size": 3}), task=plain.seeded(task), train=DATA)
    assert_close(weights(result.run_dir), plain.loop(plain.seeded(task), data=DATA))


def test_micro_batches_with_losses_of_two_kinds_are_refused():
    class Either(Tagger):
        def loss(self, hidden, logits, labels):
            return hidden.square().mean() if labels[0, 1] < 0 else functional.cross_entropy(logits, labels)

    with pytest.raises(runner.InputError, match=r"Say how much each is to count, with a method weight\(batch\)"):
        runner.fit(plain.config(data={"micro_batch_size": 4}), task=Either(), train=DATA)
