"""Handing a batch script to sbatch, so that a `submit` that is killed meanwhile does not lose track of its job.

A note lies beside the script from before sbatch is called until the job is recorded. It lists the script's earlier
jobs, so that the next `submit` can tell whether a new one was queued.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.cli.launcher import slurm
from runner.runtime.run_folder import RunFolder, read_object, write_atomically

_NOTE_NAME = ".lockstep-submitting.json"


def queue(script: Path, folders: Sequence[RunFolder], is_sweep: bool, environment: Mapping[str, str]) -> str:
    """Queue a script, record its job in each of the run folders, and return the job's id."""
    note_file = script.with_name(_NOTE_NAME)
    note = {
        "runs": [os.path.relpath(folder.path, script.parent) for folder in folders],
        "is_sweep": is_sweep,
        "earlier": slurm.jobs_of(script),
    }
    write_atomically(note_file, json.dumps(note))

    answer = slurm.call("sbatch", "--parsable", os.fspath(script), environment=environment)
    job = answer.splitlines()[-1].partition(";")[0]  # the cluster's name may follow
    _record_job(job, folders, is_sweep)
    note_file.unlink()
    return job


def recover(script: Path) -> str | None:
    """Record the job that a killed `submit` queued for this script, if it is still in the queue, and return its id."""
    note_file = script.with_name(_NOTE_NAME)
    note = read_object(note_file)
    if not note:
        return None

    new_jobs = [job for job in slurm.jobs_of(script) if job not in note["earlier"]]
    job = new_jobs[0] if new_jobs else None
    if job:
        folders = [RunFolder(script.parent / run) for run in note["runs"]]
        _record_job(job, folders, note["is_sweep"])
    note_file.unlink()
    return job


def _record_job(job: str, folders: Sequence[RunFolder], is_sweep: bool) -> None:
    for index, folder in enumerate(folders):
        if folder.path.is_dir():
            folder.write_job(f"{job}_{index}" if is_sweep else job)
