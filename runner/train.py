"""accelerate launch [its flags] runner/train.py [--config FILE] [--debug] [key=value ...]"""

import sys

if not __package__ and not sys.flags.safe_path:
    # Run by path, this folder is first on sys.path, where its `datasets` would shadow the library of that name.
    sys.path[0] = sys.path[0].rpartition("/")[0]

import argparse
import os
import signal
import time
from contextlib import nullcontext

import psutil

from runner import console, environment
from runner.channel import Channel
from runner.errors import Exit
from runner.signals import signal_when_parent_dies
from runner.stopping import catching_signals


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--config", help="a YAML file, or a bundled name")
    parser.add_argument("--debug", action="store_true", help="a few steps on one device, in a temporary folder")
    parser.add_argument("--evaluate", help=argparse.SUPPRESS)  # `lockstep eval` gives a checkpoint here
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # from DeepSpeed's own launcher
    options, overrides = parser.parse_known_args(arguments)
    if options.debug:
        if environment.rank() > 0:
            return
        os.environ.pop("WORLD_SIZE", None)
    if channel := Channel.inherited():
        if environment.restart_count() and (outcome := channel.outcome()) and outcome.final:
            return
        signal_when_parent_dies(signal.SIGHUP)
    # Before torch is imported, so that an early stop request is not lost.
    with nullcontext() if options.debug else catching_signals():
        from runner.session.process import run_and_exit

        run_and_exit(lambda: _work(options, overrides))


def _work(options: argparse.Namespace, overrides: list[str]) -> Exit:
    from runner.assembly.check import load_checked
    from runner.assembly.objects import Given
    from runner.session.conduct import conduct
    from runner.session.evaluate import evaluate

    if options.evaluate:
        return evaluate(options.config, options.evaluate, overrides)
    if options.config is None:
        console.say("No --config was given, so this trains the bundled gpt.")
    config = load_checked(options.config or "gpt", overrides)
    result = conduct(config, Given(), options.debug, started_ago=time.time() - psutil.Process().create_time())
    return Exit.DONE if result.status == "finished" else Exit.INTERRUPTED


if __name__ == "__main__":
    main()
