"""A checkpoint knows no layout."""

import pytest

import runner
from tests.support import toys
from tests.support.runs import assert_close, curve, weights
from tests.support.toys import interrupt_at


@pytest.mark.parametrize(
    "route",
    [
        [("ddp", 2), ("zero2", 2), ("zero3", 3), ("ddp", 1)],
        [("fsdp", 2), ("zero3", 2)],
        [("zero3", 3), ("fsdp", 3), ("zero1", 2)],
    ],
)
def test_a_run_moves_between_layouts(fit_on, route):
    for leg, (strategy, processes) in enumerate(route, 1):
        stops = [interrupt_at(3 * leg - 1)] * (leg < len(route))
        result = fit_on(processes, toys.language(), f"train.strategy={strategy}", callbacks=stops)
    task, steps = toys.plain_language()
    assert_close(weights(result.run_dir), task.state_dict())
    assert curve(result.run_dir) == pytest.approx([loss for loss, *_ in steps], rel=1e-5)


@pytest.mark.parametrize("name", ["SGD", "NAdam", "RMSprop", "Adagrad", "ASGD"])
def test_other_optimizers_move_between_strategies(fit_on, name):
    config = toys.language(optimizer={"name": name, "lr": 0.01})
    expected = weights(runner.fit(config, overrides=["name=unbroken"]).run_dir)
    for step, strategy in [(2, "zero2"), (5, "zero3"), (8, "fsdp"), (99, "ddp")]:
        result = fit_on(2, config, f"train.strategy={strategy}", callbacks=[interrupt_at(step)])
    assert_close(weights(result.run_dir), expected)


def test_the_default_micro_batch_size_is_kept(fit_on):
    config = toys.noisy(batchnorm=False)
    unbroken = fit_on(2, config, "data.micro_batch_size=null", "name=unbroken")
    fit_on(2, config, "data.micro_batch_size=null", callbacks=[interrupt_at(3)])
    assert_close(weights(fit_on(1, config, "data.micro_batch_size=null").run_dir), weights(unbroken.run_dir))
