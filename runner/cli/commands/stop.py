"""`lockstep stop`: a run saves and ends, and a job that is still waiting is cancelled."""

from runner.cli.launcher import slurm
from runner.runtime import lock
from runner.runtime.run_folder import RunFolder


def stop(run: RunFolder) -> str:
    """Ask a run to stop, or cancel its waiting job. Returns what to tell the user."""
    holder, job = lock.owner(run), run.read_job().get("job", "")
    queued_as = slurm.states([job]).get(job) if job else None
    if not holder and not queued_as:
        return f"{run.path} is not running."
    run.request_stop(holder["token"] if holder else job)
    if not holder and queued_as != "RUNNING":
        slurm.call("scancel", job)
        return f"Cancelled job {job} of {run.path}, which was waiting."
    return f"Asked {run.path} to save and stop."
