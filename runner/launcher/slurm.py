"""SLURM's own commands."""

import subprocess
from collections.abc import Iterable

from runner.errors import InputError, RunError


def call(command: str, *arguments: str, script: str | None = None) -> str:
    try:
        done = subprocess.run([command, *arguments], input=script, capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise InputError(
            f"{command} was not found. Run this on a cluster's login node, or use `lockstep run` on this machine."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command} did not answer in two minutes. Check the cluster with sinfo.") from None
    if done.returncode:
        raise InputError(f"{command} refused. It said:\n{done.stderr.strip()}")
    return done.stdout.strip()


def states(jobs: Iterable[str]) -> dict[str, str]:
    """The state, such as PENDING or RUNNING, of each of these jobs that is still in the queue."""
    wanted = ",".join(jobs)
    try:
        rows = call("squeue", "--noheader", "--array", "--format=%i %T", f"--jobs={wanted}") if wanted else ""
    except RunError:  # there is no SLURM here, or it has forgotten the job
        return {}
    return {row.split()[0]: row.split()[1] for row in rows.splitlines()}
