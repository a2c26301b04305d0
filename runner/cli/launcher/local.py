"""Starting this machine's processes through accelerate, and learning how they ended."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from runner.config.load import typed_secrets, write_config
from runner.config.origin import Handover
from runner.config.schema import Config
from runner.runtime.environment import JOB_VARIABLE
from runner.runtime.errors import Exit, InputError
from runner.runtime.launcher_folder import FOLDER_VARIABLE, LauncherFolder
from runner.runtime.stopping import STOP_SIGNALS, signal_when_parent_dies


@dataclass(frozen=True)
class Layout:
    """How many processes to start, and how they find those on other machines."""

    processes: int | None = None  # on each machine; by default its GPUs, else 1
    machines: int = 1
    machine_rank: int = 0
    address: str | None = None
    port: int | None = None
    max_restarts: int = 0

    def __post_init__(self) -> None:
        if self.machines > 1 and not self.address:
            raise InputError("With several machines, give --address: the name or IP address of machine 0.")
        if self.machine_rank >= self.machines:
            raise InputError(
                f"--machine-rank is {self.machine_rank}. With --machines {self.machines}, give a lower one."
            )


def launch(
    arguments: Sequence[str], layout: Layout, output: IO[bytes] | None = None, handover: Handover | None = None
) -> tuple[Exit, str]:
    """Run `runner.train` in each process, and return how the launch ended and the message to show last.

    Args:
        arguments: The command line of `runner.train`.
        layout: The processes to start.
        output: A file for what they print, in place of the terminal.
        handover: What they need to know about the config, and its file does not say.
    """
    command = [sys.executable, "-P", "-m", "runner.cli.launcher.elastic", json.dumps(asdict(layout)), *arguments]
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        launcher = LauncherFolder(Path(folder))
        environment = _environment(folder, layout, handover)

        stop_handler = _StopHandler(launcher)
        previous_handlers = {number: signal.signal(number, stop_handler) for number in STOP_SIGNALS}
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,  # a terminal's Ctrl-C is passed on as a request, not as a signal
                preexec_fn=_ignore_stop_signals,
            )
            stop_handler.pid = process.pid
            code = process.wait()
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

        if stop_handler.ctrl_c_presses > 1:
            return Exit.INTERRUPTED, "Quit without saving. The run continues from its last checkpoint."
        outcome = launcher.outcome()
        if outcome:
            return Exit(outcome.code), outcome.message
        return Exit.FAILED, f"error: accelerate ended with status {code}. Run the same command to continue."


def launch_config(config: Config, layout: Layout, output: IO[bytes] | None = None) -> tuple[Exit, str]:
    """Train a config that no file holds, as `launch` does."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = Path(folder, "config.yaml")
        write_config(config, path)
        source_files = [str(file) for file in config.origin.files]
        handover = Handover(typed_secrets(config), {str(path): source_files})
        return launch(["--config", str(path)], layout, output, handover)


def _environment(launcher_folder: str, layout: Layout, handover: Handover | None) -> dict[str, str]:
    """Return the environment of the launched processes."""
    environment = dict(os.environ)
    environment.setdefault("LOCKSTEP_COMMAND", shlex.join(["lockstep", *sys.argv[1:]]))
    environment[FOLDER_VARIABLE] = launcher_folder
    if handover:
        environment.update(handover.variables())
    if JOB_VARIABLE in environment:  # `lockstep job` hid this variable from srun, and users' code reads it
        environment.setdefault("SLURM_CPUS_PER_TASK", environment["SLURM_CPUS_ON_NODE"])
    if layout.machines == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return environment


class _StopHandler:
    """A signal handler that asks the processes to save and stop. On a second Ctrl-C, it kills them."""

    def __init__(self, launcher: LauncherFolder) -> None:
        self._launcher = launcher
        self.pid: int | None = None  # of elastic, once it has started
        self.ctrl_c_presses = 0

    def __call__(self, number: int, frame: object) -> None:
        is_ctrl_c = number == signal.SIGINT
        if is_ctrl_c:
            self.ctrl_c_presses += 1
        self._launcher.stop.touch()
        if is_ctrl_c and self.ctrl_c_presses == 1:
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit without saving.\n")
        elif self.ctrl_c_presses > 1 and self.pid is not None:
            _kill_process_tree(self.pid)


def _ignore_stop_signals() -> None:
    """Make elastic deaf to stop signals, on which it would kill the processes 30 s later, saved or not.

    It still ends on a hangup, which it gets if this process dies.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGHUP)


def _kill_process_tree(pid: int) -> None:
    import psutil

    try:
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            process.kill()
    except psutil.NoSuchProcess:
        pass
