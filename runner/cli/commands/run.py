"""`lockstep run`, `eval`, `predict`, `replay`, `check` and `plan`: local launches, and what comes before one."""

import functools
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from runner.cli.launcher.local import Layout, launch, launch_config
from runner.cli.launcher.sweep import expand
from runner.config.document import Problems
from runner.config.load import Check, load_config
from runner.config.problems import idle_processes, job_processes, urls
from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.errors import Exit, InputError
from runner.runtime.process import fast_imports
from runner.runtime.run_folder import RunFolder


def run(source: str, overrides: Sequence[str], sweeps: Sequence[str], layout: Layout) -> Exit:
    """The config is read here too, so that a mistake in it is told before any process has imported torch."""
    try:
        configs = expand(source, overrides, sweeps, urls)
    except InputError:  # only now is torch worth importing here, to report the targets' mistakes with the rest
        expand(source, overrides, sweeps, lambda config: chain(urls(config), import_and_check(config)))
        raise
    if not sweeps:  # the processes read the user's own file, so that a message can name its lines
        return _with_message(*launch(["--config", source, *overrides], layout))
    worst = Exit.DONE
    for config in configs:
        code = _with_message(*launch_config(config, layout))
        if code in (Exit.INTERRUPTED, Exit.BAD_INPUT):
            return code
        worst = code or worst
    return worst


def evaluate(run_dir: Path, checkpoint: str, overrides: Sequence[str], layout: Layout) -> Exit:
    """Start the processes that evaluate a run's `checkpoint`."""
    config = RunFolder.existing(run_dir).config
    return _with_message(*launch(["--config", str(config), "--evaluate", checkpoint, *overrides], layout))


def predict(run_dir: Path, checkpoint: str, output: Path, overrides: Sequence[str], layout: Layout) -> Exit:
    """Start the processes that write the predictions of a run's `checkpoint`."""
    return evaluate(run_dir, checkpoint, [f"--predict-to={output.absolute()}", *overrides], layout)


def replay(run_dir: Path, step: int, overrides: Sequence[str], processes: int, stop_in: int | None) -> Exit:
    """One process is this one, so that a debugger has the terminal."""
    config = RunFolder.existing(run_dir).config
    if processes > 1:
        return _with_message(*launch(["--config", str(config), "--replay", str(step), *overrides], Layout(processes)))
    with fast_imports():
        from runner.tools.replay.replay import replay

    return replay(run_dir, step, overrides, stop_in)


def plan(source: str, overrides: Sequence[str], processes: int | None, memory: str) -> Exit:
    """Trace a step in this process, as one rank of `processes`."""
    size = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT])(?:i?B)?", memory, re.IGNORECASE)
    if not size or not float(size[1]):
        raise InputError(f"--memory is {memory}. Give each GPU's with its unit, such as 80G or 512M.")
    config = checked(source, overrides)
    from runner.tools.plan.planner import Planner

    with closing(Planner(config, processes or job_processes(config)[0])) as planner:
        fits = planner.report(int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2].upper()))))
    return Exit.DONE if fits else Exit.FAILED


def _with_message(code: Exit, message: str) -> Exit:
    if message:
        print(message, file=sys.stderr)
    return code


def import_and_check(config: Config) -> Problems:
    """The mistakes in the code that a config names. Only this imports torch."""
    with fast_imports():
        from runner.setup.check import check_code

    return check_code(config)


def checked(source: str, overrides: Sequence[str]) -> Config:
    """A mistake in the file's syntax is reported before torch is imported."""
    return load_config(source, overrides, import_and_check)


def checked_ahead(
    source: str, overrides: Sequence[str], sweeps: Sequence[str] = (), for_job: bool = False
) -> list[Config]:
    """A sweep's configs, or the one, with all found that can be without training. Each warning is printed once."""
    warnings: list[str] = []

    @functools.cache
    def preflight() -> Check:
        with fast_imports():
            from runner.tools.preflight import Preflight

        return Preflight(warnings.append).check

    def check(config: Config) -> Problems:
        warnings.extend(idle_processes(config))
        # With an interpreter of its own, the job may import and read what this one cannot.
        return urls(config) if for_job and config.slurm.python else preflight()(config)

    try:
        return expand(source, overrides, sweeps, check)
    finally:
        for warning in dict.fromkeys(warnings):
            console.warn(warning)
