"""`accelerate launch`, called as a function so that the run's own message is not buried under elastic's report."""

import json
import logging
import os
import signal
import sys

from runner.cli.launcher.local import Layout
from runner.runtime import bundled
from runner.runtime.errors import Exit
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.process import fast_imports


def accelerate_flags(layout: Layout, processes: int, cores: int) -> list[str]:
    """The flags of `accelerate launch` that start `processes` on this machine."""
    flags = {
        "config_file": bundled.folder("launch") / "ddp.yaml",  # which also keeps the user's default file out of it
        "num_processes": processes * layout.machines,
        "num_machines": layout.machines,
        "machine_rank": layout.machine_rank,
        "main_process_ip": layout.address,
        "main_process_port": layout.port or (29500 if layout.machines > 1 else 0),
        "max_restarts": layout.max_restarts,
        "num_cpu_threads_per_process": os.environ.get("OMP_NUM_THREADS") or max(1, cores // processes),
    }
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def main() -> None:
    """The arguments are a `Layout` as JSON, and then those of train.py."""
    with fast_imports():
        import torch
        from accelerate.commands.launch import launch_command, launch_command_parser
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    layout, launcher = Layout(**json.loads(sys.argv[1])), LauncherFolder.inherited()
    assert launcher is not None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))  # not every cluster sets the affinity
    flags = accelerate_flags(layout, layout.processes or torch.cuda.device_count() or 1, cores)
    options = launch_command_parser().parse_args([*flags, str(bundled.PACKAGE / "train.py"), *sys.argv[2:]])
    options.same_network = True
    options.signals_to_handle = "SIGHUP,SIGQUIT"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        launch_command(options)
    except ChildFailedError as error:
        outcome = launcher.outcome()
        killed = {rank: -each.exitcode for rank, each in error.failures.items() if each.exitcode < 0}
        # Elastic itself sends TERM, and then KILL. What follows a killed rank is only a broken connection.
        rank = next((rank for rank, number in killed.items() if number != signal.SIGTERM), None)
        if rank is not None and not (outcome and outcome.message and "gloo" not in outcome.message):
            cause = signal.Signals(killed[rank]).name + " (out of memory?)" * (killed[rank] == signal.SIGKILL)
            launcher.report(
                Exit.FAILED,
                f"error: Rank {rank} was killed by {cause}. Run the same command to continue.",
                attempt=sys.maxsize,
            )
        elif not outcome or outcome.code == Exit.DONE:
            raise
    except ConnectionError as error:
        launcher.report(Exit.FAILED, f"error: {str(error).partition('. ')[0]}. Give another --port.")


if __name__ == "__main__":
    main()
