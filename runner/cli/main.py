"""The `lockstep` command: its list of subcommands, and how an error is shown."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import typer

from runner.cli import inspecting, starting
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
_add_command("run", starting.run, takes_overrides=True)
_add_command("check", starting.check, takes_overrides=True)
_add_command("prepare", starting.prepare, takes_overrides=True)
_add_command("plan", starting.plan, takes_overrides=True)
_add_command("submit", starting.submit, takes_overrides=True)
_add_command("verify", starting.verify, takes_overrides=True)
_add_command("find-lr", starting.find_lr, takes_overrides=True)
_add_command("eval", inspecting.evaluate, takes_overrides=True)
_add_command("predict", inspecting.predict, takes_overrides=True)
_add_command("replay", inspecting.replay, takes_overrides=True)
_add_command("status", inspecting.status)
_add_command("stop", inspecting.stop)
_add_command("rewind", inspecting.rewind)
_add_command("export", inspecting.export)
_add_command("average", inspecting.average)
_add_command("report", inspecting.report)
_add_command("init", starting.init)
_add_command("job", starting.job, takes_overrides=True)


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
