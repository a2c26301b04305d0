"""`lockstep submit`: the batch script for a config or a sweep, and handing it to sbatch."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.cli.launcher import slurm, snapshot
from runner.config.load import run_dir_of, write_config
from runner.config.schema import Config
from runner.runtime import bundled, console, lock, own_files
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, write_atomically

_SIGNATURE = b"Written by `lockstep submit`"
_CPUS_PER_GPU, _GIGABYTES_PER_GPU = 4, 30  # a node with 8 GPUs, 32 cores and 256 GB still fits
# sbatch's options and variables that set the same thing as the option on the right.
_SAME_AS = {
    **dict.fromkeys(("mem-per-node", "mem-per-cpu", "mem-per-gpu"), "mem"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"), "gres"),
    **{"cpus-per-gpu": "cpus-per-task", "timelimit": "time", "array-inx": "array", "no-requeue": "requeue"},
}
# What SLURM sets within a job, and the variables among those that say how to reach the cluster.
_OF_A_JOB = re.compile(r"(SLURMD?|SRUN|PMIX?)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def submit(configs: Sequence[Config], is_sweep: bool) -> str:
    """Queue the job and return its id. If sbatch refuses it, nothing has been written."""
    home = home_of(configs, is_sweep)
    folders = [RunFolder(run_dir_of(config)) for config in configs]
    queued = slurm.states(job for folder in folders if (job := folder.read_job().get("job")))
    for folder in folders:
        if folder.read_job().get("job") in queued or lock.owner(folder):
            raise InputError(
                f"{folder.path} is already queued or running. End it with `lockstep stop`, or give a new run_dir."
            )
        own_files.check_own(folder)
    if is_sweep and (earlier := RunFolder(home).script).exists() and _SIGNATURE not in earlier.read_bytes():
        raise InputError(f"{earlier} would be overwritten, and Lockstep did not write it. Give another run_dir.")
    code = snapshot.Snapshot(configs, home) if configs[0].slurm.snapshot else None
    place = snapshot.place_in(home) if code else None
    script, environment, warnings = _accepted_script(configs, is_sweep, place)
    for folder, config in zip(folders, configs, strict=True):
        with folder.writing():
            folder.path.mkdir(parents=True, exist_ok=True)
            own_files.adopt(folder)
            write_config(config, folder.submitted)
            if not folder.config.exists():
                write_config(config, folder.config)
    with RunFolder(home).writing():
        report = code.write(place) if code and place else None
        write_atomically(home / "job.sbatch", script)
    answer = slurm.call("sbatch", "--parsable", os.fspath(home / "job.sbatch"), environment=environment)
    job = answer.splitlines()[-1].partition(";")[0]
    for index, folder in enumerate(folders):
        folder.write_job(f"{job}_{index}" if is_sweep else job)
    for warning in warnings:
        console.warn(warning)
    if report:
        print(report, file=sys.stderr)  # scripts read the job's id from stdout's first line
    return job


def home_of(configs: Sequence[Config], is_sweep: bool) -> Path:
    """Where the script and the logs go."""
    return run_dir_of(configs[0]).parent if is_sweep else run_dir_of(configs[0])


def batch_script(configs: Sequence[Config], is_sweep: bool) -> str:
    """The batch script of one run, or of a job array with one task for each config."""
    place = snapshot.place_in(home_of(configs, is_sweep)) if configs[0].slurm.snapshot else None
    return _script(configs, is_sweep, place, _requests(configs)[0])


def _accepted_script(
    configs: Sequence[Config], is_sweep: bool, place: Path | None
) -> tuple[str, dict[str, str], list[str]]:
    """The script with the largest request that the cluster takes, sbatch's environment, and what to tell the user."""
    requests, refusals = _requests(configs), []
    for request in requests:
        script = _script(configs, is_sweep, place, request)
        environment, warnings = _sbatch_environment(script)
        try:
            slurm.call("sbatch", "--test-only", script=script, environment=environment)
        except InputError as error:
            refusals.append(error)
            continue
        if refusals:
            warnings.append(
                f"The cluster refuses {' '.join(requests[0])}, so the job asks for {' '.join(request) or 'neither'}. "
                "Set slurm.cpus and slurm.memory to what its nodes have."
            )
        return script, environment, warnings
    raise InputError("\n".join([str(refusals[-1]), *warnings]))


