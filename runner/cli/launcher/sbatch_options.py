"""What a job asks sbatch for, given the config and the SBATCH_ variables in the user's environment."""

import itertools
import os
import re
from collections.abc import Sequence

from runner.config.schema import Config, SlurmSection

# A node with 8 GPUs, 32 cores and 256 GB still fits these.
_CPUS_PER_GPU = 4
_GIGABYTES_PER_GPU = 30

# sbatch's options and variables that set the same thing as the option on the right.
_SAME_SETTING_AS = {
    "mem-per-node": "mem",
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "gpus": "gres",
    "gpus-per-node": "gres",
    "gpus-per-socket": "gres",
    "gpus-per-task": "gres",
    "cpus-per-gpu": "cpus-per-task",
    "timelimit": "time",
    "array-inx": "array",
    "no-requeue": "requeue",
}
# What SLURM sets within a job, and the variables among those that say how to reach the cluster.
_JOB_VARIABLE = re.compile(r"(SLURMD?|SRUN|PMIX?)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def processes_per_node(settings: SlurmSection) -> int:
    """Return how many processes the job starts on each node."""
    return settings.processes_per_node or settings.gpus_per_node or 1


def resource_requests(configs: Sequence[Config]) -> list[list[str]]:
    """Return the requests for CPUs and memory to try, the largest first. Each is a list of sbatch's options.

    Only what the user left open varies.
    """
    settings = configs[0].slurm
    set_by_user = {_setting_of(option) for option in (*settings.sbatch_options, *_sbatch_variables())}

    requests = []
    for cpus, memory in itertools.product(_cpu_counts(configs), _memory_sizes(settings, set_by_user)):
        request = []
        if settings.cpus or "cpus-per-task" not in set_by_user:
            request.append(f"--cpus-per-task={cpus}")
        if memory:
            request.append(f"--mem={memory}")
        requests.append(request)
    return requests


def _cpu_counts(configs: Sequence[Config]) -> list[int]:
    """Return the numbers of CPUs to try. The least is one for each process and each loader worker."""
    settings = configs[0].slurm
    if settings.cpus:
        return [settings.cpus]
    workers = max(config.data.workers for config in configs)
    least = processes_per_node(settings) * (1 + workers)
    usual = _CPUS_PER_GPU * settings.gpus_per_node
    if usual > least:
        return [usual, least]
    return [least]


def _memory_sizes(settings: SlurmSection, set_by_user: set[str]) -> list[str | None]:
    """Return the values of --mem to try. None leaves that option out."""
    if settings.memory or "mem" in set_by_user:
        return [settings.memory]
    if "--exclusive" in settings.sbatch_options:  # which by itself grants no more memory
        return ["0", None]
    gigabytes = _GIGABYTES_PER_GPU * settings.gpus_per_node
    if gigabytes:
        return [f"{gigabytes}G", f"{gigabytes // 2}G", None]
    return [None]


def sbatch_environment(script: str) -> tuple[dict[str, str], list[str]]:
    """Return the environment in which to submit `script`, and a warning about each SBATCH_ variable.

    Such a variable would beat the script's directive, so it is removed where the config decides the same thing.
    """
    environment = dict(os.environ)
    if "SLURM_JOB_ID" in environment:
        # A surrounding job's variables would make the new job's srun ask for the old job's CPUs and memory.
        for name in os.environ:
            if _JOB_VARIABLE.fullmatch(name) and name not in _CLUSTER_VARIABLES:
                del environment[name]

    set_by_config = {"array", "gres"}  # also where the script asks for neither
    for directive in re.findall(r"^#SBATCH (.*)", script, re.MULTILINE):
        set_by_config.add(_setting_of(directive))

    warnings = []
    for name in _sbatch_variables():
        value = environment[name]
        if _setting_of(name) in set_by_config:
            del environment[name]
            warnings.append(f"{name}={value} is ignored, since the config decides that.")
        else:
            warnings.append(f"{name}={value} applies to the job, from the environment.")
    return environment, warnings


def _sbatch_variables() -> list[str]:
    return sorted(name for name in os.environ if name.startswith("SBATCH_"))


def _setting_of(option: str) -> str:
    """Return what an option or a variable of sbatch sets: `mem` for both --mem-per-cpu=2G and SBATCH_MEM_PER_NODE."""
    name = option.partition("=")[0].removeprefix("--").removeprefix("SBATCH_")
    name = name.lower().replace("_", "-")
    return _SAME_SETTING_AS.get(name, name)
