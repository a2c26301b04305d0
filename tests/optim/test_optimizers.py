"""Optimizers, against torch's own."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler

import runner
from tests.support import toys
from tests.support.optim import IN_ORDER, by_hand, matrices
from tests.support.runs import assert_close, weights

NAMES = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize("name", NAMES)
def test_every_torch_optimizer_gets_its_arguments_and_resumes(name):
    extra = {"SGD": {"momentum": 0.8, "nesterov": True}, "Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 3}}
    arguments = {"lr": 0.03, **extra.get(name, {})}
    config = toys.bare(
        data=IN_ORDER, train={"epochs": 2}, optimizer={"name": name.lower(), **arguments}, schedule={"name": "constant"}
    )
    runner.fit(config, task=matrices(), train=toys.points(24), callbacks=[toys.interrupt_at(2)])
    result = runner.fit(config, task=matrices(), train=toys.points(24))
    task = matrices()
    assert_close(weights(result.run_dir), by_hand(task, [getattr(torch.optim, name)(task.parameters(), **arguments)]))


def test_groups_have_their_own_rates():
    optimizer = {"lr": 0.1, "no_decay": "bias", "groups": [{"params": "model.0", "lr": 0.01}]}
    config = toys.bare(
        data=IN_ORDER, train={"epochs": 2}, optimizer=optimizer, schedule={"name": "CosineAnnealingLR", "T_max": 6}
    )
    result, task = runner.fit(config, task=toys.supervised(), train=toys.points(24)), toys.supervised()
    groups = [
        {"params": [getattr(layer, name)], "lr": lr, "weight_decay": decay}
        for layer, lr in [(task.model[0], 0.01), (task.model[-1], 0.1)]
        for name, decay in [("weight", 0.01), ("bias", 0)]
    ]
    theirs = torch.optim.AdamW(groups)
    assert_close(weights(result.run_dir), by_hand(task, [theirs], lr_scheduler.CosineAnnealingLR(theirs, 6).step))
    with pytest.raises(runner.InputError, match=r"optimizer.no_decay: norm matches no trainable parameter"):
        runner.fit(config | {"name": "b"}, overrides=["optimizer.no_decay=norm"], task=task, train=toys.points(24))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_calling_the_fused_kernel_is_the_optimizers_own_step(kind):
    def fit(name, watched):
        task, data, calls = toys.supervised(), toys.points(40), []
        data.tensors[0][20] = torch.nan
        optimizer = kind(task.parameters(), lr=0.1, weight_decay=0.1, fused=True)
        if watched:  # a hook must be called, so the optimizer's own step is used
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
        config = toys.bare(name=name, data=IN_ORDER, train={"epochs": 1, "clip_grad_norm": 0.1})
        runner.fit(config, task=task, train=data, optimizer=optimizer)
        assert len(calls) == 5 * watched
        return task.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(fit("kernel", False), fit("step", True), atol=0, rtol=0)