def _requests(configs: Sequence[Config]) -> list[list[str]]:
    """The options for CPUs and memory to try, largest first. Only what the user left open varies."""
    settings = configs[0].slurm
    given = {_setting(each) for each in (*settings.sbatch_options, *_sbatch_variables())}
    least = _processes(configs[0]) * (1 + max(each.data.workers for each in configs))
    cpus = [settings.cpus] if settings.cpus else [max(least, _CPUS_PER_GPU * settings.gpus_per_node), least]
    memory = [settings.memory]
    if not settings.memory and "mem" not in given:
        if "--exclusive" in settings.sbatch_options:  # which by itself grants no more memory
            memory = ["0", None]
        elif gigabytes := _GIGABYTES_PER_GPU * settings.gpus_per_node:
            memory = [f"{gigabytes}G", f"{gigabytes // 2}G", None]
    asks_for_cpus = settings.cpus or "cpus-per-task" not in given
    return [
        [*([f"--cpus-per-task={count}"] if asks_for_cpus else []), *([f"--mem={size}"] if size else [])]
        for count, size in itertools.product(dict.fromkeys(cpus), memory)
    ]


def _sbatch_environment(script: str) -> tuple[dict[str, str], list[str]]:
    """The environment less a surrounding job's variables and those that would beat the script, and warnings."""
    environment, warnings = dict(os.environ), []
    if "SLURM_JOB_ID" in environment:  # they would make the new job's srun ask for the old job's CPUs and memory
        for name in filter(_OF_A_JOB.fullmatch, os.environ.keys() - _OF_THE_CLUSTER):
            del environment[name]
    decided = {"array", "gres", *map(_setting, re.findall(r"^#SBATCH (.*)", script, re.MULTILINE))}
    for name in _sbatch_variables():
        if _setting(name) in decided:
            warnings.append(f"{name}={environment.pop(name)} is ignored, since the config decides that.")
        else:
            warnings.append(f"{name}={environment[name]} applies to the job, from the environment.")
    return environment, warnings


def _sbatch_variables() -> list[str]:
    return sorted(name for name in os.environ if name.startswith("SBATCH_"))


def _setting(option: str) -> str:
    """What an option or a variable of sbatch sets: `mem` for both --mem-per-cpu=2G and SBATCH_MEM_PER_NODE."""
    name = option.partition("=")[0].removeprefix("--").removeprefix("SBATCH_").lower().replace("_", "-")
    return _SAME_AS.get(name, name)


def _processes(config: Config) -> int:
    return config.slurm.processes_per_node or config.slurm.gpus_per_node or 1


def _script(configs: Sequence[Config], is_sweep: bool, place: Path | None, request: list[str]) -> str:
    config, home = configs[0], home_of(configs, is_sweep)
    settings = config.slurm
    if "\\" in str(home) or not str(home).isprintable():
        raise InputError(
            f"SLURM cannot write a log under {str(home)!r}. Give a run_dir without backslashes or line breaks."
        )
    options = {
        "job-name": home.name if is_sweep else config.name,
        "array": f"0-{len(configs) - 1}" if is_sweep else None,
        "nodes": settings.nodes,  # with --ntasks-per-node too, a range would always get its minimum
        "gres": f"gpu:{settings.gpus_per_node}" if settings.gpus_per_node else None,
        **{key: getattr(settings, key) for key in ("time", "partition", "account", "qos", "constraint")},
        "output": str(home).replace("%", "%%") + ("/slurm-%a.log" if is_sweep else "/slurm.log"),
        "open-mode": "append",
        "signal": f"B:USR1@{settings.warning_seconds}",
    }
    directives = [_directive(f"--{name}={value}") for name, value in options.items() if value is not None]
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quote"] = _quoted
    return environment.from_string((bundled.folder("slurm") / "job.sbatch.j2").read_text()).render(
        directives=[*directives, "--requeue", *map(_directive, [*request, *settings.sbatch_options])],
        setup=settings.setup,
        python=sys.executable,
        processes=_processes(config),
        snapshot=place and str(place),
        snapshot_variable=snapshot.VARIABLE,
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
