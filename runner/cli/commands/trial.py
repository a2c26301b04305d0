"""A trial: a short run of the user's config in a scratch folder. `verify` and `find-lr` are made of trials."""

from pathlib import Path
from typing import Any

from runner.cli.launcher.local import Layout, launch_config
from runner.config.schema import Config
from runner.runtime.errors import Exit, InputError, RunError
from runner.runtime.run_folder import RunFolder


class TrialStopped(RunError):
    """The user stopped a trial."""

    exit_code = Exit.INTERRUPTED


def run_trial(config: Config, run_dir: Path, steps: int, processes: int | None, changes: dict[str, Any]) -> RunFolder:
    """Train a cut-down copy of `config`, and return its run folder. A second call with that folder resumes the trial.

    Args:
        config: The user's config.
        run_dir: Where the trial trains. What its processes print goes to a file beside that folder.
        steps: The trial's length, which replaces the config's.
        processes: How many to start. None means one for each GPU.
        changes: Further values to replace, by their dotted keys.
    """
    config = config.replacing(_trial_settings(run_dir, steps) | changes)
    log = _log_of(run_dir)
    with log.open("wb") as output:
        code, message = launch_config(config, Layout(processes), output)

    if code not in (Exit.DONE, Exit.INTERRUPTED):
        cause = message.removeprefix("error: ") or log.read_text()
        if code == Exit.BAD_INPUT:
            raise InputError(cause)
        raise RunError(cause)

    folder = RunFolder(run_dir)
    summary = folder.read_summary()
    if summary.get("signalled") or summary.get("status") in (None, "running"):
        raise TrialStopped("The trial was stopped before its end, so there is no result.")
    return folder


def trial_warnings(run_dir: Path) -> list[str]:
    """Return the warnings that the last launch of the trial in `run_dir` printed."""
    lines = _log_of(run_dir).read_text(errors="replace").splitlines()
    return [line for line in lines if line.startswith("warning: ")]


def _trial_settings(run_dir: Path, steps: int) -> dict[str, Any]:
    """Return the config changes that all trials share: a length in steps, each one logged, no trackers and no test."""
    return {
        "run_dir": str(run_dir),
        "log": {"every_steps": 1, "wandb": {"mode": "disabled"}},
        "checkpoint": {"keep_best": 0},
        "data.test": None,
        "train.steps": steps,
        "train.epochs": None,
        "train.tokens": None,
        "train.max_minutes": None,
        "guard.max_skipped_share": 1,
        "train.resume": "auto",
        "train.init_progress": False,  # a trial counts its steps from 0
    }


def _log_of(run_dir: Path) -> Path:
    return run_dir.with_suffix(".log")
