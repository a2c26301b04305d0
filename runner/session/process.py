"""A process that a launcher started: how it ends, and which one of several gets to say why."""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from runner import environment
from runner.backends.world import first_to_fail, process_count
from runner.channel import Channel
from runner.errors import Exit, RunError

_WAIT_FOR_FIRST_SECONDS = 5


def run_and_exit(function: Callable[[], Exit]) -> NoReturn:
    channel = Channel.inherited()
    try:
        code = function()
    except Exception as error:
        _fail(error, channel)
    if channel:
        channel.report(code)
    # Elastic would restart a run that was stopped on purpose.
    sys.exit(0 if channel or environment.may_restart() else code)


def _fail(error: Exception, channel: Channel | None) -> NoReturn:
    is_ours = isinstance(error, RunError)
    code = error.exit_code if isinstance(error, RunError) else Exit.FAILED
    message = f"error: {error}" if is_ours else "".join(traceback.format_exception(error)).rstrip()
    if process_count() > 1 and not is_ours:
        message = f"Rank {environment.rank()} failed:\n{message}"
    first = first_to_fail()
    if channel:
        channel.report(code, message if first else "", final=is_ours)
    elif first:
        print(message, file=sys.stderr)
        _tell_elastic("See the message above." if is_ours else message)
    else:  # let elastic end this process, so that it blames the right one
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_FIRST_SECONDS)
    if process_count() == 1:
        sys.exit(code)
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait for the others, which may be waiting for this one


def _tell_elastic(message: str) -> None:
    """Elastic's own report comes last, and ends with the error file of the earliest failure, to the second."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
        Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
