"""Loading a config for a command, with its mistakes reported. `lockstep check` does no more than that.

Importing torch takes seconds, so it is put off until the file itself has been read without a mistake.
"""

import functools
from collections.abc import Sequence

from runner.cli.launcher.sweep import expand
from runner.config.document import Problems
from runner.config.load import Check, load_config
from runner.config.problems import idle_processes, urls
from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.process import fast_imports


def code_problems(config: Config) -> Problems:
    """Import torch and the code that `config` names, and return the mistakes that are found there."""
    with fast_imports():
        from runner.setup.check import check_code

    return check_code(config)


def load_with_code_check(source: str, overrides: Sequence[str]) -> Config:
    """Load a config, and check the code that it names."""
    return load_config(source, overrides, code_problems)


def load_with_preflight(
    source: str, overrides: Sequence[str], sweeps: Sequence[str] = (), for_job: bool = False
) -> list[Config]:
    """Load a config, or each config of a sweep, and make every check that needs no training.

    A warning that several of the configs share is printed once.

    Args:
        source: A config's file or bundled name.
        overrides: The command line's further words.
        sweeps: The values of `--sweep`.
        for_job: Whether a SLURM job will run the configs, and not this machine.
    """
    warnings: list[str] = []

    @functools.cache
    def load_preflight() -> Check:
        with fast_imports():
            from runner.tools.preflight import Preflight

        return Preflight(warnings.append).check

    def check(config: Config) -> Problems:
        warnings.extend(idle_processes(config))
        if for_job and config.slurm.python:
            # With an interpreter of its own, the job may import and read what this one cannot.
            return urls(config)
        preflight = load_preflight()
        return preflight(config)

    try:
        return expand(source, overrides, sweeps, check)
    finally:
        for warning in dict.fromkeys(warnings):
            console.warn(warning)
