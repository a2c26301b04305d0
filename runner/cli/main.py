"""The `lockstep` command."""

import io
import sys
from contextlib import suppress
from typing import Any, NoReturn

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
_WITH_OVERRIDES: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "epilog": "Further words override the config: key=value, --key=value or --key value, as in train.steps=100.",
}

for _command in (
    starting.run,
    starting.check,
    starting.prepare,
    starting.plan,
    starting.submit,
    starting.verify,
    starting.find_lr,
):
    app.command(**_WITH_OVERRIDES)(_command)
app.command("eval", **_WITH_OVERRIDES)(inspecting.evaluate)
app.command(**_WITH_OVERRIDES)(inspecting.predict)
app.command(**_WITH_OVERRIDES)(inspecting.replay)
for _plain in (
    inspecting.status,
    inspecting.stop,
    inspecting.rewind,
    inspecting.export,
    inspecting.average,
    inspecting.report,
    starting.init,
):
    app.command()(_plain)
app.command(**_WITH_OVERRIDES)(starting.job)


def main() -> None:
    """Run the command, and show Lockstep's own errors without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _call_app()
    except (RunError, OSError) as error:
        _fail(error)


def _call_app() -> None:
    try:
        app(prog_name="lockstep")
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):  # which typer ends on without a word
            raise end.__context__ from None
        print(end="", flush=True)
        raise


def _fail(error: RunError | OSError) -> NoReturn:
    from runner.runtime.os_errors import explain_os_error, flush_output

    ours = error if isinstance(error, RunError) else explain_os_error(error)
    if ours is None:
        raise error
    with suppress(OSError):
        print(scrub(f"error: {ours}"), file=sys.stderr)
    flush_output()
    sys.exit(ours.exit_code)
