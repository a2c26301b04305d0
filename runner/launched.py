"""A process that a launcher started: what it does, how it ends, and which one of several gets to say why."""

import json
import os
import signal
import socket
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
from runner.runtime.errors import Exit, OtherProcessFailed, RunError
from runner.runtime.launcher_folder import LauncherFolder, tell_of_failure
from runner.runtime.os_errors import explain_os_error, flush_output
from runner.runtime.redaction import scrub
from runner.setup.check import load_checked
from runner.setup.launch import launch
from runner.setup.objects import GivenObjects
from runner.tools.evaluate import evaluate
from runner.tools.predict import predict

_WAIT_FOR_FIRST_SECONDS = 5


def do_as_asked(
    source: str | None,
    overrides: Sequence[str],
    *,
    debug: bool = False,
    checkpoint: str | None = None,
    predict_to: Path | None = None,
    replay_step: int | None = None,
) -> Exit:
    """Train, evaluate, predict or replay, as the command line asks, and return the exit code.

    Args:
        source: A YAML file or a bundled name. To evaluate, predict or replay, it is the run folder's config file.
        overrides: `key=value` texts.
        debug: Train for only a few steps, in a temporary folder.
        checkpoint: Evaluate this checkpoint instead of training.
        predict_to: Write that checkpoint's predictions to this file instead of evaluating it.
        replay_step: Replay this step instead of training.
    """
    if source is None:
        console.say("No --config was given, so this trains the bundled gpt.")
        source = "gpt"
    if checkpoint is not None and predict_to is not None:
        is_complete = predict(Path(source), checkpoint, predict_to, overrides, GivenObjects())
        return Exit.DONE if is_complete else Exit.INTERRUPTED
    if checkpoint is not None:
        return evaluate(source, checkpoint, overrides)
    if replay_step is not None:
        from runner.tools.replay.replay import replay

        return replay(Path(source).parent, replay_step, overrides)

    config = load_checked(source, overrides)
    started_ago = time.time() - psutil.Process().create_time()
    result = launch(config, GivenObjects(), debug, started_ago=started_ago)
    return Exit.DONE if result.status == "finished" else Exit.INTERRUPTED


def run_and_exit(function: Callable[[], Exit]) -> NoReturn:
    """Call `function`, tell the launcher how it ended, and exit."""
    launcher = LauncherFolder.inherited()
    try:
        code = function()
        if launcher:
            launcher.report(code)
    except Exception as error:
        _fail(error)
    flush_output()
    if launcher or environment.may_restart():
        sys.exit(0)  # with any other code, elastic would restart a run that was stopped on purpose
    sys.exit(code)


def _fail(error: Exception) -> NoReturn:
    """Report an error and exit. Of several processes that fail, only the first gives its message."""
    code = error.exit_code if isinstance(error, RunError) else Exit.FAILED
    # An OS error may pass, and a lost process may come back, so a restart or a requeue tries again.
    is_final = isinstance(error, RunError) and not isinstance(error, OtherProcessFailed)
    explanation = error if isinstance(error, RunError) else explain_os_error(error)
    if explanation:
        message = "\n".join([f"error: {explanation}", *getattr(error, "__notes__", ())])
    else:
        message = "".join(traceback.format_exception(error)).rstrip()
        if process_count() > 1:
            message = f"Rank {environment.rank()} failed on {socket.gethostname()}:\n{message}"
    message = scrub(message)

    is_first = not getattr(error, "is_told_elsewhere", False) and first_to_fail()
    if not tell_of_failure(message if is_first else "", code, is_final):
        if is_first:
            with suppress(OSError):
                _tell_elastic("See the message above." if explanation else message)
        else:  # let elastic end this process, so that it blames the right one
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_WAIT_FOR_FIRST_SECONDS)

    flush_output()
    if process_count() == 1:
        sys.exit(code)
    os._exit(code)  # an orderly exit would wait for the others, which may be waiting for this one


def _tell_elastic(message: str) -> None:
    """Write a message to elastic's error file, dated a second back.

    Elastic's own report comes last, and ends with the error file of the earliest failure, to the second.
    """
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return
    details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
    Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
