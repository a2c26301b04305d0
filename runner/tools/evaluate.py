"""`lockstep eval`: a checkpoint's metrics on the validation and test sets."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from runner.runtime import console
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import to_json
from runner.setup.objects import GivenObjects
from runner.tools.trained import TrainedRun
from runner.trainer.sync import Interrupted


def evaluate(config_file: str, which: str, overrides: Sequence[str]) -> Exit:
    """Print the metrics of the checkpoint `which`, of the run whose config.yaml is `config_file`."""
    with ExitStack() as stack:
        run = TrainedRun(Path(config_file), which, overrides, GivenObjects(), stack)
        if not run.objects.val and not run.objects.test:
            raise InputError(f"{config_file} has no validation or test set. Give one, as in data.val._target_=...")
        try:
            metrics = run.evaluator.measure("val", run.loaders.held_out("val"))
            metrics |= run.evaluator.measure("test", run.loaders.held_out("test"))
        except Interrupted:
            return Exit.INTERRUPTED
    step = run.checkpoint["state/progress"]["step"]
    console.say(to_json({"checkpoint": str(run.checkpoint.folder), "step": step, **metrics}))
    return Exit.DONE
