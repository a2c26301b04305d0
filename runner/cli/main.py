"""The `lockstep` command: its list of subcommands, and how an error is shown."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import typer

from runner.cli import config_commands, folder_commands
from runner.runtime.errors import RunError
from runner.runtime.redaction import scrub

app = typer.Typer(
    help="Train a PyTorch model on one device or a SLURM cluster, and get the same model.\n\n"
    "Exit status: 0 done, 2 bad input, 75 interrupted and resumable, 1 any other failure.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add_command(name: str, function: Callable[..., None], takes_overrides: bool = False) -> None:
    """Add a subcommand. One that `takes_overrides` finds the words that are not its own in `context.args`."""
    if not takes_overrides:
        app.command(name)(function)
        return
    app.command(
        name,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
        epilog="Further words override the config: key=value, --key=value or --key value, as in train.steps=100.",
    )(function)


# In the order in which --help lists them.
_add_command("run", config_commands.run, takes_overrides=True)
_add_command("check", config_commands.check, takes_overrides=True)
_add_command("prepare", config_commands.prepare, takes_overrides=True)
_add_command("plan", config_commands.plan, takes_overrides=True)
_add_command("submit", config_commands.submit, takes_overrides=True)
_add_command("verify", config_commands.verify, takes_overrides=True)
_add_command("find-lr", config_commands.find_lr, takes_overrides=True)
_add_command("eval", folder_commands.evaluate, takes_overrides=True)
_add_command("predict", folder_commands.predict, takes_overrides=True)
_add_command("replay", folder_commands.replay, takes_overrides=True)
_add_command("status", folder_commands.status)
_add_command("stop", folder_commands.stop)
_add_command("rewind", folder_commands.rewind)
_add_command("export", folder_commands.export)
_add_command("average", folder_commands.average)
_add_command("report", folder_commands.report)
_add_command("init", config_commands.init)
_add_command("job", config_commands.job, takes_overrides=True)


def main() -> None:
    """Run the command, and show Lockstep's own errors without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run_app()
    except (RunError, OSError) as error:
        _exit_with_message(error)


def _run_app() -> None:
    """Run the subcommand. Output that cannot be written raises an OSError here, and not as the interpreter exits."""
    try:
        app(prog_name="lockstep")
    except SystemExit as system_exit:
        if isinstance(system_exit.__context__, BrokenPipeError):  # on which typer exits without a word
            raise system_exit.__context__ from None
        print(end="", flush=True)
        raise


def _exit_with_message(error: RunError | OSError) -> NoReturn:
    """Print an error as one message, and exit. An OS error in the user's code keeps its traceback."""
    from runner.runtime.os_errors import explain_os_error, flush_output

    explained = error if isinstance(error, RunError) else explain_os_error(error)
    if explained is None:
        raise error
    with suppress(OSError):
        print(scrub(f"error: {explained}"), file=sys.stderr)
    flush_output()
    sys.exit(explained.exit_code)
