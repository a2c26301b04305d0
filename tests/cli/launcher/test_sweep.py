"""The combinations of a sweep."""

import pytest

import runner
from runner.cli.launcher.sweep import expand


def test_too_many_combinations_are_refused_before_any_is_read():
    values = ",".join(map(str, range(101)))
    with pytest.raises(runner.InputError, match="10,201 combinations, and a sweep may have 10,000"):
        expand("no-such-config", [], [f"seed={values}", f"train.steps={values}"])
