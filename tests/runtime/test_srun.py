"""srun's tasks, given only the variables that it would set."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from runner.config.schema import GuardSection, TrainSection
from runner.distributed.join import check_own_gpus, join_processes
from runner.runtime import srun
from runner.runtime.errors import InputError
from tests.support import toys
from tests.support.runs import history, written

pytestmark = pytest.mark.slow

JOIN = """
import json, os, sys
from runner.runtime import srun

before = dict(os.environ)
srun.join(sys.argv[1])
print(json.dumps(dict(os.environ.items() - before.items())))
"""


@pytest.fixture(autouse=True)
def step():
    """The first of two tasks on one node."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    outside = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "MASTER_"))}
    inside = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "MASTER_PORT": port}
    with mock.patch.dict(os.environ, outside | inside, clear=True):
        yield


def tasks(*commands):
    """The status and output of a Python command in each task, with two tasks to a node."""
    processes = []
    for rank, command in enumerate(commands):
        place = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank // 2), "SLURM_LOCALID": str(rank % 2)}
        options = {"env": os.environ | place, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen([sys.executable, *map(str, command)], **options))
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def joining(*folders):
    os.environ["SLURM_STEP_NUM_TASKS"] = str(len(folders))
    return tasks(*(("-c", JOIN, folder) for folder in folders))[1]


@pytest.mark.parametrize(
    "nodes, address",
    [
        ("n[1-2]", "n1"),
        ("gpu[007,009-012],big1", "gpu007"),
        ("big1,gpu[1-2]", "big1"),
        ("r[2-3]-n[08-10]", "r2-n08"),
        ("gpu7", "127.0.0.1"),
    ],
)
def test_the_address_is_the_first_node_unless_one_is_given(nodes, address):
    os.environ["SLURM_STEP_NODELIST"] = nodes
    assert srun.first_task()[0] == address
    os.environ.update(MASTER_ADDR="given", MASTER_PORT="1234")
    assert srun.first_task() == ("given", 1234)


def test_neighbouring_jobs_and_steps_get_different_ports():
    del os.environ["MASTER_PORT"]
    ports = set()
    for job, step in ["70", "71", "80", "81"]:
        os.environ.update(SLURM_JOB_ID=job, SLURM_STEP_ID=step)
        ports.add(srun.first_task()[1])
    assert len(ports) == 4 and all(15000 <= port < 29000 for port in ports)
    os.environ["MASTER_PORT"] = "70000"
    with pytest.raises(InputError, match="MASTER_PORT is 70000"):
        srun.first_task()


@pytest.mark.parametrize(
    "variable, joins",
    [
        ("WORLD_SIZE=2", True),
        ("WORLD_SIZE=1", False),
        ("RANK=0", False),
        ("ACCELERATE_MIXED_PRECISION=no", False),
        ("LOCKSTEP_CHANNEL=folder", False),
        ("LOCKSTEP_JOB=7", False),
    ],
)
def test_a_launcher_has_the_last_word(variable, joins):
    os.environ.update([variable.split("=")])
    assert srun.is_one_of_several() == joins


def test_a_batch_script_is_one_process():
    os.environ["SLURM_NTASKS"] = os.environ.pop("SLURM_STEP_NUM_TASKS")
    assert not srun.is_one_of_several()


def test_tasks_with_one_folder_get_their_ranks_and_a_share_of_the_cpus():
    os.environ["SLURM_CPUS_ON_NODE"] = "8"
    del os.environ["OMP_NUM_THREADS"]
    found = [json.loads(output.splitlines()[-1]) for output in joining("a", "a", "a")]
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"
    assert [" ".join(each[name] for name in names) for each in found] == ["0 3 0 2 4", "1 3 1 2 4", "2 3 0 1 8"]


def test_a_folder_that_only_some_tasks_share_is_refused():
    first, second, third = joining("a", "b", "a")
    assert all("2 of srun's 3 tasks name a, but task 1 names b" in output for output in (first, third))
    assert second == "{}\n"


@pytest.mark.parametrize("rank, cause", [("0", "only 1 of them came"), ("1", "task 0 did not answer")])
def test_a_task_that_meets_no_other_trains_alone(rank, cause, monkeypatch, capsys):
    monkeypatch.setattr(srun, "WAIT_SECONDS", 0.2)
    os.environ["SLURM_PROCID"] = rank
    srun.join("a")
    assert cause in capsys.readouterr().err and "WORLD_SIZE" not in os.environ


def test_tasks_with_a_folder_each_train_a_run_each():
    train = "-m", "runner.train", "--config", written(toys.noisy(log={"wandb": {"mode": "disabled"}}))
    codes, outputs = tasks((*train, "run_dir=a"), (*train, "run_dir=b"))
    assert codes == [0, 0] and not any("did not meet" in output for output in outputs), outputs
    assert [history(folder, "start")[0]["processes"] for folder in "ab"] == [1, 1]


def test_a_mistake_in_the_config_is_shown_once():
    codes, outputs = tasks(*[("-m", "runner.train", "--config", written(toys.noisy()), "optimiser.lr=1")] * 2)
    assert codes == [2, 2] and "".join(outputs).count("Did you mean optimizer?") == 1, outputs


def test_debug_mode_waits_for_no_other_task():
    codes, outputs = tasks(("-m", "runner.train", "--config", written(toys.noisy()), "--debug"))
    assert codes == [0] and "srun's" not in outputs[0], outputs


@pytest.mark.parametrize("shown, index", [(4, 3), (1, 0)])
def test_a_task_takes_its_gpu_among_those_that_it_is_shown(shown, index, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: shown)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    os.environ.update(LOCAL_RANK="3", LOCKSTEP_SRUN="1")
    with join_processes(TrainSection(device="cuda", strategy="ddp"), GuardSection(), alone=True) as world:
        assert (world.device, os.environ["LOCAL_RANK"]) == (torch.device("cuda", index), str(index))


def test_two_tasks_on_one_gpu_are_refused():
    check_own_gpus(["a", "b"])
    with pytest.raises(InputError, match="tasks 1 and 2 have the same GPU"):
        check_own_gpus(["a", "b", "b"])
