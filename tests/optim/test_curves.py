"""The built-in schedules, against torch's and against values worked out by hand."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import runner
from runner.optim.curves import CURVES, OneCycle
from tests.support import toys
from tests.support.optim import IN_ORDER, by_hand, matrices
from tests.support.runs import assert_close, weights


@given(st.integers(2, 60), st.floats(0.05, 0.45), st.sampled_from(["cos", "linear"]), st.booleans(), st.floats(1, 100))
def test_one_cycle_is_torchs(total, pct_start, anneal_strategy, three_phase, div_factor):
    assume(pct_start * total > 1)
    options = {"pct_start": pct_start, "anneal_strategy": anneal_strategy, "three_phase": three_phase}
    options |= {"div_factor": div_factor, "final_div_factor": 30.0, "base_momentum": 0.7}
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    theirs, ours = lr_scheduler.OneCycleLR(optimizer, 0.3, total, **options), OneCycle(**options)
    for step in range(total):
        (group,) = optimizer.param_groups
        assert (ours.rate(0.3, step, total), ours.momentum(step, total)) == pytest.approx(
            (group["lr"], group["momentum"])
        )
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("constant", {"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ("linear", {"warmup": 1 / 3}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", {"warmup": 3, "final_fraction": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
        ("wsd", {"warmup": 1, "decay": 0.5}, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        (
            "one_cycle",
            {"warmup": 1, "anneal_strategy": "linear", "div_factor": 1, "final_div_factor": 2},
            [1, 0.9, 0.8, 0.7, 0.6, 0.5],
        ),
    ],
)
def test_curves_by_hand(name, options, rates):
    assert [CURVES[name](**options).rate(1.0, step, 6) for step in range(6)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("optimizer", "cycles"), [({"name": "SGD"}, True), ({"betas": [0.9, 0.999]}, False), ({"name": "Adagrad"}, False)]
)
def test_momentum_cycles_unless_it_is_set(optimizer, cycles):
    config = toys.bare(data=IN_ORDER, train={"epochs": 2}, optimizer={"lr": 0.1, **optimizer})
    result, task = runner.fit(config, task=matrices(), train=toys.points(24)), matrices()
    theirs = getattr(torch.optim, optimizer.get("name", "AdamW"))(task.parameters())
    schedule = lr_scheduler.OneCycleLR(theirs, 0.1, 6, cycle_momentum=cycles)
    assert_close(weights(result.run_dir), by_hand(task, [theirs], schedule.step))
