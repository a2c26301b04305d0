"""`lockstep submit`: the batch script for a config or a sweep, and handing it to sbatch."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.cli.launcher import slurm
from runner.config.load import run_dir_of, write_config
from runner.config.schema import Config
from runner.runtime import bundled, lock
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, write_atomically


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


def home_of(configs: Sequence[Config], is_sweep: bool) -> Path:
    """Where the script and the logs go."""
    return run_dir_of(configs[0]).parent if is_sweep else run_dir_of(configs[0])


def batch_script(configs: Sequence[Config], is_sweep: bool) -> str:
    """The batch script of one run, or of a job array with one task for each config."""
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
        configs=[str(RunFolder(run_dir_of(each)).submitted) for each in configs],
        is_sweep=is_sweep,
    )


def _directive(option: str) -> str:
    """sbatch reads a directive with quotes and backslashes, and expands nothing."""
    name, equals, value = option.partition("=")
    if not equals or shlex.quote(value) == value:
        return option
    return name + '="' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _quoted(word: str) -> str:
    """shellcheck takes a $ or a backquote in single quotes for a mistake, so those are escaped in double ones."""
    if "$" not in word and "`" not in word:
        return shlex.quote(word)
    return '"' + re.sub(r'[$`"\\]', r"\\\g<0>", word) + '"'
