"""`lockstep submit`: write a job's files, without overwriting anybody else's, and queue it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from runner.cli.launcher import queueing, slurm, snapshot
from runner.cli.launcher.sbatch_options import resource_requests, sbatch_environment
from runner.cli.launcher.script import is_generated, job_folder, render_script, was_edited
from runner.config.load import run_dir_of, text_of, typed_secrets, write_config
from runner.config.origin import Handover
from runner.config.schema import Config
from runner.runtime import console, lock, own_files
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, read_object, write_atomically


class _Submission(NamedTuple):
    """A batch script that the cluster takes, the environment to submit it in, and what to tell the user."""

    script: str
    environment: dict[str, str]
    warnings: list[str]


def submit(configs: Sequence[Config], is_sweep: bool) -> str:
    """Queue the job and return its id. If sbatch refuses it, nothing has been written."""
    home = RunFolder(job_folder(configs, is_sweep))
    folders = [RunFolder(run_dir_of(config)) for config in configs]

    recovered_job = queueing.recover(home.script)
    if recovered_job and all(_is_run_by(config, recovered_job) for config in configs):
        console.warn("This submit was cut short earlier, after it had queued its job. That job stands.")
        return recovered_job

    _check_folders(folders)
    _check_script(home.script)
    code = None
    snapshot_dir = None
    if configs[0].slurm.snapshot:
        code = snapshot.CodeSnapshot(configs, home.path)
        snapshot_dir = snapshot.choose_dir(home.path)
    submission = _largest_accepted(configs, is_sweep, snapshot_dir)

    for folder, config in zip(folders, configs, strict=True):
        _write_configs(folder, config)
    snapshot_report = None
    with home.writing():
        if code and snapshot_dir:
            snapshot_report = code.write(snapshot_dir)
        write_atomically(home.script, submission.script, sources=configs[0].origin.files)

    job = queueing.queue(home.script, folders, is_sweep, submission.environment | _secret_variables(configs))
    for warning in submission.warnings:
        console.warn(warning)
    if snapshot_report:
        print(snapshot_report, file=sys.stderr)  # scripts read the job's id from stdout's first line
    return job


def _is_run_by(config: Config, job: str) -> bool:
    """Return whether `job`, or a task of that array, is the one that runs this very config."""
    folder = RunFolder(run_dir_of(config))
    recorded_job = folder.read_job().get("job", "").partition("_")[0]
    if recorded_job != job:
        return False
    return folder.submitted.read_text(encoding="utf-8") == text_of(config)


def _check_folders(folders: Sequence[RunFolder]) -> None:
    """Raise if one of the run folders is in use, or holds a file that must not be overwritten."""
    jobs = [folder.read_job().get("job") for folder in folders]
    queued = slurm.states(job for job in jobs if job)
    for folder, job in zip(folders, jobs, strict=True):
        if job in queued or lock.owner(folder):
            raise InputError(
                f"{folder.path} is already queued or running. End it with `lockstep stop`, or give a new run_dir."
            )
        _check_job_files(folder)


def _check_job_files(folder: RunFolder) -> None:
    """Raise if a file that `submit` writes is somebody else's. A run that was never submitted may hold such a one."""
    own_files.check_own(folder)
    job_record = read_object(folder.job)
    if job_record and "job" not in job_record:
        _refuse_to_overwrite(folder.job)
    # Every config that Lockstep writes has the key import_paths.
    if folder.submitted.exists() and not job_record and b"\nimport_paths:" not in folder.submitted.read_bytes():
        _refuse_to_overwrite(folder.submitted)


def _check_script(path: Path) -> None:
    """Raise if there is a batch script at `path` that is not as `submit` wrote it."""
    if not path.exists():
        return
    script = path.read_bytes().decode(errors="replace")
    if not is_generated(script):
        _refuse_to_overwrite(path)
    if was_edited(script):
        raise InputError(
            f"{path} has been edited, and would be overwritten. Move it away, and put its changes in slurm.setup or "
            "slurm.sbatch_options. Or give it to sbatch yourself."
        )


def _refuse_to_overwrite(path: Path) -> NoReturn:
    raise InputError(
        f"{path} would be overwritten, and Lockstep did not write it. Give another run_dir, or move it away."
    )


def _largest_accepted(configs: Sequence[Config], is_sweep: bool, snapshot_dir: Path | None) -> _Submission:
    """Return the script with the largest request for CPUs and memory that passes `sbatch --test-only`."""
    requests = resource_requests(configs)
    refusal = None
    for request in requests:
        script = render_script(configs, is_sweep, snapshot_dir, request)
        environment, warnings = sbatch_environment(script)
        try:
            slurm.call("sbatch", "--test-only", script=script, environment=environment)
        except InputError as error:
            refusal = error
            continue
        if refusal:
            warnings.append(
                f"The cluster refuses {' '.join(requests[0])}, so the job asks for {' '.join(request) or 'neither'}. "
                "Set slurm.cpus and slurm.memory to what its nodes have."
            )
        return _Submission(script, environment, warnings)
    raise InputError("\n".join([str(refusal), *warnings]))


def _write_configs(folder: RunFolder, config: Config) -> None:
    """Write the config that the job reads. A new run also gets its config.yaml."""
    with folder.writing():
        folder.path.mkdir(parents=True, exist_ok=True)
        own_files.adopt(folder)
        write_config(config, folder.submitted)
        if not folder.config.exists():
            write_config(config, folder.config)


def _secret_variables(configs: Sequence[Config]) -> dict[str, str]:
    """Return the environment variables that carry the configs' secrets to the job, since no file may hold them."""
    secrets = {}
    for config in configs:
        secrets.update(typed_secrets(config))
    return Handover(secrets, {}).variables()
