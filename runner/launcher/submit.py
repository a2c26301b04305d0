"""`lockstep submit`: handing a job to sbatch."""

import os
from collections.abc import Sequence

from runner.config.load import run_dir_of, write_config
from runner.config.schema import Config
from runner.errors import InputError
from runner.folder import lock
from runner.folder.files import RunFolder, write_atomically
from runner.launcher import slurm
from runner.launcher.script import batch_script, home_of


def submit(configs: Sequence[Config], is_sweep: bool) -> str:
    """Queue the job and return its id. If sbatch refuses it, nothing has been written."""
    script, home = batch_script(configs, is_sweep), home_of(configs, is_sweep)
    folders = [RunFolder(run_dir_of(config)) for config in configs]
    queued = slurm.states(job for folder in folders if (job := folder.read_job().get("job")))
    for folder in folders:
        if folder.read_job().get("job") in queued or lock.owner(folder):
            raise InputError(
                f"{folder.path} is already queued or running. End it with `lockstep stop`, or give a new run_dir."
            )
    slurm.call("sbatch", "--test-only", script=script)
    for folder, config in zip(folders, configs, strict=True):
        with folder.writing():
            folder.path.mkdir(parents=True, exist_ok=True)
            write_config(config, folder.submitted)
            if not folder.config.exists():
                write_config(config, folder.config)
    write_atomically(home / "job.sbatch", script)
    job = slurm.call("sbatch", "--parsable", os.fspath(home / "job.sbatch")).splitlines()[-1].partition(";")[0]
    for index, folder in enumerate(folders):
        folder.write_job(f"{job}_{index}" if is_sweep else job)
    return job
