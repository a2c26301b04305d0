"""`lockstep job`: the inside of a batch script. It starts `lockstep run` on each node, and decides about a requeue."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from runner.cli.launcher import slurm, snapshot
from runner.config.load import load_config, run_dir_of
from runner.config.schema import Config
from runner.runtime import console, lock
from runner.runtime.environment import COPIES_VARIABLE, JOB_VARIABLE, job_tokens
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import RunFolder

_STRAGGLER_SECONDS = 120  # how long the other nodes get once one has ended; rank zero may still be uploading
_POLL_SECONDS = 0.2
# Given a count of CPUs, srun confines its task to it. Given none, the task gets all that the job has on its node.
_CPU_COUNT_VARIABLES = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")


def run_job(source: str, overrides: Sequence[str], processes: int | None) -> int:
    """Run the config on the job's nodes, requeue the job if the run should go on, and return its exit status."""
    job = _job_id()
    config = load_config(source, overrides)
    folder = RunFolder(run_dir_of(config))
    if folder.stop_request() == job:
        return Exit.INTERRUPTED
    console.say(f"Job {job} starts on {os.environ['SLURM_JOB_NODELIST']} at {time.strftime('%Y-%m-%d %H:%M:%S')}.")

    try:
        environment = _srun_environment(job)
    except InputError as error:
        _give_up(folder, str(error))
        return Exit.BAD_INPUT

    start_step = _newest_step(folder)
    command = _srun_command(config, [source, *overrides], processes)
    code, signalled = _run_srun(command, environment, folder, job)

    if code == Exit.DONE or folder.stop_request() == job:
        return code
    if code == Exit.BAD_INPUT:
        _give_up(folder, f"Job {job} was refused; its log says why.")
        return code
    if code == Exit.INTERRUPTED and not signalled and not folder.read_summary().get("signalled"):
        return code  # the run chose to stop
    # No signal tells scancel from preemption, and a requeue would bring a cancelled job back.
    if slurm.states([job]).get(job) != "RUNNING":
        return code

    step = _newest_step(folder)
    fruitless = 0 if step > start_step else _fruitless_attempts(folder, job, step) + 1
    if fruitless >= config.slurm.max_attempts or not folder.is_run():
        _give_up(folder, f"Job {job} made no progress in {fruitless} attempts, and is not requeued.")
        return Exit.FAILED
    folder.write_job(job, fruitless=fruitless, step=step)
    console.say(f"Requeueing job {job}.")
    slurm.call_with_retries("scontrol", "requeue", job)
    return code


def _job_id() -> str:
    """Return the id that names this job, or this task of an array, to SLURM's commands."""
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError(
            "`lockstep job` runs inside a batch script. Use `lockstep submit`, or sbatch a script from slurm/."
        )
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    if array:  # the bare id of an array's last task means the whole array
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ["SLURM_JOB_ID"]


def _newest_step(folder: RunFolder) -> int:
    return max(folder.checkpoint_steps(), default=0)


def _fruitless_attempts(folder: RunFolder, job: str, step: int) -> int:
    """Return how many earlier attempts of `job` in a row did not get beyond the checkpoint of `step`."""
    record = folder.read_job()
    if record.get("job") == job and record.get("step") == step:
        return int(record.get("fruitless", 0))
    return 0


def _give_up(folder: RunFolder, message: str) -> None:
    """Print `message`, and mark the run as failed. An error that its summary already has is kept."""
    console.say(message)
    summary = {"step": 0, "error": message} | folder.read_summary()
    if folder.is_run() and summary.get("status") != "finished" and not lock.owner(folder):
        folder.write_summary(summary | {"status": "failed"})


def _srun_environment(job: str) -> dict[str, str]:
    """Return srun's environment, which tells the processes their job and where its snapshot of the code is."""
    environment = dict(os.environ)
    for name in _CPU_COUNT_VARIABLES:
        environment.pop(name, None)
    snapshot_dir = environment.pop(snapshot.VARIABLE, None)
    copies = snapshot.copies_in(Path(snapshot_dir)) if snapshot_dir else {}
    environment[JOB_VARIABLE] = job
    environment[COPIES_VARIABLE] = json.dumps(copies)
    return environment


def _srun_command(config: Config, arguments: list[str], processes: int | None) -> list[str]:
    """Return the command that starts `lockstep run` with `arguments` once on each node."""
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    processes = processes or config.slurm.processes_per_node or int(os.environ.get("SLURM_GPUS_ON_NODE", "0")) or 1
    first_node = slurm.call("scontrol", "show", "hostnames").split()[0]
    srun = [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--export=ALL",
        "--kill-on-bad-exit=0",
        f"--wait={_STRAGGLER_SECONDS}",
        "--cpu-bind=none",
        *config.slurm.srun_options,
    ]
    lockstep_run = [config.slurm.python or sys.executable, "-P", "-m", "runner", "run", *arguments]
    layout = [f"--processes={processes}", f"--machines={nodes}", f"--port={_free_port()}", f"--address={first_node}"]
    return srun + lockstep_run + layout


def _free_port() -> int:
    """Return a port that is free on the job's first node, which is where a batch script runs."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _run_srun(command: list[str], environment: dict[str, str], folder: RunFolder, job: str) -> tuple[int, bool]:
    """Run srun, and return its exit status and whether SLURM signalled that the job's time is up."""
    signalled = False

    def note_signal(number: int, frame: object) -> None:
        nonlocal signalled
        signalled = True

    signal.signal(signal.SIGUSR1, note_signal)
    signal.signal(signal.SIGTERM, note_signal)

    stop_for_good, stop_this_start = job_tokens(job)
    srun = subprocess.Popen(command, env=environment)
    while True:
        try:
            code = srun.wait(_POLL_SECONDS)
            break
        except subprocess.TimeoutExpired:
            # The request goes in a file, which needs no process to be ready for a signal, and reaches into containers.
            if signalled and folder.path.is_dir() and folder.stop_request() not in (stop_for_good, stop_this_start):
                folder.request_stop(stop_this_start)

    if code not in list(Exit):
        code = Exit.FAILED
    return code, signalled
