"""What a launch says and records about itself."""

import json

import pytest
import torch

import runner
from tests.support import toys
from tests.support.commands import run
from tests.support.runs import history


def test_the_plan_the_record_and_the_profile(fit_on, capsys):
    run("git", "init", "--quiet")
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "--quiet", "--allow-empty", "-m", "x")
    result = fit_on(2, toys.language(), "log.profile={start: 3, steps: 2}")
    output = capsys.readouterr().out
    for text in (
        "2 processes on CPU, ddp, fp32",
        "273, 217 trainable",
        "11 samples in 4 micro-batches of up to 3",
        "AdamW; one_cycle up to lr 0.01",
        "12, 3 an epoch",
        f"The best val/loss was {result.best_loss:.4g}, at step 12.",
    ):
        assert output.count(text) == 1
    (start,) = history(result.run_dir, "start")
    assert (start["git"], start["versions"]["torch"]) == (run("git", "rev-parse", "HEAD").strip(), torch.__version__)
    for rank in (0, 1):
        events = json.loads((result.run_dir / f"profile/step-3-rank-{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "aten::_fused_adamw_" for event in events) == 4  # two groups, two steps


@pytest.mark.parametrize(
    ("make", "data", "expected"),
    [
        (lambda points: points, {"batch_size": 8, "micro_batch_size": 8}, "lower data.micro_batch_size"),
        (lambda points: [points[:8]], {}, "raise data.batches_per_step"),
        (lambda points: runner.Shards([list(points)]), {"batch_size": 8, "micro_batch_size": 2}, "give more shards"),
    ],
)
def test_an_idle_process_is_told_of_with_its_cure(fit_on, capsys, make, data, expected):
    fit_on(2, toys.bare(data=data, train={"steps": 1}), task=toys.supervised(), train=make(toys.points(8)))
    assert f"1 process will be idle: {expected}" in capsys.readouterr().out
