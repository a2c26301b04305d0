"""Handing a batch script to sbatch, so that a `submit` that is killed meanwhile does not lose track of its job."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.cli.launcher import slurm
from runner.runtime.run_folder import RunFolder, read_object, write_atomically

_NOTE = ".lockstep-submitting.json"  # beside the script, from before sbatch is called until its job is recorded


def queue(script: Path, folders: Sequence[RunFolder], is_sweep: bool, environment: Mapping[str, str]) -> str:
    """Queue a script, record its job in each of the run folders, and return the job's id."""
    note = script.with_name(_NOTE)
    runs = [os.path.relpath(folder.path, script.parent) for folder in folders]
    write_atomically(note, json.dumps({"runs": runs, "is_sweep": is_sweep, "earlier": slurm.jobs_of(script)}))
    answer = slurm.call("sbatch", "--parsable", os.fspath(script), environment=environment)
    job = answer.splitlines()[-1].partition(";")[0]
    _record(job, folders, is_sweep)
    note.unlink()
    return job


def recover(script: Path) -> str | None:
    """Record the job that a killed `submit` queued for this script, if it is still in the queue, and return its id."""
    note = script.with_name(_NOTE)
    noted = read_object(note)
    if not noted:
        return None
    job = next((job for job in slurm.jobs_of(script) if job not in noted["earlier"]), None)
    if job:
        _record(job, [RunFolder(script.parent / run) for run in noted["runs"]], noted["is_sweep"])
    note.unlink()
    return job


def _record(job: str, folders: Sequence[RunFolder], is_sweep: bool) -> None:
    for index, folder in enumerate(folders):
        if folder.path.is_dir():
            folder.write_job(f"{job}_{index}" if is_sweep else job)
