"""What the first steps of a launch find out."""

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import lines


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
