"""The environment variables that torch elastic, srun and `lockstep job` set for a process."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

JOB_VARIABLE = "LOCKSTEP_JOB"
COPIES_VARIABLE = "LOCKSTEP_FROZEN_FOLDERS"
SRUN_VARIABLE = "LOCKSTEP_SRUN"


def rank() -> int:
    """Return this process's number among all of the run's processes, from 0."""
    return _number("RANK")


def local_rank() -> int:
    """Return this process's number on its machine, from 0."""
    return _number("LOCAL_RANK")


def world_size() -> int:
    """Return the number of processes on all machines."""
    return _number("WORLD_SIZE") or 1


def local_world_size() -> int | None:
    """Return the number of processes on this machine, or None if the launcher does not say."""
    return _number("LOCAL_WORLD_SIZE") or None


def shares_gpu() -> bool:
    """Return whether all processes are to use the first GPU, over gloo. That is slow, and meant for tests."""
    return os.environ.get("LOCKSTEP_SHARE_GPU") == "1"


def srun_tasks() -> int:
    """Return the number of tasks that srun started together."""
    # SLURM_NTASKS would not do: a batch script has it too, and is only one process.
    return _number("SLURM_STEP_NUM_TASKS") or 1


def is_srun_run() -> bool:
    """Return whether srun started the run's processes itself, with no launcher in between."""
    return SRUN_VARIABLE in os.environ


def restart_count() -> int:
    """Return how often torch elastic has restarted this launch's processes."""
    return _number("TORCHELASTIC_RESTART_COUNT")


def may_restart() -> bool:
    """Return whether torch elastic would start this process again if it failed."""
    return _number("TORCHELASTIC_MAX_RESTARTS") > 0


def will_restart() -> bool:
    """Return whether torch elastic has a restart left for this launch."""
    return restart_count() < _number("TORCHELASTIC_MAX_RESTARTS")


def job() -> str | None:
    """Return the id of this process's SLURM job, if `lockstep job` looks after it."""
    return os.environ.get(JOB_VARIABLE)


def frozen_folders() -> dict[str, str]:
    """Return a map from the project's folders to their copies in the job's snapshot. It is empty without one."""
    return dict(json.loads(os.environ.get(COPIES_VARIABLE, "{}")))


def requeue_count() -> int:
    """Return how often SLURM has started this job again."""
    return _number("SLURM_RESTART_COUNT")


def job_tokens(job: str) -> list[str]:
    """Return the two tokens that a stop request may name: one stops a SLURM job for good, one only this start of it."""
    return [job, f"{job} start {requeue_count()}"]


@contextmanager
def setting(variable: str, value: str) -> Iterator[None]:
    """Set a variable within a `with` block. Left set, it would mislead the caller's other libraries and jobs."""
    previous = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = previous


def default(variable: str, value: str) -> AbstractContextManager[None]:
    """Set a variable within a `with` block, unless it is set already."""
    return setting(variable, os.environ.get(variable, value))


def _number(variable: str) -> int:
    return int(os.environ.get(variable, "0"))
