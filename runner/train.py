"""accelerate launch [its flags] runner/train.py [--config FILE] [--debug] [key=value ...]"""

import sys

if not __package__ and not sys.flags.safe_path:
    # Run by path, this folder is first on sys.path, where its `datasets` would shadow the library of that name.
    sys.path[0] = sys.path[0].rpartition("/")[0]

import argparse
import os
import signal
from contextlib import nullcontext

from runner import environment, garbage
from runner.channel import Channel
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
        with garbage.importing():
            import torch._dynamo  # noqa: F401  # or the first optimizer would import it

            from runner.session.process import run_and_exit
            from runner.session.work import work

        run_and_exit(lambda: work(options.config, overrides, options.debug, options.evaluate))


if __name__ == "__main__":
    main()
