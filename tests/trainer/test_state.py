"""Starting from other weights."""

import pytest

import runner
from tests.support import toys
from tests.support.runs import assert_close, weights


@pytest.mark.parametrize(
    "source", ["runs/first", "runs/first/model.safetensors", "runs/first/checkpoints/step-00000012"]
)
def test_init_from_starts_a_new_run_from_other_weights(fit_on, source):
    first = runner.fit(toys.language(name="first"))
    result = fit_on(
        2, toys.language(), f"train.init_from={source}", "optimizer.lr=0", "train.steps=1", "train.strategy=zero3"
    )
    assert result.step == 1
    assert_close(weights(result.run_dir), weights(first.run_dir), 0)
    with pytest.raises(runner.InputError, match=r"embedding.weight is \[11, 7\] in .* and \[11, 8\] here"):
        runner.fit(toys.language(name="wider"), overrides=[f"train.init_from={source}", "task.width=8"])
