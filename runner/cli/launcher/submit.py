"""`lockstep submit`: the batch script for a config or a sweep, and handing it to sbatch."""

import hashlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jinja2

from runner.cli.launcher import queueing, slurm, snapshot
from runner.config.document import dotted, dump
from runner.config.load import run_dir_of, typed_secrets, write_config
from runner.config.origin import Handover
from runner.config.references import scalars
from runner.config.schema import Config
from runner.runtime import bundled, console, lock, own_files
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET
from runner.runtime.run_folder import RunFolder, read_object, write_atomically

_SIGNATURE = b"Written by `lockstep submit`"
_CHECKSUM = "# Checksum of the lines above: "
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
    home = RunFolder(home_of(configs, is_sweep))
    folders = [RunFolder(run_dir_of(config)) for config in configs]
    recovered = queueing.recover(home.script)
    if recovered and all(_is_submitted(config, recovered) for config in configs):
        console.warn("This submit was cut short earlier, after it had queued its job. That job stands.")
        return recovered
    queued = slurm.states(job for folder in folders if (job := folder.read_job().get("job")))
    for folder in folders:
        if folder.read_job().get("job") in queued or lock.owner(folder):
            raise InputError(
                f"{folder.path} is already queued or running. End it with `lockstep stop`, or give a new run_dir."
            )
        _check_own(folder)
    _check_own_script(home.script)
    code = snapshot.Snapshot(configs, home.path) if configs[0].slurm.snapshot else None
    place = snapshot.place_in(home.path) if code else None
    script, environment, warnings = _accepted_script(configs, is_sweep, place)
    for folder, config in zip(folders, configs, strict=True):
        with folder.writing():
            folder.path.mkdir(parents=True, exist_ok=True)
            own_files.adopt(folder)
            write_config(config, folder.submitted)
            if not folder.config.exists():
                write_config(config, folder.config)
    with home.writing():
        report = code.write(place) if code and place else None
        write_atomically(home.script, script, sources=configs[0].origin.files)
    secrets = {key: value for config in configs for key, value in typed_secrets(config).items()}
    job = queueing.queue(home.script, folders, is_sweep, environment | Handover(secrets, {}).variables())
    for warning in warnings:
        console.warn(warning)
    if report:
        print(report, file=sys.stderr)  # scripts read the job's id from stdout's first line
    return job


def _is_submitted(config: Config, job: str) -> bool:
    """Return whether this job, or a task of this array, is the one that runs this very config."""
    folder = RunFolder(run_dir_of(config))
    is_its_job = folder.read_job().get("job", "").partition("_")[0] == job
    return is_its_job and folder.submitted.read_text(encoding="utf-8") == dump(config.recorded())


def _check_own(folder: RunFolder) -> None:
    """Raise if a file that `submit` writes is somebody else's. A run that was never submitted may hold such a one."""
    own_files.check_own(folder)
    job = read_object(folder.job)
    if job and "job" not in job:
        _refuse(folder.job)
    if folder.submitted.exists() and not job and b"\nimport_paths:" not in folder.submitted.read_bytes():
        _refuse(folder.submitted)


def _check_own_script(path: Path) -> None:
    """Raise unless a batch script is as `submit` wrote it. Those of earlier releases have no checksum."""
    if not path.exists():
        return
    content = path.read_bytes()
    if _SIGNATURE not in content:
        _refuse(path)
    text = content.decode(errors="replace")
    if _CHECKSUM in text and text != _with_checksum(text.rpartition(_CHECKSUM)[0]):
        raise InputError(
            f"{path} has been edited, and would be overwritten. Move it away, and put its changes in slurm.setup or "
            "slurm.sbatch_options. Or give it to sbatch yourself."
        )


def _with_checksum(script: str) -> str:
    return f"{script}{_CHECKSUM}{hashlib.sha256(script.encode()).hexdigest()[:16]}\n"


def _refuse(path: Path) -> NoReturn:
    raise InputError(
        f"{path} would be overwritten, and Lockstep did not write it. Give another run_dir, or move it away."
    )


def _check_no_secret(config: Config) -> None:
    """Raise if the `slurm` section has a secret. A job's script and its options are stored, and shown to others."""
    for path, value in scalars(config.recorded()["slurm"], ("slurm",)):
        if SECRET in str(value):
            raise InputError(
                f"{dotted(path)} has a secret, which would be written into the job's script: {value}. Remove it, and "
                "export it before `lockstep submit`, whose environment the job inherits. Or read it from a file, "
                "as in export NAME=$(cat FILE)."
            )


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
    _check_no_secret(config)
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
    script = environment.from_string((bundled.folder("slurm") / "job.sbatch.j2").read_text()).render(
        directives=[*directives, "--requeue", *map(_directive, [*request, *settings.sbatch_options])],
        setup=settings.setup,
        python=sys.executable,
        processes=_processes(config),
        snapshot=place and str(place),
        snapshot_variable=snapshot.VARIABLE,
        configs=[str(RunFolder(run_dir_of(each)).submitted) for each in configs],
        is_sweep=is_sweep,
    )
    return _with_checksum(script)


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
