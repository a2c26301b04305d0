"""Checks that all processes were given the same run, and makes them list its weights in one order."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from runner.config import compare
from runner.config.schema import Config
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import registries

# Config keys that only rank zero reads, or that say what a process does for itself.
_MAY_DIFFER = (
    "name",
    "run_dir",
    "work_dir",
    "import_paths",
    "callbacks",
    "slurm",
    "data.workers",
    "train.max_minutes",
    "train.resume",
    "train.init_from",
    "train.device",
    "log.wandb",
    "log.tensorboard",
    "log.profile",
)
# The arguments of these may name a device or a node's own disk. What they build is compared instead.
_TARGETS = ("task", "data.train", "data.val", "data.test", "data.collate")
_SAME_CALL = "Every process must make the same call: seed whatever chooses that value, and leave the rank out of it."


def check_same_config(config: Config, world: World) -> None:
    """Raise unless the processes have the same config. Collective."""
    values = {key: value for key, value in compare.comparable(config).items() if _must_agree(key)}
    difference = _first_difference(values, world)
    if difference:
        raise InputError(f"{difference} {_SAME_CALL}")


def check_same_objects(definition: Mapping[str, Any], world: World) -> None:
    """Raise unless the processes have the same optimizers, schedulers and length of data. Collective."""
    values = {key: value for key, value in definition.items() if _must_agree(key) or key.endswith(".length")}
    difference = _first_difference(values, world)
    if not difference:
        return
    if ".length" in difference:
        raise InputError(f"{difference} Give every process all of the data: Lockstep splits it.")
    raise InputError(f"{difference} {_SAME_CALL}")


def _must_agree(key: str) -> bool:
    """Return whether a config key must have the same value on every process."""
    return not compare.under(key, _MAY_DIFFER + _TARGETS)


def align_task(task: nn.Module, world: World) -> None:
    """Raise unless the processes' tasks have the same weights by name, and give them rank zero's order. Collective.

    Collectives pair tensors by position, and a task that loops over a set registers them in another order in each
    process.
    """
    if world.size == 1:
        return
    tensors = [*task.named_parameters(remove_duplicate=False), *task.named_buffers(remove_duplicate=False)]
    difference = _first_difference({name: _describe(tensor) for name, tensor in tensors}, world)
    if difference:
        raise InputError(f"The task's {difference} Build the same task in every process.")

    modules = dict(task.named_modules(remove_duplicate=False))
    orders = {}
    for name, module in modules.items():
        # By `keys`, since a scripted module's registries cannot be iterated over.
        orders[name] = [list(registry.keys()) for registry in registries(module)]
    main_orders = world.broadcast(orders)
    for name in main_orders.keys() & modules.keys():
        for registry, order, main_order in zip(registries(modules[name]), orders[name], main_orders[name], strict=True):
            if order != main_order:
                _reorder(registry, main_order)


def _describe(tensor: Tensor) -> str:
    """Return what must be the same about a parameter or a buffer on every process."""
    if is_lazy(tensor):
        return "lazy"
    text = f"{tensor.dtype} {list(tensor.shape)}"
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        text += " frozen"
    return text


def _reorder(registry: Any, keys: list[str]) -> None:
    """Put a module's parameters, buffers or children into the order of `keys`."""
    for key in keys:
        if key in registry:
            registry[key] = registry.pop(key)


def align_optimizers(task: nn.Module, optimizers: Mapping[str, Optimizer], world: World) -> None:
    """Raise unless each parameter is in the same group on every process, and give the groups one order. Collective.

    ZeRO flattens a group's parameters in the order that the group lists them.
    """
    names = {parameter: name for name, parameter in task.named_parameters()}
    groups = {}
    group_of = {}
    for optimizer_name, optimizer in optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            group_name = f"{optimizer_name}.{index}"
            groups[group_name] = group
            for parameter in group["params"]:
                group_of[f"group of {names[parameter]} in {optimizer_name}"] = group_name
    difference = _first_difference(group_of, world)
    if difference:
        raise InputError(f"The {difference} {_SAME_CALL}")

    orders = {}
    for group_name, group in groups.items():
        orders[group_name] = [names[parameter] for parameter in group["params"]]
    if _first_difference(orders, world):
        positions = {parameter: position for position, parameter in enumerate(names)}
        for group in groups.values():
            _sort_group(group, positions)


def _sort_group(group: dict[str, Any], positions: Mapping[nn.Parameter, int]) -> None:
    """Sort a group's parameters by their positions in the task, in place, and their names with them."""
    parameters = group["params"]
    order = sorted(range(len(parameters)), key=lambda index: positions[parameters[index]])
    for key in ("params", "param_names"):
        if key in group:
            group[key][:] = [group[key][index] for index in order]


def _first_difference(values: Mapping[str, Any], world: World) -> str | None:
    """Return a sentence about the first key whose value on some process is not rank zero's, if any. Collective."""
    if world.size == 1:
        return None
    texts = {key: str(value) for key, value in values.items()}
    digest = hashlib.sha256(repr(sorted(texts.items())).encode()).digest()
    digests = world.gather(digest)
    differing_ranks = [rank for rank, other in enumerate(digests) if other != digests[0]]
    if not differing_ranks:
        return None

    rank = differing_ranks[0]
    on_main = world.broadcast(texts)
    on_other = world.broadcast(texts, rank)
    key = next(key for key in on_main | on_other if on_main.get(key) != on_other.get(key))
    return f"{key} is {on_main.get(key, 'absent')} on rank 0, and {on_other.get(key, 'absent')} on rank {rank}."
