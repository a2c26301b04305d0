"""`lockstep stop`: a run saves and ends, and a job that is still waiting is cancelled."""

from runner.cli.launcher import slurm
from runner.runtime import lock
from runner.runtime.run_folder import RunFolder


def stop(run: RunFolder) -> str:
    """Ask a run to stop, or cancel its waiting job. Return what to tell the user."""
    lock_owner = lock.owner(run)
    job = run.read_job().get("job", "")
    job_state = slurm.states([job]).get(job) if job else None

    if lock_owner:
        run.request_stop(lock_owner["token"])
    elif job_state:
        run.request_stop(job)
        if job_state != "RUNNING":
            slurm.call("scancel", job)
            return f"Cancelled job {job} of {run.path}, which was waiting."
    else:
        return f"{run.path} is not running."
    return f"Asked {run.path} to save and stop."
