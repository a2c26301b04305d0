"""The first thing that each process does, for training and for the tools alike.

It moves into the project's folder, joins the other processes, and sets torch's precision and determinism.
"""

from contextlib import ExitStack

from runner.config.external.reconcile import reconcile
from runner.config.load import for_debugging
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.distributed.join import join_processes, process_count
from runner.distributed.numerics import numerics
from runner.distributed.world import World
from runner.runtime.seeds import generators_restored
from runner.setup.ranks import check_same_config


def enter_session(config: Config, stack: ExitStack, debug: bool = False) -> tuple[Config, World]:
    """Set this process up for training, evaluating or replaying, until `stack` is closed. Collective.

    Args:
        config: Already checked.
        stack: Gets whatever gives the process back as it was.
        debug: Whether to cut the config down to a few steps in this process alone, in a temporary folder.

    Returns:
        The config with no `auto` left in its strategy and precision, and the processes.
    """
    stack.enter_context(in_project(config))
    stack.enter_context(generators_restored())
    if debug:
        config = for_debugging(reconcile(config.replacing({"train.parallel": {}}), 1))
    else:
        config = reconcile(config, process_count())
    world = stack.enter_context(join_processes(config.train, config.guard, alone=debug))
    check_same_config(config, world)
    stack.enter_context(numerics(config.train, world.device))
    return config, world


def for_these_processes(config: Config) -> Config:
    """Return a run's config for a tool, which does without `train.parallel` if its processes do not suit that."""
    if process_count() % config.train.parallel.least_processes == 0:
        return config
    return config.replacing({"train.parallel": {}, "train.shard_size": None})
