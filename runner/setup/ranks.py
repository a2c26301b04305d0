"""Checks that all processes were given the same run, and makes them list its weights in one order."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from runner.config import compare
from runner.config.schema import Config
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import registries

# What only rank zero reads, or what a process does for itself.
_MAY_DIFFER = (
    *("name", "run_dir", "work_dir", "import_paths", "callbacks", "slurm", "data.workers", "train.max_minutes"),
    *("train.resume", "train.init_from", "train.device", "log.wandb", "log.tensorboard", "log.profile"),
)
# Their arguments may name a device or a node's own disk. What they build is compared instead.
_TARGETS = ("task", "data.train", "data.val", "data.test", "data.collate")
_SAME_CALL = "Every process must make the same call: seed whatever chooses that value, and leave the rank out of it."


def check_same_config(config: Config, world: World) -> None:
    """Raise unless the processes have the same config. Collective."""
    flat = compare.comparable(config)
    own = {key: value for key, value in flat.items() if not compare.under(key, _MAY_DIFFER + _TARGETS)}
    if difference := _first_difference(own, world):
        raise InputError(f"{difference} {_SAME_CALL}")


def check_same_objects(definition: Mapping[str, Any], world: World) -> None:
    """Raise unless the optimizers, schedulers and data lengths agree. Collective."""
    own = {
        key: value
        for key, value in definition.items()
        if not compare.under(key, _MAY_DIFFER + _TARGETS) or key.endswith(".length")
    }
    if difference := _first_difference(own, world):
        cure = "Give every process all of the data: Lockstep splits it." if ".length" in difference else _SAME_CALL
        raise InputError(f"{difference} {cure}")


def align_task(task: nn.Module, world: World) -> None:
    """Raise unless the processes' tasks have the same weights by name, and give them rank zero's order. Collective.

    Collectives pair tensors by position, and a task that loops over a set registers them in another order in each.
    """
    if world.size == 1:
        return
    described = {
        name: "lazy" if is_lazy(each) else f"{each.dtype} {list(each.shape)}{' frozen' * _is_frozen(each)}"
        for name, each in (*task.named_parameters(remove_duplicate=False), *task.named_buffers(remove_duplicate=False))
    }
    if difference := _first_difference(described, world):
        raise InputError(f"The task's {difference} Build the same task in every process.")
    modules = dict(task.named_modules(remove_duplicate=False))
    # By `keys`, since a scripted module's registries cannot be iterated over.
    own = {name: [list(each.keys()) for each in registries(module)] for name, module in modules.items()}
    orders = world.broadcast(own)
    for name in orders.keys() & modules.keys():
        for registry, present, order in zip(registries(modules[name]), own[name], orders[name], strict=True):
            for key in order if present != order else ():
                if key in registry:
                    registry[key] = registry.pop(key)


def align_optimizers(task: nn.Module, optimizers: Mapping[str, Optimizer], world: World) -> None:
    """The same for the optimizers' groups, which ZeRO flattens in their order. Collective."""
    names = {parameter: name for name, parameter in task.named_parameters()}
    position = {parameter: index for index, parameter in enumerate(names)}
    groups = {
        f"{key}.{index}": group for key, each in optimizers.items() for index, group in enumerate(each.param_groups)
    }
    own = {
        f"group of {names[each]} in {key.rpartition('.')[0]}": key for key in groups for each in groups[key]["params"]
    }
    if difference := _first_difference(own, world):
        raise InputError(f"The {difference} {_SAME_CALL}")
    if _first_difference({key: [names[each] for each in group["params"]] for key, group in groups.items()}, world):
        for group in groups.values():
            order = sorted(range(len(group["params"])), key=lambda index: position[group["params"][index]])
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][index] for index in order]


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _first_difference(own: Mapping[str, Any], world: World) -> str | None:
    """A sentence about the first key whose value on some process is not rank zero's. Collective."""
    if world.size == 1:
        return None
    texts = {key: str(value) for key, value in own.items()}
    digests = world.gather(hashlib.sha256(repr(sorted(texts.items())).encode()).digest())
    rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if rank is None:
        return None
    first, other = world.broadcast(texts), world.broadcast(texts, rank)
    key = next(key for key in first | other if first.get(key) != other.get(key))
    return f"{key} is {first.get(key, 'absent')} on rank 0, and {other.get(key, 'absent')} on rank {rank}."
