"""What the first steps of a launch find out."""

import pytest
import torch
from torch.nn import functional

import runner
from runner.callbacks.checks.self_check import SelfCheck
from tests.support import toys
from tests.support.runs import assert_same_run, lines

LOSSES = {
    "summed": (lambda scores, labels: functional.cross_entropy(scores, labels, reduction="sum"), True),
    "halved sum": (lambda scores, labels: 0.5 * (scores - labels[:, None]).square().sum(), True),
    "divided by hand": (lambda scores, labels: (scores - labels[:, None]).square().sum() / len(labels), False),
    "contrastive": (lambda scores, labels: -(scores @ scores.T).log_softmax(1).diag().sum() / len(labels), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_is_a_sum_is_pointed_out_in_debug_mode(name, capsys):
    loss, is_sum = LOSSES[name]
    runner.fit(toys.noisy(), task=runner.tasks.Supervised(toys.supervised().model, loss), debug=True)
    assert ("is a sum over its samples" in capsys.readouterr().err) == is_sum


class Stateful(runner.Task):
    def __init__(self):
        super().__init__()
        self.model = toys.supervised(batchnorm=True, dropout=0.1).model
        self.calls, self.sizes, self.total = 0, [], torch.zeros(())

    def forward(self, batch):
        self.calls += 1
        self.sizes.append(len(batch[0]))
        self.total += len(batch[0])
        return functional.cross_entropy(self.model(batch[0]), batch[1], reduction="sum") * self.calls**0.001


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 1), ("fsdp", 3)])
def test_that_check_leaves_no_trace(on, capsys, strategy, processes):
    def fit(name):
        with pytest.MonkeyPatch.context() as patch:
            if name == "unchecked":
                patch.setattr(SelfCheck, "_check_loss", lambda *_: None)
            task = runner.fit(toys.noisy(name=name), overrides=[f"train.strategy={strategy}"], task=Stateful()).task
        return task.calls, task.sizes, task.total.item()

    assert on(processes, lambda: fit("checked")) == on(processes, lambda: fit("unchecked"))
    assert capsys.readouterr().out.count("is a sum over its samples") == 1
    assert_same_run("runs/checked", "runs/unchecked")


class Holding(runner.Callback):
    main_only = True

    def state_dict(self):
        return {"generator": torch.Generator()}

    def load_state_dict(self, state): ...


class Remembering(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["last"] = object()


def unstorable(kind):
    task = toys.supervised()
    if kind == "dtype":
        task.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    given = {"callback": {"callbacks": [Holding()]}, "optimizer": {"optimizer": Remembering(task.parameters())}}
    return {"task": task, **given.get(kind, {})}


@pytest.mark.parametrize(
    ("kind", "message", "steps"),
    [
        ("dtype", "The task's phase is a tensor of torch.complex128", 0),
        ("callback", "callbacks/Holding/generator holds a Generator", 0),
        ("optimizer", "The state last of the optimizer main holds a object", 1),
    ],
)
def test_state_that_cannot_be_saved_is_refused_long_before_the_first_save(fit_on, kind, message, steps):
    with pytest.raises(runner.InputError, match=message):
        fit_on(2, toys.noisy(), "log.every_steps=1", **unstorable(kind))
    assert len(lines("runs/run")) == steps
