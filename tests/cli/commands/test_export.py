"""`lockstep export`."""

from pathlib import Path

from safetensors.torch import load_file

import runner
from runner.cli.commands.export import export
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import assert_close, weights


def test_export_writes_the_inner_model():
    from_config = runner.fit(toys.noisy())
    assert "Exporting step-00000012." in lockstep("export", from_config.run_dir, "--checkpoint=last")
    handed_in = runner.fit(toys.language(name="handed"), task=toys.Language())
    toys.net(batchnorm=True).load_state_dict(exported := load_file("runs/run/export/model.safetensors"))
    assert_close(exported, from_config.task.model.state_dict(), 0)
    assert_close(weights(export(handed_in.run_dir, "step-00000012", Path("out"))), handed_in.task.state_dict(), 0)
