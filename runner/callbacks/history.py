"""What each launch ran with, in history.jsonl."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress

import torch

from runner.distributed.world import World
from runner.runtime import environment
from runner.runtime.events import Callback
from runner.runtime.privacy import keep_as_private
from runner.runtime.redaction import redact_command
from runner.runtime.run_folder import RunFolder
from runner.runtime.versions import device_name, library_versions
from runner.trainer.run import Run


class History(Callback):
    """Records the start and the end of each launch."""

    main_only = True

    def __init__(self, folder: RunFolder, world: World) -> None:
        self._folder = folder
        self._world = world

    def before_run(self, run: Run) -> None:
        job = environment.job()
        if job and self._folder.read_job().get("job") != job:  # sbatch was called by hand
            with suppress(OSError):
                self._folder.write_job(job)
        with suppress(OSError):  # losing the history must not end a run
            self._folder.history.touch()
            keep_as_private(self._folder.history, run.config.origin.files)
        self._folder.record(
            "start",
            step=run.step,
            resume=run.config.train.resume,
            processes=self._world.size,
            strategy=run.config.train.strategy,
            parallel=str(run.config.train.parallel),
            device=self._world.device.type,
            device_name=device_name(self._world.device),
            exact_sum="grid" if run.config.train.exact else None,
            threads=torch.get_num_threads(),
            host=socket.gethostname(),
            job=os.environ.get("SLURM_JOB_ID"),
            command=redact_command(_command_line()),
            git=_git_commit(),
            versions=library_versions(),
        )

    def after_run(self, run: Run) -> None:
        self._record_end(run)

    def on_exception(self, run: Run) -> None:
        self._record_end(run)

    def _record_end(self, run: Run) -> None:
        self._folder.record("end", step=run.step, status=run.status)


def _command_line() -> list[str]:
    """Return the command that the user gave to the launcher, or without a launcher this process's own."""
    launchers_command = shlex.split(os.environ.get("LOCKSTEP_COMMAND", ""))
    return launchers_command or sys.orig_argv


def _git_commit() -> str | None:
    """Return the working folder's commit, with `-dirty` when it has changes, or None if git cannot tell."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
