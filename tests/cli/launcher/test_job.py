"""Jobs on a real SLURM cluster."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from runner.config.load import load_config
from tests.support import secrets, toys
from tests.support.cluster import AWKWARD, Cluster, job_in
from tests.support.commands import LOCKSTEP, ROOT, wait_until
from tests.support.exact import assert_same_bits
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

pytestmark = pytest.mark.cluster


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


def pid_of_rank(cluster, rank):
    """Of the one job that is running, in the sandbox's own numbering."""
    search = f"grep --files-with-matches --null-data --line-regexp RANK={rank} /proc/[0-9]*/environ || true"
    return min(
        int(path.split("/")[2]) for path in cluster.run("bash", "-c", search).split() if path.endswith("environ")
    )


def freeze_node_of(cluster, rank):
    """Stop a rank and all that is above it on its node, or SLURM would wake it. Returns the ids, the rank's first."""
    pids = [str(pid_of_rank(cluster, rank))]
    while cluster.run("cat", f"/proc/{pids[-1]}/comm").strip() != "slurmstepd":
        pids.append(cluster.run("awk", "/^PPid/ {print $2}", f"/proc/{pids[-1]}/status").strip())
    cluster.run("bash", "-c", f"kill -STOP {' '.join(pids)}")
    return pids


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


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_an_exact_job_loses_a_node_and_ends_on_the_same_bits_on_the_other(cluster, fit_on, strategy):
    config = job(slow=True, nodes="1-2")
    config["train"]["exact"] = True
    number = cluster.submit(written(config), f"train.strategy={strategy}")
    await_steps(1)
    frozen = freeze_node_of(cluster, 1) if strategy == "ddp" else []  # silent, as a machine that is lost
    reached = json_lines(RUN / "metrics.jsonl")[-1]["step"]
    cluster.run("scontrol", "update", "node=n2", "state=down", "reason=test")
    try:
        wait_until(lambda: cluster.show(number)["JobState"] == "PENDING")
        (RUN / "hurry").touch()
        assert cluster.wait(number)["JobState"] == "COMPLETED"
    finally:
        if frozen:
            cluster.run("bash", "-c", f"kill -KILL {' '.join(frozen[:-1])}; kill -CONT {frozen[-1]}")
        cluster.run("scontrol", "update", "node=n2", "state=resume")
    first, second = history(RUN, "start")
    assert (first["strategy"], first["processes"], second["processes"]) == (strategy, 2, 1)
    if strategy == "ddp":
        (fault,) = history(RUN, "hang") + history(RUN, "fault")
        assert fault["ranks"] == [1]
        assert second["step"] == fault["checkpoint"] >= reached
    assert_same_bits(RUN, fit_on(1, config | {"callbacks": []}).run_dir)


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


def test_a_crash_is_retried_until_it_makes_no_progress_and_bad_input_never(cluster):
    crashing = cluster.submit(written(job(nodes=1) | {"callbacks": toys.fault(step=1)}))
    empty = cluster.submit("config.yaml", "name=empty", "data.train.count=0")
    for number, code, restarts in [(crashing, "1:0", "2"), (empty, "2:0", "0")]:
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


PROBE = """
import json, os, sys
from pathlib import Path

import torch
import runner

sys.path.append("extra")
import appended, hooked, installed


class Probe(runner.Callback):
    def before_step(self, run):
        seen = {
            "code": ["as submitted", appended.TEXT, hooked.TEXT, installed.TEXT],
            "data": [Path("data/a.csv").read_text(), (Path(__file__).parent / "data/a.csv").read_text()],
            "threads": [torch.get_num_threads(), os.environ["SLURM_CPUS_PER_TASK"]],
            "inherited": sorted({"SLURM_GPUS", "SLURM_MEM_PER_CPU", "CUDA_VISIBLE_DEVICES"} & os.environ.keys()),
        }
        (run.run_dir / "seen.json").write_text(json.dumps(seen))
"""
# As setuptools installs a project in editable mode.
HOOK = """
import importlib.util, sys

class Finder:
    def find_spec(name, path, target=None):
        return importlib.util.spec_from_file_location(name, {path!r}) if name == "hooked" else None

sys.meta_path.append(Finder)
"""


def test_a_job_from_within_a_job_runs_the_code_as_submitted_on_all_its_cpus(cluster, tmp_path_factory):
    site, sources = tmp_path_factory.mktemp("site"), ["extra/appended.py", "lib/hooked.py", "src/installed.py"]
    (site / "sitecustomize.py").write_text(HOOK.format(path=str(Path("lib/hooked.py").absolute())))
    for name, text in {
        "probe.py": PROBE,
        "data/a.csv": "old",
        **dict.fromkeys(sources, "TEXT = 'as submitted'"),
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    config = job(nodes=1, partition="debug", setup=["unset OMP_NUM_THREADS"], sbatch_options=["--exclusive", "--hold"])
    variables = {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(site), str(Path("src").absolute())]),
        **{"SBATCH_PARTITION": "no", "SBATCH_ARRAY_INX": "0-1", "SBATCH_TIMELIMIT": "77"},
    }
    file = written(config | {"callbacks": [{"_target_": "probe.Probe"}]})
    interactive = ["salloc", "--gpus=1", "--mem-per-cpu=100", "srun", "--cpu-bind=map_cpu:0"]
    output = cluster.run(*interactive, LOCKSTEP, "submit", file, variables=variables)
    assert "SBATCH_PARTITION=no is ignored" in output and "SBATCH_TIMELIMIT=77 applies" in output

    for name in ["probe.py", *sources]:
        Path(name).write_text(Path(name).read_text().replace("as submitted", "edited"))
    Path(sources[2]).unlink()
    Path("data/a.csv").write_text("new")
    cluster.run("scontrol", "release", job_in(output))
    ended = cluster.wait(job_in(output))
    assert (ended["JobState"], ended["TimeLimit"]) == ("COMPLETED", "01:17:00"), (RUN / "slurm.log").read_text()
    assert json.loads((RUN / "seen.json").read_text()) == {
        "code": ["as submitted"] * 4,
        "data": ["new"] * 2,
        "inherited": [],
        "threads": [min(4, len(os.sched_getaffinity(0))), "4"],
    }
    assert load_config(RUN / "config.yaml").import_paths == [str(Path.cwd())]
    assert str(RUN / "code") not in (RUN / "config.yaml").read_text()


