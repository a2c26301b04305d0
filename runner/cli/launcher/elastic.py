"""`accelerate launch`, called as a function so that the run's own message is not buried under elastic's report."""

import json
import logging
import os
import signal
import sys
from collections.abc import Mapping

from runner.cli.launcher.local import Layout
from runner.runtime import bundled
from runner.runtime.errors import Exit
from runner.runtime.launcher_folder import LauncherFolder, Outcome
from runner.runtime.process import fast_imports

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

    try:
        launch_command(options)
    except ChildFailedError as error:
        outcome = launcher.outcome()
        message = _killed_rank_message({rank: failure.exitcode for rank, failure in error.failures.items()})
        if message and not _explains_failure(outcome):
            launcher.report(Exit.FAILED, message, attempt=sys.maxsize)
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


def _killed_rank_message(exit_codes: Mapping[int, int]) -> str | None:
    """Return the message about the first rank that a signal killed, if there is one."""
    for rank, exit_code in exit_codes.items():
        # Elastic itself sends TERM to the other ranks, and then KILL.
        if exit_code >= 0 or -exit_code == signal.SIGTERM:
            continue
        cause = signal.Signals(-exit_code).name
        if -exit_code == signal.SIGKILL:
            cause += " (out of memory?)"
        return f"error: Rank {rank} was killed by {cause}. Run the same command to continue."
    return None


def _explains_failure(outcome: Outcome | None) -> bool:
    """Return whether a process reported a cause. A broken gloo connection is none: it follows from a killed rank."""
    if outcome is None or not outcome.message:
        return False
    return "gloo" not in outcome.message


if __name__ == "__main__":
    main()
