"""`accelerate launch`, called as a function so that the run's own message is not buried under elastic's report."""

import json
import logging
import os
import signal
import socket
import sys
from typing import cast

from runner.cli.launcher.local import Layout
from runner.runtime import bundled
from runner.runtime.errors import Exit
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.process import fast_imports
from runner.runtime.run_folder import RunFolder

_DEFAULT_PORT = 29500
_ANY_FREE_PORT = 0


def accelerate_flags(layout: Layout, processes: int, cores: int) -> list[str]:
    """Return the flags of `accelerate launch` that start `processes` on this machine, which has `cores`."""
    default_port = _DEFAULT_PORT if layout.machines > 1 else _ANY_FREE_PORT
    flags = {
        "config_file": bundled.folder("launch") / "ddp.yaml",  # which also keeps the user's default file out of it
        "num_processes": processes * layout.machines,
        "num_machines": layout.machines,
        "machine_rank": layout.machine_rank,
        "main_process_ip": layout.address,
        "main_process_port": layout.port or default_port,
        "max_restarts": layout.max_restarts,
        "num_cpu_threads_per_process": os.environ.get("OMP_NUM_THREADS") or max(1, cores // processes),
    }
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def main() -> None:
    """Start this machine's processes, and wait for them. The arguments are a `Layout` as JSON, and then train.py's."""
    with fast_imports():
        import torch
        from accelerate.commands.launch import launch_command, launch_command_parser
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    layout = Layout(**json.loads(sys.argv[1]))
    launcher = LauncherFolder.inherited()
    assert launcher is not None

    processes = layout.processes or torch.cuda.device_count() or 1
    flags = accelerate_flags(layout, processes, _usable_cores())
    options = launch_command_parser().parse_args([*flags, str(bundled.PACKAGE / "train.py"), *sys.argv[2:]])
    options.same_network = True
    options.signals_to_handle = "SIGHUP,SIGQUIT"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    kills = _KillReporter(launcher, first_rank=layout.machine_rank * processes)
    kills.listen()

    try:
        launch_command(options)
    except ChildFailedError:
        outcome = launcher.outcome()
        if kills.was_last_attempt_killed and not (
            outcome and outcome.attempt == layout.max_restarts and outcome.message
        ):
            launcher.report(Exit.FAILED, "Run the same command to continue.", attempt=sys.maxsize)
        elif not outcome or outcome.code == Exit.DONE:
            raise  # no process said what went wrong, so elastic's report is all there is
    except ConnectionError as error:
        first_sentence = str(error).partition(". ")[0]
        launcher.report(Exit.FAILED, f"error: {first_sentence}. Give another --port.")


def _usable_cores() -> int:
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))  # not every cluster sets the affinity


class _KillReporter(logging.Handler):
    """Tells of each attempt that ends because a signal has killed a process.

    Only elastic, as their parent, learns the signal. Of an attempt that it restarts, it tells nobody but its log.
    """

    def __init__(self, launcher: LauncherFolder, first_rank: int) -> None:
        super().__init__(logging.ERROR)
        self.was_last_attempt_killed = False
        self._launcher = launcher
        self._first_rank = first_rank

    def listen(self) -> None:
        logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
        logger.setLevel(logging.ERROR)
        logger.propagate = False
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if not str(record.msg).startswith("failed (exitcode:") or not isinstance(record.args, tuple):
            return
        exit_code, local_rank, pid = cast(tuple[int, int, int], record.args[:3])
        self.was_last_attempt_killed = exit_code < 0 and not self._launcher.was_ended_on_purpose(pid)
        if not self.was_last_attempt_killed:
            return
        rank = self._first_rank + local_rank
        host = socket.gethostname()
        name = signal.Signals(-exit_code).name
        guess = " (out of memory?)" if name == "SIGKILL" else ""
        print(f"error: Rank {rank} was killed by {name} on {host}{guess}.", file=sys.stderr, flush=True)
        run_dir = self._launcher.run_dir()
        if run_dir:
            RunFolder(run_dir).record("killed", rank=rank, host=host, signal=name)


if __name__ == "__main__":
    main()