def test_a_waiting_sweep_keeps_its_snapshot_and_small_nodes_get_a_smaller_request(cluster):
    file = written(job(nodes=1, gpus_per_node=2, python=sys.executable, sbatch_options=["--hold"]))

    def submit(text, seeds):
        Path("model.py").write_text(text)
        return cluster.lockstep("submit", file, "--sweep", f"seed={seeds}")

    first, second = submit("first", "0,1"), submit("second", "2,3")
    assert "refuses --cpus-per-task=8 --mem=60G, so the job asks for --cpus-per-task=2." in first
    assert "changed model.py" in second
    assert {path.parent.name: path.read_text() for path in RUN.rglob("model.py")} == {
        "code": "first",
        "code-2": "second",
    }
    cluster.run("scancel", job_in(first), job_in(second))
    cluster.wait(job_in(first))

    third = job_in(submit("third", "0,1"))
    assert (RUN / "code/model.py").read_text() == "third"
    (RUN / "code/model.py").unlink()
    cluster.run("scontrol", "release", third)
    assert cluster.wait(third)["ExitCode"] == "2:0"
    assert "missing or incomplete" in summary(RUN / "seed=0")["error"]

    Path("huge.py").touch()
    os.truncate("huge.py", 100_000_001)
    assert "over the limit" in cluster.lockstep("submit", file, "name=huge", code=2)
    assert not Path("runs/huge").exists()
    cluster.run("scancel", cluster.submit(file, "name=huge", "slurm.snapshot=false", "slurm.gpus_per_node=1"))
    assert "--cpus-per-task=4" in (script := Path("runs/huge/job.sbatch").read_text()) and "--mem=15G" in script
    assert "SNAPSHOT" not in script and not Path("runs/huge/code").exists()


def test_a_job_gets_its_secrets_and_no_file_does(cluster):
    config = job(nodes=1, gpus_per_node=1, sbatch_options=["--hold"])
    config["data"]["train"] = {"_target_": "tests.support.secrets.guarded", "token": "${HUB_TOKEN}"}
    variables = {"HUB_TOKEN": "made-up-token", "SQUEUE_STATES": "COMPLETED", "SCANCEL_PARTITION": "other"}
    command = "submit", written(config), "data.train.password=made-up-password"
    number = job_in(cluster.lockstep(*command, variables=variables))
    assert "already queued" in cluster.lockstep(*command, variables=variables, code=2)
    cluster.run("scontrol", "release", number)
    assert cluster.wait(number)["JobState"] == "COMPLETED", (RUN / "slurm.log").read_text()
    assert secrets.leaks(RUN) == []


def test_the_scripts_for_sbatch_by_hand(cluster):
    file = written(toys.language())
    for script, options, processes in [("one-node", [], 1), ("many-nodes", ["--gres=gpu:1"], 2)]:
        number = cluster.run(
            "sbatch", "--parsable", *options, ROOT / f"slurm/{script}.sbatch", file, f"name={script}"
        ).strip()
        assert cluster.wait(number)["JobState"] == "COMPLETED"
        assert history(f"runs/{script}", "start")[0]["processes"] == processes
        assert_close(weights(f"runs/{script}"), toys.plain_language()[0].state_dict())


def test_a_task_for_each_gpu_is_one_run_that_saves_on_a_signal(cluster, fit_on):
    config = job(slow=True)
    train = sys.executable, "-m", "runner.train", "--config", written(config)
    tasks = "--nodes=2", "--ntasks-per-node=1", "--gpus-per-task=1"
    number = cluster.run("sbatch", "--parsable", *tasks, f"--wrap=srun {shlex.join(map(str, train))}").strip()
    assert await_steps(1)["processes"] == 2
    cluster.run("scancel", "--signal=USR1", number)
    assert cluster.wait(number)["ExitCode"] == "75:0"
    assert saved_steps(RUN)[-1] == summary(RUN)["step"] == json_lines(RUN / "metrics.jsonl")[-1]["step"]

    (RUN / "hurry").touch()
    cluster.run("srun", *tasks, *train)
    assert [end["status"] for end in history(RUN, "end")] == ["interrupted", "finished"]
    assert_same_run(RUN, fit_on(2, config | {"callbacks": []}).run_dir)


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
