"""Checks of the code that a config names. They import it, and call none of it."""

import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.checkpoint.remote import check_client
from runner.config.document import Problems
from runner.config.external.reconcile import deepspeed_json, reconcile
from runner.config.load import ConfigSource, load_config
from runner.config.problems import NO_LENGTH, urls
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
    """Return the config without the entries that `given` stands in for. All of its mistakes are raised together."""
    objects = given or GivenObjects()

    def check(config: Config) -> Problems:
        yield from urls(config)
        yield from check_code(objects.taken_out_of(config), objects)
        yield from check_deepspeed(config, console.warn)
        with in_project(config):
            stated_defaults = list(_check_stated_defaults(config, objects))
        yield from stated_defaults

    return objects.taken_out_of(load_config(source, overrides, check))


def check_code(config: Config, given: GivenObjects | None = None) -> Problems:
    """Return the mistakes in a config's targets, optimizers, DeepSpeed JSON, W&B arguments and mirror."""
    with in_project(config):
        problems = [
            *_check_required(config, given or GivenObjects()),
            *_check_nodes(config),
            *check_optimizers(config),
            *_check_launch_settings(config),
            *_check_wandb(config.log.wandb.arguments),
            *_check_mirror(config),
        ]
    return iter(problems)


def check_deepspeed(config: Config, warn: Callable[[str], object]) -> Problems:
    """Yield what DeepSpeed rejects in its JSON, and `warn` of an optimizer or a scheduler there that is not used."""
    try:
        with in_project(config):
            json = deepspeed_json(config)
            if json is None:
                return
            train = reconcile(config, processes=None).train
    except InputError:  # `check_code` reports it
        return

    for key, unused_name in json.unused_types.items():
        section = getattr(config, key)
        used_name = section.target or section.name
        if unused_name.lower() != used_name.lower():
            warn(f"{unused_name} in {json.source} is not used. The config's {key} is, and that is {used_name}.")

    if train.deepspeed and importlib.util.find_spec("deepspeed"):  # debug mode runs without it
        uses_cuda = train.device != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda" if uses_cuda else "cpu")
        stand_in = torch.nn.Linear(1, 1, device="meta")  # the sizes that follow from the task may not be 0
        settings = engine_settings(train, device, stand_in)
        for reason in deepspeed_internals.rejected(settings, device):
            yield ("train", "deepspeed"), f"in {json.source}, DeepSpeed rejects {reason}"


def is_lightning(config: Config, given: GivenObjects) -> bool:
    """Return whether the task is known to be a `Lightning` task, which may bring its own data, without building it.

    If a function builds the task, only its return annotation can tell.
    """
    if given.task is not None:
        return isinstance(given.task, Lightning)
    try:
        target = locate((config.task or {}).get("_target_"))
    except InputError:
        return False
    if isinstance(target, type):
        return issubclass(target, Lightning)
    returned = getattr(target, "__annotations__", {}).get("return")
    if isinstance(returned, type):
        return issubclass(returned, Lightning)
    return str(returned).endswith("Lightning")  # an annotation may be a text


def _check_required(config: Config, given: GivenObjects) -> Problems:
    """Yield a problem if nothing gives the task, the training data or the run's length."""
    advice = "Give it a _target_, or pass it to runner.fit."
    if config.task is None and given.task is None:
        yield ("task",), f"task is not set. {advice}"
    if config.data.train is None and given.train is None and not is_lightning(config, given):
        yield ("data", "train"), f"data.train is not set. {advice}"
    if not (config.train.epochs or config.train.steps or config.train.tokens or is_lightning(config, given)):
        yield ("train",), NO_LENGTH


def _check_nodes(config: Config) -> Problems:
    """Yield the mistakes in the targets and arguments of the task, the data and the callbacks."""
    data = config.data
    nodes: dict[Any, Any] = {("task",): config.task, ("data", "train"): data.train}  # by their path in the config
    for split in ("val", "test"):
        for name, node in named_nodes(getattr(data, split)).items():
            if name:
                nodes["data", split, name] = node
            else:
                nodes["data", split] = node
    nodes["data", "predict"] = data.predict
    for index, node in enumerate(config.callbacks):
        nodes["callbacks", index] = node
    try:
        nodes["data", "collate"] = collate_node(data.collate)
    except InputError as error:
        yield ("data", "collate"), str(error)

    for path, node in nodes.items():
        has_target = isinstance(node, dict) and "_target_" in node
        if node is not None and not has_target:
            key = ".".join(str(part) for part in path)
            yield path, f"{key} has no _target_. Add the import path of a class or a function."
        yield from check_targets(node, path)


def _check_stated_defaults(config: Config, given: GivenObjects) -> Problems:
    """Yield a problem if the config of a `Lightning` task names the default optimizer or schedule, and nothing else.

    A saved config has every default filled in, so there a default can only mean that the module's own is used.
    """
    for key, example in (("optimizer", "lr: 1e-3"), ("schedule", "pct_start: 0.3")):
        section = getattr(config, key)
        names_only_default = section.model_fields_set == {"name"} and section == getattr(Config(), key)
        if names_only_default and is_lightning(config, given):
            yield (key,), f"{section.name} alone is the default, which leaves the {key} to the module. Add {example}."


def _check_launch_settings(config: Config) -> Problems:
    """Yield a problem if the config cannot be reconciled with the settings of accelerate and DeepSpeed."""
    try:
        reconcile(config, processes=None)
    except InputError as error:
        yield ("train", "deepspeed"), str(error)


def _check_mirror(config: Config) -> Problems:
    """Yield a problem if there is no client for the place that checkpoints are mirrored to."""
    if not config.checkpoint.mirror:
        return
    try:
        check_client(config.checkpoint.mirror)
    except InputError as error:
        yield ("checkpoint", "mirror"), str(error)


def _check_wandb(arguments: dict[str, Any]) -> Problems:
    """Yield the mistakes in the arguments that go to `wandb.init`."""
    if "dir" in arguments:
        yield ("log", "wandb", "dir"), "W&B's files belong to the run folder, where a resume reads them. Remove dir."
    unfamiliar_keys = arguments.keys() - {*WANDB_TEXT_KEYS, "tags"}
    if unfamiliar_keys:  # importing wandb takes a second
        init = locate("wandb.init")
        yield from check_arguments(inspect.unwrap(init), arguments, ("log", "wandb"))
