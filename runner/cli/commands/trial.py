"""A short run of the user's config in a scratch folder, as `verify` and `find-lr` make them."""

from pathlib import Path
from typing import Any

from runner.cli.launcher.local import Layout, launch_config
from runner.config.schema import Config
from runner.runtime.errors import Exit, InputError, RunError
from runner.runtime.run_folder import RunFolder


class Stopped(RunError):
    """The user stopped a trial."""

    exit_code = Exit.INTERRUPTED


def run_trial(config: Config, run_dir: Path, processes: int | None, changes: dict[str, Any]) -> RunFolder:
    """Run the config with `changes` in `run_dir`, with no trackers and no test."""
    quiet = {"log": {"every_steps": 1, "wandb": {"mode": "disabled"}}, "checkpoint": {"keep_best": 0}}
    apart: dict[str, Any] = {
        "run_dir": str(run_dir),
        "train.resume": "auto",
        "train.max_minutes": None,
        "data.test": None,
        "train.init_progress": False,  # a trial counts its steps from 0
    }
    log = run_dir.with_suffix(".log")
    with log.open("wb") as output:
        code, message = launch_config(config.replacing(quiet | apart | changes), Layout(processes), output)
    if code not in (Exit.DONE, Exit.INTERRUPTED):
        raise (InputError if code == Exit.BAD_INPUT else RunError)(message.removeprefix("error: ") or log.read_text())
    folder = RunFolder(run_dir)
    summary = folder.read_summary()
    if summary.get("signalled") or summary.get("status") in (None, "running"):
        raise Stopped("The trial was stopped before its end, so there is no result.")
    return folder
