"""Calling SLURM's commands, and reading their answers."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from runner.runtime.errors import InputError, RunError

_RETRY_PAUSES = (1, 4, 15)  # in seconds
_CONTROLLER_BUSY = re.compile("timed out|Unable to contact|did not answer|temporarily")
# Defaults that people set in their profile. They filter a look-up, change its format, or make it ask a question.
_PREFERENCE_VARIABLE = re.compile(
    r"(SQUEUE|SCANCEL|SCONTROL|SINFO|SACCT)_.*|SLURM_(TIME_FORMAT|BITSTR_LEN|JSON|YAML|DEBUG_FLAGS)"
)


def call(command: str, *arguments: str, script: str | None = None, environment: Mapping[str, str] | None = None) -> str:
    """Run one of SLURM's commands, with `script` as its input, and return its output."""
    if environment is None:
        environment = os.environ
    # sbatch reads none of the preferences, and passes its environment on to the user's own lines in the job.
    if command != "sbatch":
        environment = {name: value for name, value in environment.items() if not _PREFERENCE_VARIABLE.fullmatch(name)}

    try:
        result = subprocess.run(
            [command, *arguments], input=script, capture_output=True, text=True, timeout=120, env=environment
        )
    except FileNotFoundError:
        raise InputError(
            f"{command} was not found. Run this on a cluster's login node, or use `lockstep run` on this machine."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command} did not answer in two minutes. Check the cluster with sinfo.") from None
    if result.returncode:
        raise InputError(f"{command} refused. It said:\n{result.stderr.strip()}")
    return result.stdout.strip()


def call_with_retries(command: str, *arguments: str) -> str:
    """Run a command as `call` does, and try again if the controller is too busy to answer, as it often is once."""
    for pause in _RETRY_PAUSES:
        try:
            return call(command, *arguments)
        except RunError as error:
            if not _CONTROLLER_BUSY.search(str(error)):
                raise
        time.sleep(pause)
    return call(command, *arguments)


def jobs_of(script: Path) -> list[str]:
    """Return the ids of this user's queued jobs that were submitted with `script`. An array has one id."""
    answer = call_with_retries("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F %o")
    jobs = set()
    for line in answer.splitlines():
        job, _, command = line.partition(" ")
        if command == str(script):
            jobs.add(job)
    return sorted(jobs)


def states(jobs: Iterable[str]) -> dict[str, str]:
    """Return the state, such as PENDING or RUNNING, of each of these jobs that is still in the queue."""
    job_list = ",".join(jobs)
    if not job_list or not shutil.which("squeue"):
        return {}
    try:
        answer = call_with_retries("squeue", "--noheader", "--all", "--array", "--format=%i %T", f"--jobs={job_list}")
    except RunError as error:
        if "Invalid job id" in str(error):  # SLURM has forgotten it
            return {}
        raise RunError(str(error)) from None  # not an InputError: the user is not at fault

    job_states = {}
    for line in answer.splitlines():
        job, state = line.split()[:2]
        job_states[job] = state
    return job_states
