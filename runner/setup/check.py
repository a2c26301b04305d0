"""Checks of the code that a config names. They import it, and call none of it."""

import importlib.util
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from runner.checkpoint.remote import check_client
from runner.config.document import Problems
from runner.config.external.reconcile import deepspeed_json, reconcile
from runner.config.load import ConfigSource, load_config
from runner.config.problems import urls
from runner.config.schema import WANDB_TEXT_KEYS, Config
from runner.config.targets import check_arguments, check_targets, in_project, locate
from runner.distributed import deepspeed_internals
from runner.distributed.sharding.zero_settings import engine_settings
from runner.optim.check import check_optimizers
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.setup.objects import GivenObjects, collate_node, named_nodes
from runner.tasks import Lightning


def load_checked(source: ConfigSource, overrides: Sequence[str] = (), given: GivenObjects | None = None) -> Config:
    """The config, less the entries that `given` stands in for. All of its mistakes are raised together."""
    objects = given or GivenObjects()

    def check(config: Config) -> Problems:
        yield from urls(config)
        yield from check_code(objects.taken_out_of(config), given)
        yield from check_deepspeed(config, console.warn)
        with in_project(config):
            stated = list(_check_stated_defaults(config, objects))
        yield from stated

    return objects.taken_out_of(load_config(source, overrides, check))


def check_code(config: Config, given: GivenObjects | None = None) -> Problems:
    """The mistakes in a config's targets, optimizers, DeepSpeed JSON and W&B arguments."""
    with in_project(config):
        found = [*_check_objects(config, given or GivenObjects()), *check_optimizers(config)]
        found += [*_check_launch_settings(config), *_check_wandb(config.log.wandb.arguments), *_check_mirror(config)]
    return iter(found)


def check_deepspeed(config: Config, warn: Callable[[str], object]) -> Problems:
    """What DeepSpeed rejects in the part of a JSON that goes to it."""
    try:
        with in_project(config):
            json = deepspeed_json(config)
            if json is None:
                return
            train = reconcile(config, processes=None).train
    except InputError:  # `check_code` reports it
        return
    for ours, kind in json.unused_types.items():
        section = getattr(config, ours)
        if kind.lower() != (name := section.target or section.name).lower():
            warn(f"{kind} in {json.source} is not used. The config's {ours} is, and that is {name}.")
    if train.deepspeed and importlib.util.find_spec("deepspeed"):  # debug mode runs without it
        device = torch.device("cuda" if train.device != "cpu" and torch.cuda.is_available() else "cpu")
        stand_in = torch.nn.Linear(1, 1, device="meta")  # the sizes that follow from the task may not be 0
        for reason in deepspeed_internals.rejected(engine_settings(train, device, stand_in), device):
            yield ("train", "deepspeed"), f"in {json.source}, DeepSpeed rejects {reason}"


def _check_objects(config: Config, given: GivenObjects) -> Problems:
    data = config.data
    nodes: dict[Any, Any] = {("task",): config.task, ("data", "train"): data.train}
    for (path, node), stand_in in zip(nodes.items(), (given.task, given.train), strict=True):
        if node is None and stand_in is None and not (path != ("task",) and is_lightning(config, given)):
            yield path, f"{'.'.join(path)} is not set. Give it a _target_, or pass it to runner.fit."
    for split in ("val", "test"):
        for name, node in named_nodes(getattr(data, split)).items():
            nodes["data", split, *([name] if name else [])] = node
    nodes["data", "predict"] = data.predict
    nodes |= {("callbacks", index): node for index, node in enumerate(config.callbacks)}
    try:
        nodes["data", "collate"] = collate_node(data.collate)
    except InputError as error:
        yield ("data", "collate"), str(error)
    for path, node in nodes.items():
        if node is not None and not (isinstance(node, dict) and "_target_" in node):
            yield path, f"{'.'.join(map(str, path))} has no _target_. Add the import path of a class or a function."
        yield from check_targets(node, path)


def is_lightning(config: Config, given: GivenObjects) -> bool:
    """Whether the task may bring its own data. What a function returns is not known ahead, unless it says so."""
    with suppress(InputError):
        kind = type(given.task) if given.task is not None else locate((config.task or {}).get("_target_"))
        made = kind if isinstance(kind, type) else getattr(kind, "__annotations__", {}).get("return")
        return issubclass(made, Lightning) if isinstance(made, type) else str(made).endswith("Lightning")
    return False


def _check_stated_defaults(config: Config, given: GivenObjects) -> Problems:
    """A saved config has every default, so for a LightningModule a default can only mean the module's own."""
    for key, more in (("optimizer", "lr: 1e-3"), ("schedule", "pct_start: 0.3")):
        section = getattr(config, key)
        if section.model_fields_set == {"name"} and section == getattr(Config(), key) and is_lightning(config, given):
            yield (key,), f"{section.name} alone is the default, which leaves the {key} to the module. Add {more}."


def _check_launch_settings(config: Config) -> Problems:
    try:
        reconcile(config, processes=None)
    except InputError as error:
        yield ("train", "deepspeed"), str(error)


def _check_mirror(config: Config) -> Problems:
    try:
        if config.checkpoint.mirror:
            check_client(config.checkpoint.mirror)
    except InputError as error:
        yield ("checkpoint", "mirror"), str(error)


def _check_wandb(arguments: dict[str, Any]) -> Problems:
    if "dir" in arguments:
        yield ("log", "wandb", "dir"), "W&B's files belong to the run folder, where a resume reads them. Remove dir."
    if not arguments.keys() <= {*WANDB_TEXT_KEYS, "tags"}:  # importing wandb takes a second
        init = locate("wandb.init")
        yield from check_arguments(inspect.unwrap(init), arguments, ("log", "wandb"))
