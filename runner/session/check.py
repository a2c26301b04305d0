"""Checks of the code that a config names. They import it, and call none of it."""

import inspect
from typing import Any

from runner.config.schema import Config
from runner.config.targets import Problems, check_arguments, check_targets, locate, surroundings
from runner.errors import InputError
from runner.optim.optimizers import check_optimizer
from runner.optim.schedules import check_schedule
from runner.session.objects import Given, collate_node, named_sets
from runner.trackers.wandb import TEXT_ARGUMENTS


def check_code(config: Config, given: Given | None = None) -> list[Any]:
    with surroundings(config):
        return [*_check_objects(config, given or Given()), *_check_optimizers(config)]


def _check_objects(config: Config, given: Given) -> Problems:
    data = config.data
    nodes: dict[Any, Any] = {("task",): config.task, ("data", "train"): data.train}
    for (path, node), stand_in in zip(nodes.items(), (given.task, given.train), strict=True):
        if node is None and stand_in is None:
            yield path, f"{'.'.join(path)} is not set. Give it a _target_, or pass it to runner.fit."
    for split in ("val", "test"):
        for name, node in named_sets(getattr(data, split), from_config=True).items():
            nodes["data", split, *([name] if name else [])] = node
    nodes |= {("callbacks", index): node for index, node in enumerate(config.callbacks)}
    try:
        nodes["data", "collate"] = collate_node(data.collate)
    except InputError as error:
        yield ("data", "collate"), str(error)
    for path, node in nodes.items():
        if node is not None and not (isinstance(node, dict) and "_target_" in node):
            yield path, f"{'.'.join(map(str, path))} has no _target_. Add the import path of a class or a function."
        yield from check_targets(node, path)
    if arguments := config.log.wandb.arguments:
        yield from _check_wandb(arguments)


def _check_optimizers(config: Config) -> Problems:
    yield from check_optimizer(config.optimizer, ("optimizer",))
    yield from check_schedule(config.schedule, ("schedule",))
    for name, section in config.optimizers.items():
        yield from check_optimizer(section, ("optimizers", name))
        if section.schedule:
            yield from check_schedule(section.schedule, ("optimizers", name, "schedule"))


def _check_wandb(arguments: dict[str, Any]) -> Problems:
    if "dir" in arguments:
        yield ("log", "wandb", "dir"), "W&B's files belong to the run folder, where a resume reads them. Remove dir."
    if not arguments.keys() <= {*TEXT_ARGUMENTS, "tags"}:  # importing wandb takes a second
        init = locate("wandb.init")
        yield from check_arguments(inspect.unwrap(init), arguments, ("log", "wandb"))
