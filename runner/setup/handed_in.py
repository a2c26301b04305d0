"""Descriptions of the objects that were handed to `fit`. No config names them, so a resume compares these instead."""

import argparse
import dataclasses
import functools
import inspect
import json
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from runner.runtime import bundled
from runner.runtime.attributes import attributes_of
from runner.runtime.redaction import is_secret_name, redact_text
from runner.runtime.torch_internals import is_compile_wrapper
from runner.tasks import Lightning

# A setting with such a name says where and how fast a run goes, or what it is called, and not what it learns.
_OF_LAYOUT = re.compile(
    r"_*(devices?|gpus?|accelerator|strategy|world_size|local_rank|(num|n)_(gpus|nodes|proc|processes|threads|jobs)"
    r"|pin_memory|prefetch_factor|verbose|resume|log_every\w*|(run|exp|experiment|job)_(name|id)|timestamp"
    r"|(\w+_)?(workers|dir|version))"
)
_LONGEST_TEXT = 80
_MOST_ITEMS = 32  # of a list
_MOST_FIELDS = 200  # of a dict, a dataclass or a model's config
_DEEPEST = 3  # levels of fields within fields

# An object's description before its first launch in this process, by its id and the description that a launch left.
_before_training: dict[tuple[int, str], Any] = {}


