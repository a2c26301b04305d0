"""What a launch points out, and that a sound one hears none of it."""

import pytest

import runner
from tests.support import toys


class FromLightning(toys.Language):
    def configure_optimizers(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("overrides", "gpus", "caution"),
    [
        (["task.dropout=0.1", "eval={monitor: val/accuracy, mode: max}"], "1", None),
        (["data.micro_batch_size=null", "task.dropout=0.1"], None, None),
        (["eval.monitor=val/accuracy"], None, None),
        (["eval.mode=max"], None, "most val/loss. For the opposite, set eval.mode=min"),
        (["train.device=auto"], "1", "This job has GPUs, but torch sees none"),
    ],
)
def test_a_likely_mistake_is_pointed_out(overrides, gpus, caution, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    if gpus:
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", gpus)
    runner.fit(toys.language(), overrides=overrides, debug=True)
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == bool(caution) and all(caution in each for each in warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"_target_": f"{__name__}.FromLightning"}, "optimizer": {}}, "configure_optimizers would never be"),
        (
            {"task": {"_target_": "tests.support.plain.Line"}, "train": {"tokens": 99}, "optimizer": {}},
            "Line does not count tokens",
        ),
    ],
)
def test_a_task_and_a_config_that_say_different_things_are_refused(changes, message):
    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.language(**changes), debug=True)
