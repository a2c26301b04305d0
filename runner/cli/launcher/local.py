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
    """Run `runner.train` with `arguments`. Return how it ended, and the message to show last."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        launcher = LauncherFolder(Path(folder))
        environment = {
            "LOCKSTEP_COMMAND": shlex.join(["lockstep", *sys.argv[1:]]),
            **os.environ,
            FOLDER_VARIABLE: folder,
        }
        if handover:
            environment |= handover.variables()
        if JOB_VARIABLE in environment:  # `lockstep job` hid it from srun, and users' code reads it
            environment.setdefault("SLURM_CPUS_PER_TASK", environment["SLURM_CPUS_ON_NODE"])
        if layout.machines == 1 and sys.platform == "linux":
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
        process: subprocess.Popen[bytes] | None = None
        presses = 0

        def ask_to_stop(number: int, frame: object) -> None:
            nonlocal presses
            presses += number == signal.SIGINT
            launcher.stop.touch()
            if presses == 1 and number == signal.SIGINT:
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit without saving.\n")
            elif presses > 1 and process:
                _kill_family(process.pid)

        previous = {number: signal.signal(number, ask_to_stop) for number in STOP_SIGNALS}
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runner.cli.launcher.elastic", json.dumps(asdict(layout)), *arguments],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,  # a terminal's Ctrl-C is passed on as a request, not as a signal
                preexec_fn=_shield,
            )
            code = process.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if presses > 1:
            return Exit.INTERRUPTED, "Quit without saving. The run continues from its last checkpoint."
        if outcome := launcher.outcome():
            return Exit(outcome.code), outcome.message
        return Exit.FAILED, f"error: accelerate ended with status {code}. Run the same command to continue."


def launch_config(config: Config, layout: Layout, output: IO[bytes] | None = None) -> tuple[Exit, str]:
    """`launch` for a config that no file holds."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = Path(folder, "config.yaml")
        write_config(config, path)
        handover = Handover(typed_secrets(config), {str(path): [str(file) for file in config.origin.files]})
        return launch(["--config", str(path)], layout, output, handover)


def _shield() -> None:
    """Stop signals would make elastic kill the processes 30 s later, saved or not. It still ends on a hangup."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGHUP)


def _kill_family(pid: int) -> None:
    import psutil

    try:
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            process.kill()
    except psutil.NoSuchProcess:
        pass
