"""The arguments of the subcommands that take a run folder. Each docstring is a command's --help."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from runner.cli.config_commands import Processes
from runner.runtime.errors import InputError

RunDir = Annotated[Path, Argument(metavar="RUN_DIR")]
RunOrFolder = Annotated[Path, Argument(metavar="RUN_DIR", help="A run, or a folder of runs.")]
RunsOrFolders = Annotated[
    list[Path] | None, Argument(metavar="RUN_DIR", help="Runs, or folders of runs. Default: runs.")
]
Over = Annotated[
    list[str] | None,
    Option(metavar="KEY[,KEY]", help="Average the finished runs that differ only in these keys, such as fold,seed."),
]
CheckpointName = Annotated[str, Option(metavar="WHICH", help="best, last, a step, or a checkpoint's name or path.")]

_DEFAULT_FOLDER = Path("runs")


def status(
    paths: RunsOrFolders = None,
    over: Over = None,
    csv: Annotated[Path | None, Option(dir_okay=False, metavar="FILE", help="Also write --over's table there.")] = None,
    as_json: Annotated[bool, Option("--json", help="As a JSON list.")] = False,
) -> None:
    """Show where runs stand, and where their weights diverge."""
    from runner.cli.commands.status import describe, describe_groups, find_all_runs, table

    if csv and not over:
        raise InputError("--csv writes the table of --over. Add that, as in --over seed.")
    runs = find_all_runs(paths or [_DEFAULT_FOLDER])
    if over:
        print(describe_groups(runs, _keys_in(over), as_json, csv))
    elif as_json:
        print(json.dumps(describe(runs), indent=2))
    else:
        print(table(describe(runs)))


def _keys_in(options: list[str] | None) -> list[str]:
    return [key.strip() for option in options or () for key in option.split(",")]


def stop(path: RunOrFolder) -> None:
    """Ask runs to save and stop. A SLURM job is not requeued."""
    from runner.cli.commands.status import find_runs
    from runner.cli.commands.stop import stop as stop_run

    for run in find_runs(path):
        print(stop_run(run))


def evaluate(
    context: Context, run_dir: RunDir, checkpoint: CheckpointName = "best", processes: Processes = None
) -> None:
    """Print a checkpoint's validation and test metrics as JSON."""
    from runner.cli.commands.run import evaluate as launch_evaluation
    from runner.cli.launcher.local import Layout

    raise typer.Exit(launch_evaluation(run_dir, checkpoint, context.args, Layout(processes)))


def predict(
    context: Context,
    run_dir: RunDir,
    output: Annotated[Path, Option(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    checkpoint: CheckpointName = "best",
    processes: Processes = None,
) -> None:
    """Write a checkpoint's predictions, one row for each sample.

    The samples are data.predict, or else data.test. If it is interrupted, the same command goes on.
    """
    from runner.cli.commands.run import predict as launch_prediction
    from runner.cli.launcher.local import Layout

    raise typer.Exit(launch_prediction(run_dir, checkpoint, output, context.args, Layout(processes)))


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

    from runner.cli.commands.run import replay as replay_step

    if debug and micro_batch is None:
        micro_batch = 0
    raise typer.Exit(replay_step(run_dir, step, context.args, processes, stop_in=micro_batch))


def export(
    run_dir: RunDir,
    checkpoint: CheckpointName = "best",
    output: Annotated[Path | None, Option(help="A folder. Default: RUN_DIR/export.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Only the LoRA weights, for peft.")] = False,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="fp32, bf16 or fp16. Default: as trained.")] = None,
) -> None:
    """Write a checkpoint's model without the task around it.

    That is a safetensors file, or for a Hugging Face model a folder for from_pretrained.
    """
    from runner.tools.export import export as export_model

    written = export_model(run_dir, checkpoint, output, adapter, dtype)
    print(f"Wrote {written}")


def average(
    checkpoints: Annotated[list[Path], Argument(metavar="CHECKPOINT...", help="Or run folders, or safetensors files.")],
    output: Annotated[Path, Option(metavar="FOLDER", help="For train.init_from.")],
) -> None:
    """Write the mean of several checkpoints' weights."""
    from runner.tools.average import average as average_weights

    average_weights(checkpoints, output)
    print(f"Wrote {output}")


def rewind(
    run_dir: RunDir,
    checkpoint: Annotated[str, Option(metavar="WHICH", help="best, last, a step, or a checkpoint's name.")],
) -> None:
    """Go back to a checkpoint.

    Later ones are set aside, not deleted. The next launch goes on from it.
    """
    from runner.cli.commands.rewind import rewind as rewind_run

    step = rewind_run(run_dir, checkpoint)
    print(f"{run_dir} is back at step {step}. Run or submit it again to go on.")


def report(
    paths: RunsOrFolders = None,
    output: Annotated[
        Path | None, Option(dir_okay=False, help="Default: report.html in the folder, or here for several.")
    ] = None,
    over: Over = None,
) -> None:
    """Write one self-contained HTML page about the runs."""
    from runner.cli.commands.report import write_report

    written = write_report(paths or [_DEFAULT_FOLDER], output, _keys_in(over))
    print(f"Wrote {written}")
