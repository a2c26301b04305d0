"""`lockstep submit`: the batch script, and handing it to sbatch."""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner import bundled
from runner.config import text
from runner.config.load import run_dir_of
from runner.config.schema import Config
from runner.errors import InputError
from runner.folder import lock
from runner.folder.files import RunFolder, write_atomically
from runner.launcher import slurm

_FROZEN = "submitted.yaml"


def home_of(configs: Sequence[Config], is_sweep: bool) -> Path:
    """Where the script and the logs go."""
    return run_dir_of(configs[0]).parent if is_sweep else run_dir_of(configs[0])


def batch_script(configs: Sequence[Config], is_sweep: bool) -> str:
    config, home = configs[0], home_of(configs, is_sweep)
    settings = config.slurm
    if "\\" in str(home) or not str(home).isprintable():
        raise InputError(
            f"SLURM cannot write a log under {str(home)!r}. Give a run_dir without backslashes or line breaks."
        )
    processes = settings.processes_per_node or settings.gpus_per_node or 1
    options = {
        "job-name": home.name if is_sweep else config.name,
        "array": f"0-{len(configs) - 1}" if is_sweep else None,
        "nodes": settings.nodes,  # with --ntasks-per-node too, a range would always get its minimum
        "gres": f"gpu:{settings.gpus_per_node}" if settings.gpus_per_node else None,
        "cpus-per-task": settings.cpus or processes * (1 + max(each.data.workers for each in configs)),
        "mem": settings.memory,
        **{key: getattr(settings, key) for key in ("time", "partition", "account", "qos", "constraint")},
        "output": str(home).replace("%", "%%") + ("/slurm-%a.log" if is_sweep else "/slurm.log"),
        "open-mode": "append",
        "signal": f"B:USR1@{settings.warning_seconds}",
    }
    directives = [_directive(f"--{name}={value}") for name, value in options.items() if value is not None]
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quote"] = _quoted
    return environment.from_string((bundled.folder("slurm") / "job.sbatch.j2").read_text()).render(
        directives=[*directives, "--requeue", *map(_directive, settings.sbatch_options)],
        setup=settings.setup,
        python=sys.executable,
        processes=processes,
        configs=[str(run_dir_of(each) / _FROZEN) for each in configs],
        is_sweep=is_sweep,
    )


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
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The run folder {folder.path} cannot be made: {error.strerror}. Give another run_dir."
            ) from None
        for path in (folder.path / _FROZEN, *([] if folder.config.exists() else [folder.config])):
            write_atomically(path, text.dump(config.plain()))
    write_atomically(home / "job.sbatch", script)
    job = slurm.call("sbatch", "--parsable", os.fspath(home / "job.sbatch")).splitlines()[-1].partition(";")[0]
    for index, folder in enumerate(folders):
        write_atomically(folder.job, json.dumps({"job": f"{job}_{index}" if is_sweep else job}))
    return job


def _directive(option: str) -> str:
    """sbatch reads a directive with quotes and backslashes, and expands nothing."""
    name, equals, value = option.partition("=")
    if not equals or shlex.quote(value) == value:
        return option
    return name + '="' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _quoted(word: str) -> str:
    return (
        shlex.quote(word) if not set(word) & set("$`") else '"' + "".join("\\" * (c in '$`"\\') + c for c in word) + '"'
    )
