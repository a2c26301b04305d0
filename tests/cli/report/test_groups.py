"""`lockstep status --over` and `lockstep report --over`."""

import csv
import json
import re
import statistics
import sys
from pathlib import Path

import pytest

import runner
from runner.cli.commands.report import write_report
from runner.cli.commands.status import describe, describe_groups, find_all_runs
from tests.support.commands import ROOT, lockstep, run
from tests.support.runs import lines


class TrialPruned(Exception):
    pass


def fit(fold, seed, rate, name=None, callbacks=()):
    def points(count):
        return {"_target_": "tests.support.toys.points", "count": count, "seed": "${vars.fold}"}

    config = {
        "name": name or f"{fold}-{seed}-{rate}",
        "vars": {"fold": fold, "note": f"={rate}"},
        "seed": seed,
        "task": {"_target_": "runner.tasks.Supervised", "model": {"_target_": "tests.support.toys.net"}},
        "data": {"train": points(16), "val": points(40), "test": points(30), "batch_size": 8},
        "train": {"epochs": 4},
        "optimizer": {"lr": rate},
        "schedule": {"name": "constant"},
        "log": {"every_steps": 1 + seed, "wandb": {"mode": "disabled"}},
    }
    return runner.fit(config, callbacks=callbacks)


def prune(run):
    raise TrialPruned


def test_groups_have_the_mean_and_deviation_at_the_best_step():
    results = {rate: [fit(fold, seed, rate) for fold in (0, 1) for seed in (0, 1)] for rate in (0.01, 2.0)}
    assert any(result.best["step"] != result.step for result in results[2.0])
    with pytest.raises(TrialPruned):
        fit(2, 0, 2.0, callbacks=[runner.on("after_eval", prune, once=2)])
    runs = find_all_runs([Path("runs"), Path("runs/0-0-2.0")])
    assert [(row["state"], row["step"]) for row in describe(runs)][-1] == ("pruned", 4)
    assert sum("val/loss" in line for line in lines("runs/2-0-2.0")) == 2

    text = lockstep("status", "--over", "fold,seed", "--csv", "table.csv")
    assert re.search(r"=2.0 +2.0 +4 of 5 .* ± ", text)
    assert "Left out: 1 pruned." in text
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [row["vars.note"] for row in rows] == ["'=0.01", "'=2.0"]
    for row, of_rate in zip(rows, results.values(), strict=True):
        best, tests = [each.best["value"] for each in of_rate], [each.metrics["test/loss"] for each in of_rate]
        expected = [statistics.fmean(best), statistics.stdev(best), 4, statistics.fmean(tests)]
        names = ("val/loss mean", "val/loss std", "val/loss count", "test/loss mean")
        assert [float(row[name]) for name in names] == pytest.approx(expected)
    assert len(json.loads(describe_groups(runs, ["seed"], True, Path("table.csv")))) == 5

    page = write_report([Path("runs")], None, ["fold", "seed"]).read_text()
    loss_chart = page.partition("</svg>")[0]
    assert loss_chart.count("<polyline") == loss_chart.count("<polygon") == 4  # training and validation, of two groups


def test_what_would_give_a_wrong_table_or_lose_a_file_is_refused():
    fit(0, 0, 0.1)
    Path("mine.csv").write_text("a,b\n")
    runs = find_all_runs([Path("runs")])
    with pytest.raises(runner.InputError, match="would be overwritten"):
        describe_groups(runs, ["seed"], False, Path("mine.csv"))
    with pytest.raises(runner.InputError, match=r"no run has a key flod\. Did you mean fold"):
        describe_groups(runs, ["flod"], False, None)
    fit(0, 0, 0.1, name="again")
    with pytest.raises(runner.InputError, match="would count twice"):
        describe_groups(find_all_runs([Path("runs")]), ["seed"], False, None)


def test_a_value_from_the_environment_parts_groups(monkeypatch):
    for seed, rate in enumerate(["0.1", "0.1", "0.001"]):
        monkeypatch.setenv("LR", rate)
        fit(0, seed, "${LR}", name=str(seed))
    groups = json.loads(describe_groups(find_all_runs([Path("runs")]), ["seed"], True, None))
    assert [group["finished"] for group in groups] == [2, 1]


@pytest.mark.slow
def test_the_search_example_prunes_a_trial_and_status_shows_it():
    run(sys.executable, ROOT / "examples/search/search.py", "--trials", "4")
    runs = find_all_runs([Path("runs/search")])
    assert {row["state"] for row in describe(runs)} == {"finished", "pruned"}
    groups = json.loads(describe_groups(runs, ["fold"], True, None))
    assert len(groups) == 4
    assert groups[0]["metrics"]["val/accuracy"]["count"] == 5
