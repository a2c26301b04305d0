"""`lockstep job`: the inside of a batch script. It starts one task on each node, and then decides about a requeue."""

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
# Given a count of CPUs, srun confines the task to it. Given none, the task gets all that the job has on its node.
_CPU_COUNTS = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")


def run_job(source: str, overrides: Sequence[str], processes: int | None) -> int:
    """Run the config on the job's nodes, requeue the job if the run should go on, and return its status."""
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError(
            "`lockstep job` runs inside a batch script. Use `lockstep submit`, or sbatch a script from slurm/."
        )
    # The bare id of an array's last task means the whole array.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]
    config = load_config(source, overrides)
    folder = RunFolder(run_dir_of(config))
    if folder.stop_request() == job:
        return Exit.INTERRUPTED
    console.say(f"Job {job} starts on {os.environ['SLURM_JOB_NODELIST']} at {time.strftime('%Y-%m-%d %H:%M:%S')}.")

    place = os.environ.get(snapshot.VARIABLE)
    try:
        copies = snapshot.copies_in(Path(place)) if place else {}
    except InputError as error:
        _give_up(folder, str(error))
        return Exit.BAD_INPUT
    environment = {name: value for name, value in os.environ.items() if name not in (*_CPU_COUNTS, snapshot.VARIABLE)}
    environment |= {JOB_VARIABLE: job, COPIES_VARIABLE: json.dumps(copies)}

    before = _newest_step(folder)
    code, signalled = _run_nodes(config, [source, *overrides], processes, job, environment)
    if code == Exit.DONE or folder.stop_request() == job:
        return code
    if code == Exit.BAD_INPUT:
        _give_up(folder, f"Job {job} was refused; its log says why.")
        return code
    if code == Exit.INTERRUPTED and not (signalled or folder.read_summary().get("signalled")):
        return code
    # No signal tells scancel from preemption, and a requeue would bring a cancelled job back.
    if slurm.states([job]).get(job) != "RUNNING":
        return code
    record, step = folder.read_job(), _newest_step(folder)
    earlier = record.get("fruitless", 0) if (record.get("job"), record.get("step")) == (job, step) else 0
    fruitless = 0 if step > before else earlier + 1
    if fruitless >= config.slurm.max_attempts or not folder.is_run():
        _give_up(folder, f"Job {job} made no progress in {fruitless} attempts, and is not requeued.")
        return Exit.FAILED
    folder.write_job(job, fruitless=fruitless, step=step)
    console.say(f"Requeueing job {job}.")
    slurm.call_with_retries("scontrol", "requeue", job)
    return code


def _newest_step(folder: RunFolder) -> int:
    return max(folder.checkpoint_steps(), default=0)


def _give_up(folder: RunFolder, message: str) -> None:
    console.say(message)
    summary = {"step": 0, "error": message} | folder.read_summary()
    if folder.is_run() and summary.get("status") != "finished" and not lock.owner(folder):
        folder.write_summary(summary | {"status": "failed"})


def _run_nodes(
    config: Config, arguments: list[str], processes: int | None, job: str, environment: dict[str, str]
) -> tuple[int, bool]:
    """Return srun's status, and whether SLURM signalled that the job's time is up."""
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    with socket.socket() as probe:  # a batch script runs on the job's first node
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    processes = processes or config.slurm.processes_per_node or int(os.environ.get("SLURM_GPUS_ON_NODE", "0")) or 1
    command = [
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL"),
        *("--kill-on-bad-exit=0", f"--wait={_STRAGGLER_SECONDS}", "--cpu-bind=none"),
        *config.slurm.srun_options,
        *(config.slurm.python or sys.executable, "-P", "-m", "runner", "run", *arguments),
        *(f"--processes={processes}", f"--machines={nodes}", f"--port={port}"),
        f"--address={slurm.call('scontrol', 'show', 'hostnames').split()[0]}",
    ]
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received.append(number))
    folder, tokens = RunFolder(run_dir_of(config)), job_tokens(job)
    srun = subprocess.Popen(command, env=environment)
    while True:
        try:
            code = srun.wait(0.2)
        except subprocess.TimeoutExpired:
            # In a file, which needs no process to be ready for a signal, and reaches into containers.
            if received and folder.path.is_dir() and folder.stop_request() not in tokens:
                folder.request_stop(tokens[1])
        else:
            return (code if code in list(Exit) else Exit.FAILED), bool(received)
