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
        (["data.micro_batch_size=null"], None, None),
        (["data.micro_batch_size=null", "task.dropout=0.1"], None, "Set data.micro_batch_size"),
        (["eval.monitor=val/accuracy"], None, "least val/accuracy. For the opposite, set eval.mode=max"),
        (["eval.mode=max"], None, "most val/loss. For the opposite, set eval.mode=min"),
        ([f"task._target_={__name__}.FromLightning"], None, "FromLightning.configure_optimizers is never called"),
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
