"""The lines that are logged."""

import pytest

import runner
from tests.support import toys
from tests.support.runs import lines


def test_a_line_holds_the_means_since_the_last():
    _, steps = toys.plain_language()
    logged = [
        line
        for line in lines(runner.fit(toys.language(), overrides=["log.every_steps=5"]).run_dir)
        if "train/loss" in line
    ]
    assert [(line["step"], line["epoch"]) for line in logged] == [(5, 1), (10, 3), (12, 3)]
    for line, window in zip(logged, (steps[:5], steps[5:10], steps[10:]), strict=True):
        losses, rates, _ = zip(*window, strict=True)
        assert (line["train/loss"], line["train/lr"]) == pytest.approx((sum(losses) / len(losses), rates[-1]), rel=1e-5)
