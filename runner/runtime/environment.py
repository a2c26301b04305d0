"""What torch elastic, srun and `lockstep job` tell a process through its environment."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

JOB_VARIABLE = "LOCKSTEP_JOB"
COPIES_VARIABLE = "LOCKSTEP_FROZEN_FOLDERS"
SRUN_VARIABLE = "LOCKSTEP_SRUN"


def rank() -> int:
    """This process's number among all, from 0."""
    return _number("RANK")


def local_rank() -> int:
    """This process's number on its machine."""
    return _number("LOCAL_RANK")


def world_size() -> int:
    """The processes on all machines."""
    return _number("WORLD_SIZE") or 1


def local_world_size() -> int | None:
    """The processes on this machine, if the launcher says."""
    return _number("LOCAL_WORLD_SIZE") or None


def shares_gpu() -> bool:
    """Whether all processes are to use the first GPU, over gloo. That is slow, and meant for tests."""
    return os.environ.get("LOCKSTEP_SHARE_GPU") == "1"


def srun_tasks() -> int:
    """The tasks that srun started together. A batch script has SLURM_NTASKS too, but is only one."""
    return _number("SLURM_STEP_NUM_TASKS") or 1


def is_srun_run() -> bool:
    """Whether the run's processes are srun's own tasks."""
    return SRUN_VARIABLE in os.environ


def restart_count() -> int:
    """How often torch elastic has restarted this launch's processes."""
    return _number("TORCHELASTIC_RESTART_COUNT")


def may_restart() -> bool:
    """Whether torch elastic would start this process again if it failed."""
    return _number("TORCHELASTIC_MAX_RESTARTS") > 0


def job() -> str | None:
    """The id of the SLURM job that `lockstep job` looks after, if this process belongs to one."""
    return os.environ.get(JOB_VARIABLE)


def frozen_folders() -> dict[str, str]:
    """Each of the project's folders, and its copy in the job's snapshot. Empty without one."""
    return dict(json.loads(os.environ.get(COPIES_VARIABLE, "{}")))


def requeue_count() -> int:
    """How often SLURM has started this job again."""
    return _number("SLURM_RESTART_COUNT")


def job_tokens(job: str) -> list[str]:
    """What a stop request names to stop a SLURM job for good, and to stop only this start of it."""
    return [job, f"{job} start {requeue_count()}"]


@contextmanager
def setting(variable: str, value: str) -> Iterator[None]:
    """Set a variable for a while. Left set, it would mislead the caller's other libraries and jobs."""
    before = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = before


def default(variable: str, value: str) -> AbstractContextManager[None]:
    """Set a variable for a while, unless it is set already."""
    return setting(variable, os.environ.get(variable, value))


def _number(variable: str) -> int:
    return int(os.environ.get(variable, "0"))
