"""Jobs on a real SLURM cluster."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from runner.config.load import load_config
from tests.support import toys
from tests.support.cluster import AWKWARD, Cluster
from tests.support.commands import ROOT, wait_until
from tests.support.runs import (
    RUN,
    assert_close,
    assert_same_run,
    history,
    json_lines,
    saved_steps,
    summary,
    weights,
    written,
)


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


def job(slow=False, **slurm):
    config = toys.noisy(batchnorm=False, log={"every_steps": 1, "wandb": {"mode": "disabled"}})
    config["train"]["epochs"] = 25 if slow else 3
    return config | {
        "slurm": {"nodes": 2, "gpus_per_node": 0, **slurm},
        "callbacks": toys.fault(seconds=slow, until="hurry"),
    }


def await_steps(start, run_dir=RUN):
    """Wait until the run has made a step since its `start`-th start."""
    begun = wait_until(lambda: history(run_dir, "start")[start - 1 :])[0]
    wait_until(
        lambda: (
            json_lines(run_dir / "metrics.jsonl")[-1:]
            and json_lines(run_dir / "metrics.jsonl")[-1]["step"] > begun["step"]
        )
    )
    return begun


def test_a_time_limit_and_a_requeue_from_outside_change_nothing(cluster, fit_on):
    config = job(slow=True, time="12:00:00", warning_seconds=120)
    number = cluster.submit(written(config))
    assert cluster.show(number)["TimeLimit"] == "12:00:00"
    assert "already queued" in cluster.lockstep("submit", "config.yaml", code=2)
    Path("config.yaml").write_text("the job has its own copy")
    assert await_steps(1)["processes"] == 2

    cluster.run("scontrol", "requeue", number)
    await_steps(2)
    cluster.run("scontrol", "update", f"job={number}", "TimeLimit=2")  # SLURM now sends the warning
    wait_until(
        lambda: "Requeueing" in (RUN / "slurm.log").read_text() and cluster.show(number)["JobState"] == "PENDING"
    )
    cluster.run("scontrol", "update", f"job={number}", "TimeLimit=60")
    (RUN / "hurry").touch()

    ended = cluster.wait(number)
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("COMPLETED", "0:0", "2")
    assert [end["status"] for end in history(RUN, "end")] == ["interrupted", "interrupted", "finished"]
    assert (RUN / "slurm.log").read_text().count(f"Job {number} starts on") == 3
    assert_same_run(RUN, fit_on(2, config | {"callbacks": []}).run_dir)


def test_a_zero2_job_loses_a_node_and_finishes_on_the_other(cluster, fit_on):
    config = job(slow=True, nodes="1-2")
    number = cluster.submit(written(config), "train.strategy=zero2")
    await_steps(1)
    cluster.run("scontrol", "update", "node=n2", "state=down", "reason=test")
    try:
        wait_until(lambda: cluster.show(number)["JobState"] == "PENDING")
        (RUN / "hurry").touch()
        assert cluster.wait(number)["JobState"] == "COMPLETED"
    finally:
        cluster.run("scontrol", "update", "node=n2", "state=resume")
    assert [(start["strategy"], start["processes"]) for start in history(RUN, "start")] == [("zero2", 2), ("zero2", 1)]
    assert_close(weights(RUN), weights(fit_on(2, config | {"callbacks": []}).run_dir))


def test_stopped_and_cancelled_jobs_save_and_stay_so(cluster):
    config, folder = job(slow=True, nodes=1, gpus_per_node=1, setup=["echo set up in $SLURM_JOB_ID"]), Path(AWKWARD)
    file = written(config | {"name": AWKWARD, "run_dir": AWKWARD})
    for start, state in enumerate(["CANCELLED", "FAILED"], 1):
        number = cluster.submit(file)
        await_steps(start, folder)
        cluster.run("scancel", number) if state == "CANCELLED" else cluster.lockstep("stop", folder)
        ended = cluster.wait(number)
        assert (ended["JobState"], ended["Restarts"], summary(folder)["status"]) == (state, "0", "interrupted")
        assert saved_steps(folder)[-1] == summary(folder)["step"] == json_lines(folder / "metrics.jsonl")[-1]["step"]
    assert ended["ExitCode"] == "75:0"
    assert f"set up in {number}" in (folder / "slurm.log").read_text()
    assert f"JobName={AWKWARD}\n" in cluster.run("scontrol", "show", "job", number)
    assert not list(Path().rglob("gotcha"))


def test_a_crash_is_retried_once_and_bad_input_never(cluster):
    crashing = cluster.submit(written(job(nodes=1) | {"callbacks": toys.fault(step=1)}))
    empty = cluster.submit("config.yaml", "name=empty", "data.train.count=0")
    for number, code, restarts in [(crashing, "1:0", "1"), (empty, "2:0", "0")]:
        ended = cluster.wait(number)
        assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", code, restarts)
    assert "ZeroDivisionError" in (RUN / "slurm.log").read_text()
    assert {row["state"] for row in json.loads(cluster.lockstep("status", "--json"))} == {"failed"}

    assert (
        "invalid partition"
        in cluster.lockstep("submit", "config.yaml", "name=refused", "slurm.partition=no", code=2).lower()
    )
    assert not Path("runs/refused").exists()


def test_a_sweep_is_one_array(cluster):
    cluster.wait(cluster.submit(written(job(nodes=1)), "--sweep", "optimizer.lr=1e-3,3e-3", "--sweep", "seed=0,1"))
    rows = json.loads(cluster.lockstep("status", RUN, "--json"))
    assert [(row["state"], row["step"], row["job"][-2:]) for row in rows] == [
        ("finished", 12, f"_{n}") for n in range(4)
    ]
    configs = [load_config(Path(row["run"], "config.yaml")) for row in rows]
    assert [(each.optimizer.arguments["lr"], each.seed) for each in configs] == [
        (1e-3, 0),
        (1e-3, 1),
        (3e-3, 0),
        (3e-3, 1),
    ]
    assert {each.log.wandb.arguments["group"] for each in configs} == {"config"}


def test_the_scripts_for_sbatch_by_hand(cluster):
    file = written(toys.language())
    for script, options, processes in [("one-node", [], 1), ("many-nodes", ["--gres=gpu:1"], 2)]:
        number = cluster.run(
            "sbatch", "--parsable", *options, ROOT / f"slurm/{script}.sbatch", file, f"name={script}"
        ).strip()
        assert cluster.wait(number)["JobState"] == "COMPLETED"
        assert history(f"runs/{script}", "start")[0]["processes"] == processes
        assert_close(weights(f"runs/{script}"), toys.plain_language()[0].state_dict())


def test_a_job_script_that_a_release_wrote_still_runs(cluster):
    released, here = ROOT / "tests/fixtures/released", str(Path.cwd())
    shutil.copytree(released / "ddp", "ddp")
    for name in ("job.sbatch", "submitted.yaml"):
        text = Path("ddp", name).read_text()
        Path("ddp", name).write_text(
            text.replace("/tmp/released/python", sys.executable).replace("/tmp/released", here)
        )
    assert cluster.wait(cluster.run("sbatch", "--parsable", "ddp/job.sbatch").strip())["JobState"] == "COMPLETED"
    assert [line["step"] for line in history("ddp", "start")] == [0, 5]
    assert_close(weights("ddp"), weights(released / "finished"))
