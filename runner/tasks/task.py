"""What a task is: its base class, and the one place where its optional members are looked up."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from runner.runtime.attributes import Attributes
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name

IGNORED = -100  # the label that torch's losses leave out
RENAME_GLOBAL_LOSS = "If global_loss is only a helper of the task's own code, rename it."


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
    sample, and this gets them joined over the global batch, in its order. Lockstep calls it, and `forward` must not."""
    predict_batch: Callable[[Any], Any]
    """`predict_batch(batch)`: a dict of tensors or lists with a row for each sample, for `lockstep predict`."""
    metrics: Mapping[str, Any] | nn.ModuleDict
    """torchmetrics by name. In validation, `forward` returns a tuple of a metric's arguments under that name."""
    model: nn.Module
    """The part that `lockstep export` writes. Default: the whole task."""
    export: Callable[[Path], object]
    """`export(folder)`: writes the trained model in `lockstep export`'s place."""
    parallelize: Callable[[Any], object]
    """`parallelize(mesh)`: splits the model under `train.parallel`, over `mesh["tensor"]` and the others."""
    save_frozen: bool = True
    """Whether checkpoints hold frozen parameters, or leave them to be built again."""


@dataclass(frozen=True)
class TaskMembers:
    """The optional members that `Task` describes, as one task has them. Those that it lacks are None."""

    weight: Callable[[Any], Any] | None
    states_denominator: bool  # whether `weight` is known to be what the loss divides by
    annotate_on_host: Callable[[Any], Any] | None  # `CausalLM`'s: adds to a micro-batch before it goes to the device
    update: Callable[[Any], object] | None
    global_loss: Callable[[dict[str, Tensor]], Any] | None
    predict_batch: Callable[[Any], Any] | None
    metrics: dict[str, Any]  # only the torchmetrics
    model: nn.Module
    export: Callable[[Path], object] | None
    parallelize: Callable[[Any], object] | None
    save_frozen: bool
    optimizes_manually: bool  # a `Lightning` task's `forward` may make the backward passes and the steps itself


def members_of(task: nn.Module) -> TaskMembers:
    """Look up a task's optional members. A parameter or a layer that has one of their names does not count."""
    weight = getattr(task, "weight", None)
    if not callable(weight) or isinstance(weight, nn.Module):
        weight = None

    annotate_on_host: Any = None
    if hasattr(type(task), "annotate_on_host"):
        annotate_on_host = task.annotate_on_host

    update = _method(task, "update")
    if update is not None and update.__func__ is nn.ModuleDict.update:
        update = None

    model = getattr(task, "model", None)
    if not isinstance(model, nn.Module):
        model = task

    export = getattr(task, "export", None)
    if not callable(export):
        export = None

    return TaskMembers(
        weight=weight,
        states_denominator=weight is not None and getattr(task, "knows_denominator", True),
        annotate_on_host=annotate_on_host,
        update=update,
        global_loss=_global_loss(task),
        predict_batch=_method(task, "predict_batch"),
        metrics=_torchmetrics(task),
        model=model,
        export=export,
        parallelize=_method(task, "parallelize"),
        save_frozen=getattr(task, "save_frozen", True),
        optimizes_manually=getattr(task, "optimizes_manually", False) is True,
    )


def _method(task: nn.Module, name: str) -> MethodType | None:
    """Return the task's member of that name if it is a method."""
    member = getattr(task, name, None)
    return member if inspect.ismethod(member) else None


def _global_loss(task: nn.Module) -> MethodType | None:
    """Return the task's `global_loss` if it is a method that takes one argument."""
    method = _method(task, "global_loss")
    if method is None or len(inspect.signature(method).parameters) != 1:
        return None
    return method


def _torchmetrics(task: nn.Module) -> dict[str, Any]:
    """Return the torchmetrics among the task's `metrics`, by name."""
    metrics = getattr(task, "metrics", None)
    if not isinstance(metrics, Mapping | nn.ModuleDict):
        return {}
    return {name: metric for name, metric in metrics.items() if is_torchmetric(metric)}


@contextmanager
def forbid_global_loss_calls(task: nn.Module) -> Iterator[None]:
    """Raise if the task's own code calls its `global_loss` within this context. Put it around calls of `forward`.

    Such a `forward` returns a finished loss, and Lockstep would apply `global_loss` to it a second time.
    """
    method = _global_loss(task)
    if method is None:
        yield
        return

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            "The task's forward calls its global_loss. Lockstep calls a method of that name itself, with the outputs "
            f"of the whole batch. {RENAME_GLOBAL_LOSS}"
        )

    patched: Any = task
    patched.global_loss = refuse
    try:
        yield
    finally:
        del patched.global_loss
        if _global_loss(task) != method:  # it was an attribute of the object, and not of its class
            patched.global_loss = method


_calls_without_backward: list[None] = []  # an entry for each `with` block that is open


@contextmanager
def without_backward() -> Iterator[None]:
    """Turn gradients off for a part of a forward call, such as a teacher's, and tell `perf/mfu` of that."""
    _calls_without_backward.append(None)
    try:
        with torch.no_grad():
            yield
    finally:
        _calls_without_backward.pop()


def has_backward() -> bool:
    """Return whether the caller is outside `without_backward`."""
    return not _calls_without_backward


def metric_modules(task: nn.Module) -> list[nn.Module]:
    """Return the metrics whose tensors may not follow the task's weights and buffers to a device.

    A module in a plain dict is no part of the task, and a torchmetric's state is neither weight nor buffer.
    """
    found = []
    metrics = getattr(task, "metrics", None)
    if isinstance(metrics, Mapping):
        found += [metric for metric in metrics.values() if isinstance(metric, nn.Module)]
    found += [module for module in task.modules() if is_torchmetric(module)]
    return found


def modules_of(task: nn.Module) -> dict[str, nn.Module]:
    """Return the task and its modules, by the names that they have without `torch.compile`."""
    return {plain_name(f"{name}.").removesuffix("."): module for name, module in task.named_modules()}


def plain_attributes(task: nn.Module) -> Attributes:
    """Return what the task's modules keep outside its `state_dict`. A torchmetric's state is each process's own."""
    return Attributes(lambda: {name: module for name, module in modules_of(task).items() if not is_torchmetric(module)})


def event_methods(task: nn.Module, events: Iterable[str]) -> dict[str, Callable[[Any], object]]:
    """Return the task's methods that are named after one of `events`."""
    methods = {}
    for event in events:
        member = getattr(task, event, None)
        if callable(member):
            methods[event] = member
    return methods


def is_torchmetric(metric: Any) -> bool:
    """Return whether a metric keeps state over a whole set, as torchmetrics' do, and is not a mean over samples."""
    methods = ["update", "compute", "reset"]
    if not isinstance(metric, nn.ModuleDict):  # a MetricCollection leaves the syncing to its members
        methods.append("sync")
    # The class is asked, since a model's own __getattr__ may raise anything.
    return all(hasattr(type(metric), method) for method in methods)
