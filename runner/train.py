"""The script that each process of a run starts with, under `lockstep`, accelerate, torchrun or srun."""

import sys

from runner.runtime.process import fast_imports

if not __package__ and not sys.flags.safe_path:
    # Run by path, this folder is first on sys.path, where its `datasets` would shadow the library of that name.
    sys.path[0] = sys.path[0].rpartition("/")[0]

import argparse
import os
import signal
from contextlib import nullcontext
from pathlib import Path

from runner.runtime import environment, srun
from runner.runtime.errors import InputError
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.stopping import catching_signals, signal_when_parent_dies

_USAGE = """accelerate launch [its flags] runner/train.py [--config FILE] [--debug] [key=value ...]
srun [its flags] python -m runner.train [--config FILE] [key=value ...]"""


def main(arguments: list[str] | None = None) -> None:
    """Train or evaluate as the command line says, and exit."""
    options, overrides = _parser().parse_known_args(arguments)
    if options.debug:  # which runs in one process, however many were started
        if environment.rank() > 0:
            return
        os.environ.pop("WORLD_SIZE", None)

    launcher = LauncherFolder.inherited()
    if launcher:
        if _is_needless_restart(launcher):
            return
        signal_when_parent_dies(signal.SIGHUP)

    # Signals are caught before torch is imported, so that an early stop request is not lost.
    signals = nullcontext() if options.debug else catching_signals()
    with signals:
        if not options.debug and srun.is_one_of_several():
            _join_srun_tasks(options.config, overrides)
        with fast_imports():
            from runner.launched import do_as_asked, run_and_exit
            from runner.runtime.torch_internals import import_compiler

            import_compiler()

        run_and_exit(
            lambda: do_as_asked(
                options.config,
                overrides,
                debug=options.debug,
                checkpoint=options.evaluate,
                predict_to=options.predict_to,
                replay_step=options.replay,
            )
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=_USAGE, allow_abbrev=False)
    parser.add_argument("--config", help="a YAML file, or a bundled name")
    parser.add_argument("--debug", action="store_true", help="a few steps on one device, in a temporary folder")
    parser.add_argument("--evaluate", help=argparse.SUPPRESS)  # `lockstep eval` gives a checkpoint here
    parser.add_argument("--predict-to", type=Path, help=argparse.SUPPRESS)  # `lockstep predict` gives a file too
    parser.add_argument("--replay", type=int, help=argparse.SUPPRESS)  # `lockstep replay` gives a step here
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's own launcher passes this
    return parser


def _is_needless_restart(launcher: LauncherFolder) -> bool:
    """Return whether torch elastic has restarted this process after an outcome that a restart cannot change."""
    if not environment.restart_count():
        return False
    outcome = launcher.outcome()
    return outcome is not None and outcome.final


def _join_srun_tasks(source: str | None, overrides: list[str]) -> None:
    """Become one run with srun's other tasks, unless each has a run folder of its own. Collective."""
    from runner.config.load import load_config, run_dir_of

    try:
        config = load_config(source or "gpt", overrides)
        run_dir = str(run_dir_of(config))
    except (InputError, OSError):  # reported later, together with the config's other mistakes
        run_dir = ""
    try:
        srun.join(run_dir)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