@contextmanager
def as_handed_in(value: Any, describe: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield `describe(value)` as it was before any launch in this process changed the object. The block is the launch.

    Training moves counters and fills caches. Handing the same object in again is no change by the user.
    """
    at_start = describe(value)
    original = _before_training.get((id(value), json.dumps(at_start)), at_start)
    try:
        yield original
    finally:
        at_end = describe(value)
        _before_training[id(value), json.dumps(at_end)] = original


def task_arguments(task: nn.Module) -> dict[str, str]:
    """Return the classes of a task's modules, the arguments that they were made with, and Lightning's hyperparameters.

    Modules of one class share a key, such as `Dropout.p`, which lists the values that they have.
    """
    values: dict[str, set[str]] = {"modules": set()}
    seen: set[int] = set()
    for module in task.modules():
        # Neither a compiled module's wrapper nor a metric changes what is learned.
        if is_compile_wrapper(module) or hasattr(module, "metric_state"):
            continue
        class_name = type(module).__name__
        values["modules"].add(class_name)
        for name, text in _arguments(module, seen).items():
            values.setdefault(f"{class_name}.{name}", set()).add(text)

    described = {key: ", ".join(sorted(texts)) for key, texts in values.items()}
    if isinstance(task, Lightning):
        described.update(_texts_by_name({"hparams": task.host.module.hparams}))
    return described


def datasets_in(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dataset that `data` is, wraps or names, with a prefix for its arguments' names."""
    if isinstance(data, Mapping):
        for name, dataset in data.items():
            yield from datasets_in(dataset, f"{prefix}{name}.")
        return
    inner = attributes_of(data).get("dataset")
    if inner is not None:
        yield from datasets_in(inner, prefix)
    if not isinstance(data, DataLoader) and not type(data).__module__.startswith("runner."):
        yield prefix, data


def dataset_arguments(dataset: Any) -> dict[str, str]:
    """Return the numbers and flags that a dataset was made with, such as its fold. Its digest leaves those out."""
    arguments = _arguments(dataset)
    return {name: text for name, text in arguments.items() if not text.startswith("'")}  # a string is in quotes


def collate_arguments(collate: Any) -> dict[str, str]:
    """Return a collate function's name, or a collator's class and arguments."""
    name = _as_text(collate) or type(collate).__name__
    return {"name": name} | _arguments(collate)


def task_code(task: nn.Module) -> dict[str, str]:
    """Return a digest of each method of the user's own classes in a task, and of the user's functions that it holds."""
    members: dict[str, Any] = {}
    for module in task.modules():
        for base in type(module).__mro__:
            if is_users_module(base.__module__):
                for name, member in vars(base).items():
                    members[f"{base.__name__}.{name}"] = member
        for name, member in vars(module).items():
            if isinstance(member, FunctionType) and is_users_module(member.__module__):
                members[f"{type(module).__name__}.{name}"] = member

    digests = {}
    for name, member in members.items():
        if not isinstance(member, FunctionType):
            continue
        function = inspect.unwrap(member)
        if isinstance(function, FunctionType):
            digests[name] = f"{zlib.crc32(_instructions(function.__code__)):08x}"
    return digests


def _instructions(code: CodeType) -> bytes:
    """Return what a function does, without the comments and line numbers that an edit elsewhere moves."""
    parts = [code.co_code, repr(code.co_names).encode()]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            parts.append(_instructions(constant))
        elif not isinstance(constant, frozenset):  # whose order differs between processes
            parts.append(repr(constant).encode())
    return b" ".join(parts)


def _arguments(value: Any, seen: set[int] | None = None) -> dict[str, str]:
    """Return the attributes that are named after an argument of the object's constructor, as text.

    `seen` collects the ids of the objects among them, so that a config which every layer holds is described once.
    """
    attributes = attributes_of(value)
    arguments: dict[str, Any] = {}
    for name in _argument_names(type(value)):
        if name in attributes:
            argument = attributes[name]
        elif f"_{name}" in attributes:
            argument = attributes[f"_{name}"]
        else:
            continue
        if seen is not None and hasattr(argument, "__dict__") and not callable(argument):
            if id(argument) in seen:
                continue
            seen.add(id(argument))
        arguments[name] = argument
    return _texts_by_name(arguments)


def _argument_names(object_class: type) -> list[str]:
    """Return the names of the arguments that the constructors of a class and of its bases take."""
    names: list[str] = []
    for base in object_class.__mro__:
        constructor = vars(base).get("__init__")
        if isinstance(constructor, FunctionType):
            names += inspect.getargs(inspect.unwrap(constructor).__code__).args
    return names


def _texts_by_name(values: Mapping[str, Any]) -> dict[str, str]:
    """Return as text those values that say what is learned. A secret does not, and must not be recorded."""
    texts = {}
    for name, value in _flattened(values, _DEEPEST):
        text = _as_text(value)
        if text is not None and not _is_secret(name, text) and not is_of_layout(name):
            texts[name] = text
    return texts


def _is_secret(name: str, text: str) -> bool:
    """Return whether a setting is a secret, by a part of its dotted name or by the look of its value."""
    if any(is_secret_name(part) for part in name.split(".")):
        return True
    return redact_text(text) != text


def _flattened(values: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield these values by name, with the fields of a dict, a dataclass or a model's config under dotted names."""
    for name, value in values.items():
        fields = _fields_of(value)
        if fields is None:
            yield str(name), value
        elif depth and len(fields) <= _MOST_FIELDS:
            public = {f"{name}.{key}": item for key, item in fields.items() if not str(key).startswith("_")}
            yield from _flattened(public, depth - 1)


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a dict, a dataclass, a namespace or a model's config, and None for any other value."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace)
    is_model_config = type(value).__module__.startswith("transformers.") and hasattr(value, "to_diff_dict")
    if is_model_config or (is_record and not inspect.isclass(value)):
        return attributes_of(value)
    if isinstance(value, Mapping):
        return value
    return None


def _as_text(value: Any) -> str | None:
    """Return a plain value or a function as text, or None for anything that may differ between equal launches."""
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        if "/" in value or len(value) > _LONGEST_TEXT:  # a path may move
            return None
        return repr(value)
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        items = [_as_text(item) or "..." for item in value]
        return f"[{', '.join(items)}]"
    if isinstance(value, functools.partial):
        keywords = [f"{name}={text}" for name, text in _texts_by_name(value.keywords).items()]
        return f"{_as_text(value.func)}({', '.join(keywords)})"
    if isinstance(value, FunctionType):
        return _function_as_text(value)
    if inspect.isbuiltin(value) or inspect.isclass(value):
        return value.__name__
    return None


def _function_as_text(function: FunctionType) -> str:
    """Return a function's name, followed by the floats that it closes over or has as defaults."""
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    held.extend(function.__defaults__ or ())
    floats = [item for item in held if isinstance(item, float)]
    if floats:
        return f"{function.__name__}{floats!r}"
    return function.__name__


def is_of_layout(name: str) -> bool:
    """Return whether a setting of this name may differ between two launches of one run."""
    last_part = name.rpartition(".")[2]
    return bool(_OF_LAYOUT.fullmatch(last_part.lower()))


def is_users_file(file: str) -> bool:
    """Return whether a module's file is neither Lockstep's, nor an installed package's, nor Python's own."""
    if "-packages" in file or not Path(file).is_absolute():
        return False
    installed_folders = (str(bundled.PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
    return not any(file.startswith(folder + os.sep) for folder in installed_folders)


def is_users_module(name: str) -> bool:
    """Return whether an imported module is the user's own, as a script or a notebook is."""
    if name == "__main__":
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and is_users_file(file)
