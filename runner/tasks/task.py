"""What a task is: its base class, and the one place where its optional members are looked up."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

IGNORED = -100  # the label that torch's losses leave out


class Task(nn.Module):
    """A model and its loss. A plain `nn.Module` with the same members works too.

    `forward(batch)` gets one micro-batch. It returns a scalar loss, a tuple that starts with it, or a dict with it
    under "loss" and other scalars to log. Each is a mean over the micro-batch. `self.training` tells training from
    validation.

    The members below are optional. A method that is named after an `Event` is called as a `Callback`'s is.
    """

    # Declared and not defined, since a subclass may use any of these names for a parameter or a layer.
    weight: Callable[[Any], float | Tensor]
    """`weight(batch)`: what the loss is a mean over, such as a token count. Default: the samples. It runs on a CPU."""
    update: Callable[[Any], object]
    """`update(step)`: makes the whole update in Lockstep's place, with calls of `Step.minimize`."""
    global_loss: Callable[[dict[str, Tensor]], Any]
    """`global_loss(outputs)`: the loss of a whole batch. `forward` then returns a dict of tensors with a row for each
    sample, and this gets them joined over the global batch, in its order."""
    predict_batch: Callable[[Any], Any]
    """`predict_batch(batch)`: a dict of tensors or lists with a row for each sample, for `lockstep predict`."""
    metrics: Mapping[str, Any] | nn.ModuleDict
    """torchmetrics by name. In validation, `forward` returns a tuple of a metric's arguments under that name."""
    model: nn.Module
    """The part that `lockstep export` writes. Default: the whole task."""
    export: Callable[[Path], object]
    """`export(folder)`: writes the trained model in `lockstep export`'s place."""
    save_frozen: bool = True
    """Whether checkpoints hold frozen parameters, or leave them to be built again."""


@dataclass(frozen=True)
class TaskMembers:
    """What a task has of the optional members that `Task` describes."""

    weight: Callable[[Any], Any] | None
    annotate_on_host: Callable[[Any], Any] | None  # `CausalLM`'s: adds to a micro-batch before it goes to the device
    update: Callable[[Any], object] | None
    global_loss: Callable[[dict[str, Tensor]], Any] | None
    predict_batch: Callable[[Any], Any] | None
    metrics: dict[str, Any]  # only the torchmetrics
    model: nn.Module
    export: Callable[[Path], object] | None
    save_frozen: bool


def members_of(task: nn.Module) -> TaskMembers:
    """Look up a task's optional members. A parameter or a layer that has one of their names is not one."""
    weight, update, metrics, model, export = (
        getattr(task, name, None) for name in ("weight", "update", "metrics", "model", "export")
    )
    named_metrics = metrics.items() if isinstance(metrics, Mapping | nn.ModuleDict) else ()
    return TaskMembers(
        weight=weight if callable(weight) and not isinstance(weight, nn.Module) else None,
        annotate_on_host=task.annotate_on_host if hasattr(type(task), "annotate_on_host") else None,  # type: ignore[arg-type]
        update=update if inspect.ismethod(update) and update.__func__ is not nn.ModuleDict.update else None,
        global_loss=_global_loss(task),
        predict_batch=method if inspect.ismethod(method := getattr(task, "predict_batch", None)) else None,
        metrics={name: metric for name, metric in named_metrics if is_torchmetric(metric)},
        model=model if isinstance(model, nn.Module) else task,
        export=export if callable(export) else None,
        save_frozen=getattr(task, "save_frozen", True),
    )


def _global_loss(task: nn.Module) -> Callable[[dict[str, Tensor]], Any] | None:
    """A helper of that name, which the task's own step calls, is not one."""
    method = getattr(task, "global_loss", None)
    if not inspect.ismethod(method) or len(inspect.signature(method).parameters) != 1:
        return None
    return None if "global_loss" in _names_reached(type(task), {"forward", "update"}) else method


def _names_reached(kind: type, names: set[str]) -> set[str]:
    """These names, and all that the class's methods of these names mention, directly or through its other methods."""
    members = [vars(base).get(name) for base in kind.__mro__ if base is not nn.Module for name in names]
    bare = map(inspect.unwrap, filter(inspect.isfunction, members))
    codes = [each.__code__ for each in bare if inspect.isfunction(each)]
    for code in codes:  # it grows by the lambdas and comprehensions in them
        codes += filter(inspect.iscode, code.co_consts)
    found = names.union(*(code.co_names for code in codes))
    return found if found == names else _names_reached(kind, found)


def metric_modules(task: nn.Module) -> list[nn.Module]:
    """Return the metrics whose tensors may not follow the task's weights and buffers to a device.

    A module in a plain dict is no part of the task, and a torchmetric's state is neither weight nor buffer.
    """
    named = getattr(task, "metrics", None)
    in_dict = named.values() if isinstance(named, Mapping) else ()
    return [*(metric for metric in in_dict if isinstance(metric, nn.Module)), *filter(is_torchmetric, task.modules())]


def event_methods(task: nn.Module, events: Iterable[str]) -> dict[str, Callable[[Any], object]]:
    """The task's methods that are named after one of `events`."""
    return {event: method for event in events if callable(method := getattr(task, event, None))}


def is_torchmetric(metric: Any) -> bool:
    """Whether a metric keeps state over a whole set, as torchmetrics' do, and is not a mean over samples."""
    is_collection = isinstance(metric, nn.ModuleDict)  # a MetricCollection, whose members do the syncing
    methods = ("update", "compute", "reset", *["sync"] * (not is_collection))
    return all(hasattr(type(metric), method) for method in methods)  # a model's own __getattr__ may raise anything
