"""`lockstep run`, `eval`, `predict` and `replay`: the commands that start processes on this machine."""

import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from runner.cli.commands.check import code_problems
from runner.cli.launcher.local import Layout, launch, launch_config
from runner.cli.launcher.sweep import expand
from runner.config.document import Problems
from runner.config.problems import urls
from runner.config.schema import Config
from runner.runtime.errors import Exit, InputError
from runner.runtime.process import fast_imports
from runner.runtime.run_folder import RunFolder


def train(source: str, overrides: Sequence[str], sweeps: Sequence[str], layout: Layout) -> Exit:
    """Start the processes that train a config, or each config of a sweep in turn."""
    # The config is read here too, so that a mistake in it is told before any process has imported torch.
    try:
        configs = expand(source, overrides, sweeps, urls)
    except InputError:
        # Only a faulty config is worth importing torch here, to report the mistakes in its targets with the rest.
        expand(source, overrides, sweeps, _all_problems)
        raise

    if sweeps:
        return _train_in_turn(configs, layout)
    # The processes read the user's own file, so that a message can name its lines.
    return _launch_and_report(["--config", source, *overrides], layout)


def evaluate(run_dir: Path, checkpoint: str, overrides: Sequence[str], layout: Layout) -> Exit:
    """Start the processes that evaluate a run's `checkpoint`."""
    config = RunFolder.existing(run_dir).config
    return _launch_and_report(["--config", str(config), "--evaluate", checkpoint, *overrides], layout)


def predict(run_dir: Path, checkpoint: str, output: Path, overrides: Sequence[str], layout: Layout) -> Exit:
    """Start the processes that write the predictions of a run's `checkpoint`."""
    return evaluate(run_dir, checkpoint, [f"--predict-to={output.absolute()}", *overrides], layout)


def replay(run_dir: Path, step: int, overrides: Sequence[str], processes: int, stop_in: int | None) -> Exit:
    """Make a run's `step` again. `stop_in` is the micro-batch at which to enter the debugger, if any."""
    config = RunFolder.existing(run_dir).config
    if processes > 1:
        return _launch_and_report(["--config", str(config), "--replay", str(step), *overrides], Layout(processes))

    # A single process is not launched, so that a debugger has the terminal.
    with fast_imports():
        from runner.tools.replay.replay import replay as replay_here

    return replay_here(run_dir, step, overrides, stop_in)


def _all_problems(config: Config) -> Problems:
    return chain(urls(config), code_problems(config))


def _train_in_turn(configs: Sequence[Config], layout: Layout) -> Exit:
    """Train one config after the other. A failed run does not end the sweep, but a stopped or refused one does."""
    result = Exit.DONE
    for config in configs:
        code, message = launch_config(config, layout)
        _print_last_message(message)
        if code in (Exit.INTERRUPTED, Exit.BAD_INPUT):
            return code
        if code != Exit.DONE:
            result = code
    return result


def _launch_and_report(arguments: Sequence[str], layout: Layout) -> Exit:
    code, message = launch(arguments, layout)
    _print_last_message(message)
    return code


def _print_last_message(message: str) -> None:
    if message:
        print(message, file=sys.stderr)
