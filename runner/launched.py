"""A process that a launcher started: what it does, how it ends, and which one of several gets to say why."""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from runner.distributed.join import first_to_fail, process_count
from runner.runtime import console, environment
from runner.runtime.errors import Exit, RunError
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.os_errors import explain_os_error, flush_output
from runner.runtime.redaction import scrub
from runner.setup.check import load_checked
from runner.setup.launch import launch
from runner.setup.objects import GivenObjects
from runner.tools.evaluate import evaluate
from runner.tools.predict import predict


def do_as_asked(
    source: str | None,
    overrides: Sequence[str],
    debug: bool,
    checkpoint: str | None,
    step: int | None,
    output: Path | None,
) -> Exit:
    """Train. Or, given a `checkpoint`, evaluate it, or write its predictions to `output`. Or replay a `step`."""
    if source is None:
        console.say("No --config was given, so this trains the bundled gpt.")
        source = "gpt"
    if checkpoint is not None and output:
        return Exit.DONE if predict(Path(source), checkpoint, output, overrides, GivenObjects()) else Exit.INTERRUPTED
    if checkpoint is not None:
        return evaluate(source, checkpoint, overrides)
    if step is not None:
        from runner.tools.replay.replay import replay

        return replay(Path(source).parent, step, overrides)
    config = load_checked(source, overrides)
    result = launch(config, GivenObjects(), debug, started_ago=time.time() - psutil.Process().create_time())
    return Exit.DONE if result.status == "finished" else Exit.INTERRUPTED


_WAIT_FOR_FIRST_SECONDS = 5


def run_and_exit(function: Callable[[], Exit]) -> NoReturn:
    """Call `function`, tell the launcher how it ended, and exit."""
    launcher = LauncherFolder.inherited()
    try:
        code = function()
        if launcher:
            launcher.report(code)
    except Exception as error:
        _fail(error, launcher)
    flush_output()
    # Elastic would restart a run that was stopped on purpose.
    sys.exit(0 if launcher or environment.may_restart() else code)


def _fail(error: Exception, launcher: LauncherFolder | None) -> NoReturn:
    is_final = isinstance(error, RunError)  # an OS error may pass, so a restart or a requeue tries again
    code = error.exit_code if isinstance(error, RunError) else Exit.FAILED
    ours = error if is_final else explain_os_error(error)
    message = f"error: {ours}" if ours else "".join(traceback.format_exception(error)).rstrip()
    if process_count() > 1 and not ours:
        message = f"Rank {environment.rank()} failed:\n{message}"
    message = scrub(message)
    first = first_to_fail()
    if launcher:
        try:
            launcher.report(code, message if first else "", final=is_final)
        except OSError:  # its folder may be on the disk that is full
            launcher = None
    if launcher is None and first:
        with suppress(OSError):
            print(message, file=sys.stderr)
            _tell_elastic("See the message above." if ours else message)
    elif launcher is None:  # let elastic end this process, so that it blames the right one
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_FIRST_SECONDS)
    flush_output()
    if process_count() == 1:
        sys.exit(code)
    os._exit(code)  # an orderly exit would wait for the others, which may be waiting for this one


def _tell_elastic(message: str) -> None:
    """Elastic's own report comes last, and ends with the error file of the earliest failure, to the second."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
        Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
