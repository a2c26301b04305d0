"""What a launched process is there to do."""

import time
from collections.abc import Sequence

import psutil

from runner import console
from runner.assembly.check import load_checked
from runner.assembly.objects import Given
from runner.errors import Exit
from runner.session.conduct import conduct
from runner.session.evaluate import evaluate


def work(source: str | None, overrides: Sequence[str], debug: bool, checkpoint: str | None) -> Exit:
    """Train or, given a `checkpoint`, evaluate it."""
    if source is None:
        console.say("No --config was given, so this trains the bundled gpt.")
        source = "gpt"
    if checkpoint is not None:
        return evaluate(source, checkpoint, overrides)
    config = load_checked(source, overrides)
    result = conduct(config, Given(), debug, started_ago=time.time() - psutil.Process().create_time())
    return Exit.DONE if result.status == "finished" else Exit.INTERRUPTED
