"""The subcommands that take a run folder."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from runner.cli.starting import Processes
from runner.runtime.errors import InputError

RunDir = Annotated[Path, Argument(metavar="RUN_DIR")]
Runs = Annotated[Path, Argument(metavar="RUN_DIR", help="A run, or a folder of runs.")]
Several = Annotated[list[Path] | None, Argument(metavar="RUN_DIR", help="Runs, or folders of runs. Default: runs.")]
Which = Annotated[str, Option(metavar="WHICH", help="best, last, a step, or a checkpoint's name or path.")]


def status(paths: Several = None, as_json: Annotated[bool, Option("--json", help="As a JSON list.")] = False) -> None:
    """Show where runs stand, and where their weights diverge."""
    from runner.cli.commands.status import describe, find_runs, table

    rows = describe([run for path in paths or [Path("runs")] for run in find_runs(path)])
    print(json.dumps(rows, indent=2) if as_json else table(rows))


def stop(path: Runs) -> None:
    """Ask runs to save and stop. A SLURM job is not requeued."""
    from runner.cli.commands.status import find_runs
    from runner.cli.commands.stop import stop

    for run in find_runs(path):
        print(stop(run))


def evaluate(context: Context, run_dir: RunDir, checkpoint: Which = "best", processes: Processes = None) -> None:
    """Print a checkpoint's validation and test metrics as JSON."""
    from runner.cli.commands.run import evaluate
    from runner.cli.launcher.local import Layout

    raise typer.Exit(evaluate(run_dir, checkpoint, context.args, Layout(processes)))


def predict(
    context: Context,
    run_dir: RunDir,
    output: Annotated[Path, Option(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    checkpoint: Which = "best",
    processes: Processes = None,
) -> None:
    """Write a checkpoint's predictions, one row for each sample.

    The samples are data.predict, or else data.test. If it is interrupted, the same command goes on.
    """
    from runner.cli.commands.run import predict
    from runner.cli.launcher.local import Layout

    raise typer.Exit(predict(run_dir, checkpoint, output, context.args, Layout(processes)))


def replay(
    context: Context,
    run_dir: RunDir,
    step: Annotated[int, Option(min=1, metavar="N", help="As it is numbered in the log.")],
    processes: Annotated[int, Option(min=1, metavar="N", help="For a model that one device cannot hold.")] = 1,
    debug: Annotated[bool, Option("--debug", help="Stop in that step's forward pass, in pdb.")] = False,
    micro_batch: Annotated[int | None, Option(min=0, metavar="N", help="Where --debug stops. Default: 0.")] = None,
    samples: Annotated[bool, Option("--samples", help="Only list that step's samples.")] = False,
) -> None:
    """Make a step again, and look into it.

    It trains from the checkpoint before that step, and compares with the log. The run is left untouched.
    """
    if [debug, samples, processes > 1].count(True) > 1:
        raise InputError("Give only one of --debug, --samples and --processes. The first two run in this process.")
    if micro_batch is not None and not debug:
        raise InputError("--micro-batch says where --debug stops. Add --debug, or leave it out.")
    if samples:
        from runner.tools.samples import list_samples

        print(list_samples(run_dir, step, context.args))
        return
    from runner.cli.commands.run import replay

    raise typer.Exit(replay(run_dir, step, context.args, processes, (micro_batch or 0) if debug else None))


def export(
    run_dir: RunDir,
    checkpoint: Which = "best",
    output: Annotated[Path | None, Option(help="A folder. Default: RUN_DIR/export.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Only the LoRA weights, for peft.")] = False,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="fp32, bf16 or fp16. Default: as trained.")] = None,
) -> None:
    """Write a checkpoint's model without the task around it.

    That is a safetensors file, or for a Hugging Face model a folder for from_pretrained.
    """
    from runner.tools.export import export

    print(f"Wrote {export(run_dir, checkpoint, output, adapter, dtype)}")


def average(
    checkpoints: Annotated[list[Path], Argument(metavar="CHECKPOINT...", help="Or run folders, or safetensors files.")],
    output: Annotated[Path, Option(metavar="FOLDER", help="For train.init_from.")],
) -> None:
    """Write the mean of several checkpoints' weights."""
    from runner.tools.average import average

    average(checkpoints, output)
    print(f"Wrote {output}")


def rewind(
    run_dir: RunDir,
    checkpoint: Annotated[str, Option(metavar="WHICH", help="best, last, a step, or a checkpoint's name.")],
) -> None:
    """Go back to a checkpoint.

    Later ones are set aside, not deleted. The next launch goes on from it.
    """
    from runner.cli.commands.rewind import rewind

    print(f"{run_dir} is back at step {rewind(run_dir, checkpoint)}. Run or submit it again to go on.")


def report(
    paths: Several = None,
    output: Annotated[
        Path | None, Option(dir_okay=False, help="Default: report.html in the folder, or here for several.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about the runs."""
    from runner.cli.commands.status import describe, find_runs
    from runner.cli.report.runs import report
    from runner.runtime.own_files import check_own_page
    from runner.runtime.run_folder import write_atomically

    paths = paths or [Path("runs")]
    folders = [run for path in paths for run in find_runs(path) if run.is_run()]
    if not folders:
        raise InputError("The run is still starting. Try again once it has made a step.")
    output = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    check_own_page(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output, report(folders, describe(folders)), sources=[folder.config for folder in folders])
    print(f"Wrote {output}")
