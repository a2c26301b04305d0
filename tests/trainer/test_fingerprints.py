"""Where a run shows its fingerprint, and what it does when a replica drifts."""

import json
import socket
from pathlib import Path

import pytest
import torch

import runner
from runner.cli.commands.status import describe, find_runs, table
from runner.cli.report.runs import report
from runner.distributed.fingerprint import hash_of
from tests.support import toys
from tests.support.runs import assert_same_run, curve, history, summary, weights


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_it_is_that_of_the_whole_weights_on_any_layout(fit_on, capsys, strategy):
    result = fit_on(2, toys.language(), f"train.strategy={strategy}", "train.epochs=1")
    trained = [name for name, each in toys.Language().named_parameters() if each.requires_grad]
    expected = f"{hash_of((name, weights(result.run_dir)[name], 0) for name in trained):016x}"
    saved = json.loads(max(result.run_dir.glob("checkpoints/*/values.json")).read_text())["about"]
    assert result.fingerprint == summary(result.run_dir)["fingerprint"] == saved["fingerprint"] == expected
    assert expected in capsys.readouterr().out.splitlines()[-1]
    assert not curve(result.run_dir, "fingerprint")


def test_status_and_report_say_where_two_runs_part():
    for name, skipped in (("a", "[]"), ("b", "[5]"), ("c", "[]")):
        runner.fit(toys.language(name=name), overrides=["train.exact=true", f"train.skip_steps={skipped}"])
    runs = find_runs(Path("runs"))
    for shown in (table(describe(runs)), report(runs, describe(runs))):
        assert curve("runs/b", "fingerprint")[-1] in shown
        assert "runs/b have the same weights at step 4, and part by step 5." in shown
        assert "runs/c have the same weights at step 12, the last" in shown


def drifting(by, always=False):
    """Rank 1's weights change in step 7, once or each time."""

    def change(run):
        if run.rank == 1 and (always or not (run.run_dir / "once").exists()):
            (run.run_dir / "once").touch()
            with torch.no_grad():
                run.task.blocks[0].linear.weight[0, 0] += by

    return [runner.on("after_step", change, when=lambda run, _: run.step == 7)]


SAVING = "checkpoint.every_steps=3", "guard.drift_steps=4", "checkpoint.keep_best=0"


def test_a_replica_that_drifts_is_named_and_the_run_goes_back(fit_on, capsys):
    result = fit_on(3, toys.language(name="drifts"), *SAVING, callbacks=drifting(1e-4))
    assert f"At step 8 the weights of rank 1 on {socket.gethostname()} have drifted" in capsys.readouterr().out
    assert [(each["ranks"], each["checkpoint"]) for each in history(result.run_dir, "drift")] == [([1], 6)]
    assert_same_run(result.run_dir, fit_on(3, toys.language(), *SAVING).run_dir)


def test_a_drift_that_comes_back_ends_the_run_unless_it_is_small_and_the_run_is_not_exact(fit_on):
    small = fit_on(2, toys.language(name="small"), *SAVING, callbacks=drifting(1e-4, always=True))
    assert [each["outcome"] for each in history(small.run_dir, "drift")] == ["went back", "tolerated"]
    for name, by, exact in (("large", 100, False), ("exact", 1e-4, True)):
        with pytest.raises(runner.RunError, match=r"have drifted.*goes on from its checkpoint of step 6"):
            fit_on(2, toys.language(name=name), *SAVING, f"train.exact={exact}", callbacks=drifting(by, always=True))
