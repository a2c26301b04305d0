"""`lockstep run` and `lockstep eval`: launches on this machine."""

import sys
from collections.abc import Sequence
from pathlib import Path

from runner.commands.check import import_and_check
from runner.errors import Exit, InputError
from runner.folder.files import RunFolder
from runner.launcher.local import Layout, launch, launch_config
from runner.launcher.sweep import expand


def run(source: str, overrides: Sequence[str], sweeps: Sequence[str], layout: Layout) -> Exit:
    """The config is read here too, so that a mistake in it is told before any process has imported torch."""
    try:
        configs = expand(source, overrides, sweeps)
    except InputError:  # only now is torch worth importing here, to report the targets' mistakes with the rest
        expand(source, overrides, sweeps, import_and_check)
        raise
    if not sweeps:  # the processes read the user's own file, so that a message can name its lines
        return _told(*launch(["--config", source, *overrides], layout))
    worst = Exit.DONE
    for config in configs:
        code = _told(*launch_config(config, layout))
        if code in (Exit.INTERRUPTED, Exit.BAD_INPUT):
            return code
        worst = code or worst
    return worst


def evaluate(run_dir: Path, checkpoint: str, overrides: Sequence[str], layout: Layout) -> Exit:
    config = RunFolder.existing(run_dir).config
    return _told(*launch(["--config", str(config), "--evaluate", checkpoint, *overrides], layout))


def _told(code: Exit, message: str) -> Exit:
    if message:
        print(message, file=sys.stderr)
    return code
