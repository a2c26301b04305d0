"""The text of the batch script for a config or a sweep."""

import hashlib
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.cli.launcher import snapshot
from runner.cli.launcher.sbatch_options import processes_per_node, resource_requests
from runner.config.document import dotted
from runner.config.load import run_dir_of
from runner.config.references import scalars
from runner.config.schema import Config
from runner.runtime import bundled
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET
from runner.runtime.run_folder import RunFolder

_SIGNATURE = "Written by `lockstep submit`"  # as in the template
_CHECKSUM_PREFIX = "# Checksum of the lines above: "


def job_folder(configs: Sequence[Config], is_sweep: bool) -> Path:
    """Return the folder of a job's script, logs and snapshot: the run folder, or the one around a sweep's runs."""
    run_dir = run_dir_of(configs[0])
    return run_dir.parent if is_sweep else run_dir


def batch_script(configs: Sequence[Config], is_sweep: bool) -> str:
    """Return the script that `submit` would try first, without asking the cluster whether it takes it."""
    snapshot_dir = None
    if configs[0].slurm.snapshot:
        snapshot_dir = snapshot.choose_dir(job_folder(configs, is_sweep))
    return render_script(configs, is_sweep, snapshot_dir, resource_requests(configs)[0])


def render_script(configs: Sequence[Config], is_sweep: bool, snapshot_dir: Path | None, request: list[str]) -> str:
    """Return the batch script of one run, or of a job array with one task for each config.

    Args:
        configs: The runs. They share the first one's `slurm` section.
        is_sweep: Whether the job is an array.
        snapshot_dir: Where the job finds its copy of the code, if it has one.
        request: sbatch's options for CPUs and memory.
    """
    settings = configs[0].slurm
    _check_no_secret(configs[0])
    options = [*_job_options(configs, is_sweep), *request, *settings.sbatch_options]

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quote"] = _quote_for_shell
    template = environment.from_string((bundled.folder("slurm") / "job.sbatch.j2").read_text())
    script = template.render(
        directives=[_quote_for_sbatch(option) for option in options],
        setup=settings.setup,
        python=sys.executable,
        processes=processes_per_node(settings),
        snapshot=str(snapshot_dir) if snapshot_dir else None,
        snapshot_variable=snapshot.VARIABLE,
        configs=[str(RunFolder(run_dir_of(config)).submitted) for config in configs],
        is_sweep=is_sweep,
    )
    return _with_checksum(script)


def is_generated(script: str) -> bool:
    """Return whether `lockstep submit` wrote a script."""
    return _SIGNATURE in script


def was_edited(script: str) -> bool:
    """Return whether a generated script no longer matches its checksum. Those of earlier releases have none."""
    if _CHECKSUM_PREFIX not in script:
        return False
    body = script.rpartition(_CHECKSUM_PREFIX)[0]
    return script != _with_checksum(body)


def _with_checksum(body: str) -> str:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:16]
    return f"{body}{_CHECKSUM_PREFIX}{checksum}\n"


def _job_options(configs: Sequence[Config], is_sweep: bool) -> list[str]:
    """Return sbatch's options for all but CPUs, memory and what `slurm.sbatch_options` adds."""
    settings = configs[0].slurm
    folder = job_folder(configs, is_sweep)
    if "\\" in str(folder) or not str(folder).isprintable():
        raise InputError(
            f"SLURM cannot write a log under {str(folder)!r}. Give a run_dir without backslashes or line breaks."
        )
    log_folder = str(folder).replace("%", "%%")
    log_name = "slurm-%a.log" if is_sweep else "slurm.log"

    values = {
        "job-name": folder.name if is_sweep else configs[0].name,
        "array": f"0-{len(configs) - 1}" if is_sweep else None,
        "nodes": settings.nodes,  # with --ntasks-per-node too, a range would always get its minimum
        "gres": f"gpu:{settings.gpus_per_node}" if settings.gpus_per_node else None,
        "time": settings.time,
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "output": f"{log_folder}/{log_name}",
        "open-mode": "append",
        "signal": f"B:USR1@{settings.warning_seconds}",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*options, "--requeue"]


def _check_no_secret(config: Config) -> None:
    """Raise if the `slurm` section has a secret. A job's script and its options are stored, and shown to others."""
    for path, value in scalars(config.recorded()["slurm"], ("slurm",)):
        if SECRET in str(value):
            raise InputError(
                f"{dotted(path)} has a secret, which would be written into the job's script: {value}. Remove it, and "
                "export it before `lockstep submit`, whose environment the job inherits. Or read it from a file, "
                "as in export NAME=$(cat FILE)."
            )


def _quote_for_sbatch(option: str) -> str:
    """Quote an option's value for an #SBATCH line, in which sbatch reads quotes and backslashes but expands nothing."""
    name, equals, value = option.partition("=")
    if not equals or shlex.quote(value) == value:
        return option
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"'


def _quote_for_shell(word: str) -> str:
    """Quote a word for bash."""
    if "$" not in word and "`" not in word:
        return shlex.quote(word)
    # shellcheck takes a $ or a backquote in single quotes for a mistake, so those are escaped in double ones.
    escaped = re.sub(r'[$`"\\]', r"\\\g<0>", word)
    return f'"{escaped}"'
