"""SLURM's own commands."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from runner.runtime.errors import InputError, RunError

_PAUSES = (1, 4, 15)  # in seconds, between tries
# Defaults that people set in their profile. They filter a look-up, change its format, or make it ask a question.
_PREFERENCE = re.compile(
    r"(SQUEUE|SCANCEL|SCONTROL|SINFO|SACCT)_.*|SLURM_(TIME_FORMAT|BITSTR_LEN|JSON|YAML|DEBUG_FLAGS)"
)


def call(command: str, *arguments: str, script: str | None = None, environment: Mapping[str, str] | None = None) -> str:
    """A command's output. `script` is its input."""
    given = os.environ if environment is None else environment
    # sbatch reads none of them, and passes its environment on to the user's own lines in the job.
    environment = {
        name: value for name, value in given.items() if command == "sbatch" or not _PREFERENCE.fullmatch(name)
    }
    try:
        done = subprocess.run(
            [command, *arguments], input=script, capture_output=True, text=True, timeout=120, env=environment
        )
    except FileNotFoundError:
        raise InputError(
            f"{command} was not found. Run this on a cluster's login node, or use `lockstep run` on this machine."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command} did not answer in two minutes. Check the cluster with sinfo.") from None
    if done.returncode:
        raise InputError(f"{command} refused. It said:\n{done.stderr.strip()}")
    return done.stdout.strip()


def call_with_retries(command: str, *arguments: str) -> str:
    """A busy controller often fails to answer once."""
    for pause in _PAUSES:
        try:
            return call(command, *arguments)
        except RunError as error:
            if not re.search("timed out|Unable to contact|did not answer|temporarily", str(error)):
                raise
        time.sleep(pause)
    return call(command, *arguments)


def jobs_of(script: Path) -> list[str]:
    """The ids of this user's queued jobs that were submitted with this script. An array has one."""
    rows = call_with_retries("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F %o")
    jobs = [row.partition(" ") for row in rows.splitlines()]
    return sorted({job for job, _, command in jobs if command == str(script)})


def states(jobs: Iterable[str]) -> dict[str, str]:
    """The state, such as PENDING or RUNNING, of each of these jobs that is still in the queue."""
    wanted = ",".join(jobs)
    if not wanted or not shutil.which("squeue"):
        return {}
    try:
        rows = call_with_retries("squeue", "--noheader", "--all", "--array", "--format=%i %T", f"--jobs={wanted}")
    except RunError as error:
        if "Invalid job id" in str(error):  # SLURM has forgotten it
            return {}
        raise RunError(str(error)) from None
    return {row.split()[0]: row.split()[1] for row in rows.splitlines()}
