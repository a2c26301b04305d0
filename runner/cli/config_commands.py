"""The arguments of the subcommands that take a config, and of `init`. Each docstring is a command's --help."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from runner.runtime import environment
from runner.runtime.errors import Exit, InputError

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a bundled name such as gpt.")]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", help="Processes on each machine. Default: its GPUs, else 1.")
]
Sweeps = Annotated[list[str] | None, Option("--sweep", metavar="KEY=A,B", help="One run for each combination.")]


def run(
    context: Context,
    config: ConfigName,
    processes: Processes = None,
    debug: Annotated[bool, Option("--debug", help="A few steps in this process, in a temporary folder.")] = False,
    max_restarts: Annotated[int, Option(min=0, metavar="N", help="How often to carry on after a process dies.")] = 0,
    sweeps: Sweeps = None,
    machines: Annotated[int, Option(min=1, metavar="N", help="How many machines run this command.")] = 1,
    machine_rank: Annotated[int, Option(min=0, metavar="N", help="Which of them this is.")] = 0,
    address: Annotated[str | None, Option(metavar="HOST", help="The name or IP address of machine 0.")] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="A free port there. Default: 29500.")
    ] = None,
) -> None:
    """Train, or continue the run."""
    from runner.cli.commands.run import train
    from runner.cli.launcher.local import Layout

    if environment.job():  # every node of a job gets the same command
        machine_rank = int(os.environ["SLURM_NODEID"])
    layout = Layout(processes, machines, machine_rank, address, port, max_restarts)
    if not debug:
        raise typer.Exit(train(config, context.args, sweeps or (), layout))

    if sweeps or layout != Layout(processes):
        raise InputError("--debug makes one run in this process. Leave out --sweep, --max-restarts and --machines.")
    from runner.train import main

    if processes and processes > 1:
        print(f"Debug mode runs in one process, not {processes}.", file=sys.stderr)
    main(["--config", config, "--debug", *context.args])


def check(context: Context, config: ConfigName) -> None:
    """Find a config's mistakes without training, and print it resolved."""
    from runner.cli.commands.check import load_with_preflight
    from runner.config.writing import dump

    (resolved,) = load_with_preflight(config, context.args)
    print(dump(resolved.recorded()), end="", flush=True)
    print(f"# No mistake was found in {config!r}. `lockstep run --debug` tries the code.", file=sys.stderr)


def prepare(
    context: Context,
    config: ConfigName,
    show: Annotated[int, Option(min=0, metavar="N", help="Print this many training samples, with their labels.")] = 0,
) -> None:
    """Check and tokenise a config's data now, so that no GPU waits for that."""
    from runner.cli.commands.check import load_with_code_check
    from runner.tools.prepare import prepare as prepare_data

    prepare_data(load_with_code_check(config, context.args), show)


def plan(
    context: Context,
    config: ConfigName,
    processes: Annotated[int | None, Option(min=1, max=2**16, metavar="N", help="In all. Default: the job's.")] = None,
    memory: Annotated[str, Option(metavar="SIZE", help="Of each GPU. A G is 1024 M.")] = "80G",
) -> None:
    """Tell whether a run fits its GPUs, without one and without the weights.

    If it does not, it names the least change with which it does, and exits with 1.
    """
    from runner.cli.commands.plan import plan as plan_run

    raise typer.Exit(plan_run(config, context.args, processes, memory))


def submit(
    context: Context,
    config: ConfigName,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the batch script, and submit nothing.")] = False,
    sweeps: Sweeps = None,
) -> None:
    """Submit a SLURM job.

    It requeues itself until the run is finished.
    """
    from runner.cli.commands.check import load_with_preflight
    from runner.cli.launcher.script import batch_script, job_folder
    from runner.cli.launcher.submit import submit as submit_job

    is_sweep = bool(sweeps)
    configs = load_with_preflight(config, context.args, sweeps or (), for_job=True)
    if dry_run:
        print(batch_script(configs, is_sweep), end="")
        return

    job_id = submit_job(configs, is_sweep)
    folder = job_folder(configs, is_sweep)
    if is_sweep:
        print(f"Submitted job {job_id}, an array of {len(configs)} runs.")
        print(f"Log: {folder / 'slurm-*.log'}")
    else:
        print(f"Submitted job {job_id}.")
        print(f"Log: {folder / 'slurm.log'}")


def job(context: Context, config: ConfigName, processes: Processes = None) -> None:
    """Run inside a batch script of your own.

    It starts the job's nodes, and requeues as `submit` does.
    """
    from runner.cli.launcher.job import run_job

    raise typer.Exit(run_job(config, context.args, processes))


def verify(
    context: Context,
    config: ConfigName,
    steps: Annotated[int, Option(min=2, metavar="N", help="Steps in each trial.")] = 6,
    processes: Annotated[int, Option(min=1, metavar="N", help="Processes in the other layout.")] = 2,
) -> None:
    """Test that a config keeps the promise.

    It must give the same model straight through, resumed, and in another layout.
    """
    from runner.cli.commands.check import load_with_code_check
    from runner.cli.commands.verify import verify as verify_config

    agrees = verify_config(load_with_code_check(config, context.args), steps, processes)
    raise typer.Exit(Exit.DONE if agrees else Exit.FAILED)


def find_lr(
    context: Context,
    config: ConfigName,
    lowest: Annotated[float, Option(metavar="RATE", help="The first step's rate.")] = 1e-6,
    highest: Annotated[float, Option(metavar="RATE", help="The last step's.")] = 10.0,
    steps: Annotated[int, Option(min=20, metavar="N", help="Steps between the two.")] = 100,
    processes: Processes = None,
    output: Annotated[Path, Option(help="The plot.", dir_okay=False)] = Path("find-lr.html"),
) -> None:
    """Suggest a peak learning rate from a range test. The run folder is not touched."""
    from runner.cli.commands.check import load_with_code_check
    from runner.cli.commands.find_lr import find_lr as run_range_test

    output.parent.mkdir(parents=True, exist_ok=True)
    rate = run_range_test(load_with_code_check(config, context.args), lowest, highest, steps, processes, output)
    print(f"Suggested peak: optimizer.lr={rate:g}\nPlot: {output}")


def init(folder: Annotated[Path, Argument(help="Default: the working folder.")] = Path()) -> None:
    """Write a small working project: a task, a config and a test."""
    from runner.cli.commands.init import init as write_project

    for path in write_project(folder):
        print(f"Wrote {path}")
    print(f"Try it: lockstep run {folder / 'project.yaml'} --debug")
