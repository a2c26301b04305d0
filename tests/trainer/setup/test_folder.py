"""`train.resume`: which checkpoint a launch goes on from."""

import shutil

import pytest

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, contents, saved_steps, weights
from tests.support.toys import interrupt_at


def test_never_does_not_overwrite():
    runner.fit(toys.noisy(), overrides=["train.resume=never"], callbacks=[interrupt_at(2)])
    before = contents("runs")
    with pytest.raises(runner.InputError, match="already holds a run"):
        runner.fit(toys.noisy(), overrides=["train.resume=never"])
    assert contents("runs") == before


def test_a_named_checkpoint_is_gone_back_to_once():
    config = toys.noisy(checkpoint={"every_steps": 2, "keep": 9})
    shutil.copytree(runner.fit(config).run_dir, "unbroken")
    back = ["train.resume=runs/run/checkpoints/step-00000002"]
    runner.fit(config, overrides=back, callbacks=[interrupt_at(7)])
    assert saved_steps("runs/run") == [2, 4, 6, 7]
    steps = []
    runner.fit(config, overrides=back, callbacks=[runner.on("before_run", lambda run: steps.append(run.step))])
    assert steps == [7]
    assert_same_run("runs/run", "unbroken")
    forked = runner.fit(config, overrides=[*back, "name=fork"])
    assert_close(weights(forked.run_dir), weights("unbroken"), 0)
