"""`lockstep export`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.tools.evaluate import evaluate
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.memory import most_allocated_mb
from tests.support.runs import assert_close, weights


def test_export_writes_the_inner_model():
    from_config = runner.fit(toys.noisy())
    assert "Exporting step-00000012." in lockstep("export", from_config.run_dir, "--checkpoint=last")
    handed_in = runner.fit(toys.language(name="handed"), task=toys.Language())
    toys.net(batchnorm=True).load_state_dict(exported := load_file("runs/run/export/model.safetensors"))
    assert_close(exported, from_config.task.model.state_dict(), 0)
    assert_close(weights(export(handed_in.run_dir, "step-00000012", Path("out"))), handed_in.task.state_dict(), 0)


def wide():
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48)))  # 192 MB


def rows():
    return torch.utils.data.TensorDataset(*torch.ones(2, 4, 1024))


@pytest.mark.slow
def test_a_sharded_model_is_exported_and_evaluated_without_being_held_whole(on, fit_on):
    config = toys.bare(
        task={"_target_": "runner.tasks.Supervised", "model": {"_target_": f"{__name__}.wide"}, "loss": "mse"},
        data={**{key: {"_target_": f"{__name__}.rows"} for key in ("train", "val")}, "batch_size": 4},
        train={"steps": 1, "strategy": "fsdp", "init_memory_mb": 8},
        optimizer={"name": "SGD"},
    )
    run_dir = fit_on(2, config).run_dir
    with most_allocated_mb() as most:
        output = export(run_dir, "last", None)
    assert most[0] < 192 / 4
    assert_close({f"model.{name}": each for name, each in weights(output).items()}, weights(run_dir), 0)

    def evaluated():
        with most_allocated_mb() as most:
            evaluate(str(run_dir / "config.yaml"), "last", [])
        return most[0]

    assert max(on(4, evaluated)) < 192 / 2
