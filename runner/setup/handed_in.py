"""What the objects that were handed to `fit` are, in terms that a resume can compare. No config names them."""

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
from runner.runtime.redaction import is_secret_name, redact_text
from runner.runtime.torch_internals import is_compile_wrapper
from runner.tasks import Lightning

# What has such a name says where and how fast a run goes, or what it is called, and not what it learns.
_OF_LAYOUT = re.compile(
    r"_*(devices?|gpus?|accelerator|strategy|world_size|local_rank|(num|n)_(gpus|nodes|proc|processes|threads|jobs)"
    r"|pin_memory|prefetch_factor|verbose|resume|log_every\w*|(run|exp|experiment|job)_(name|id)|timestamp"
    r"|(\w+_)?(workers|dir|version))"
)
_LONGEST_TEXT = 80
_MOST_ITEMS = 32
_MOST_FIELDS = 200
_DEEPEST = 3

# For each object that a launch in this process has changed: what it was left as, and what it had been.
_before_training: dict[tuple[int, str], Any] = {}


@contextmanager
def as_handed_in(value: Any, describe: Callable[[Any], Any]) -> Iterator[Any]:
    """Give `describe(value)`, as it was before any launch in this process changed the object.

    Training moves counters and fills caches. Handing the same object in again is no change by the user.
    """
    found = describe(value)
    original = _before_training.get((id(value), json.dumps(found)), found)
    try:
        yield original
    finally:
        _before_training[id(value), json.dumps(describe(value))] = original


def task_arguments(task: nn.Module) -> dict[str, str]:
    """Return the kinds of a task's modules, the arguments that they were made with, and Lightning's hyperparameters.

    Modules of one class share a key, such as `Dropout.p`, which lists the values that they have.
    """
    values: dict[str, dict[str, None]] = {"modules": {}}
    shared: set[int] = set()
    for module in task.modules():
        # Neither a compiled module's wrapper nor a metric changes what is learned.
        if not is_compile_wrapper(module) and not hasattr(module, "metric_state"):
            values["modules"][type(module).__name__] = None
            for name, value in _arguments(module, shared).items():
                values.setdefault(f"{type(module).__name__}.{name}", {})[value] = None
    described = {key: ", ".join(sorted(found)) for key, found in values.items()}
    if isinstance(task, Lightning):
        described |= _shown_by_name({"hparams": task.host.module.hparams})
    return described


def datasets_in(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dataset that `data` is, wraps or names, with a prefix for its arguments' names."""
    if isinstance(data, Mapping):
        for name, dataset in data.items():
            yield from datasets_in(dataset, f"{prefix}{name}.")
        return
    inner = getattr(data, "__dict__", {}).get("dataset")
    if inner is not None:
        yield from datasets_in(inner, prefix)
    if not isinstance(data, DataLoader) and not type(data).__module__.startswith("runner."):
        yield prefix, data


def dataset_arguments(dataset: Any) -> dict[str, str]:
    """Return the numbers and flags that a dataset was made with, such as its fold. Its digest leaves those out."""
    return {name: value for name, value in _arguments(dataset).items() if not value.startswith("'")}


def collate_arguments(collate: Any) -> dict[str, str]:
    """Return a collate function's name, or a collator's class and arguments."""
    return {"name": _shown(collate) or type(collate).__name__} | _arguments(collate)


def task_code(task: nn.Module) -> dict[str, str]:
    """Return a digest of each method of the user's own classes in a task, and of the user's functions that it holds."""
    functions: dict[str, Any] = {}
    for module in task.modules():
        for kind in type(module).__mro__:
            if is_users_module(kind.__module__):
                functions |= {f"{kind.__name__}.{name}": member for name, member in vars(kind).items()}
        for name, member in vars(module).items():
            if isinstance(member, FunctionType) and is_users_module(member.__module__):
                functions[f"{type(module).__name__}.{name}"] = member
    return {
        name: f"{zlib.crc32(_instructions(inspect.unwrap(function).__code__)):08x}"
        for name, function in functions.items()
        if isinstance(function, FunctionType) and isinstance(inspect.unwrap(function), FunctionType)
    }


def _instructions(code: CodeType) -> bytes:
    """Return what a function does, without the comments and line numbers that an edit elsewhere moves."""
    parts = [code.co_code, repr(code.co_names).encode()]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            parts.append(_instructions(constant))
        elif not isinstance(constant, frozenset):  # whose order differs between processes
            parts.append(repr(constant).encode())
    return b" ".join(parts)


def _arguments(value: Any, shared: set[int] | None = None) -> dict[str, str]:
    """Return the attributes that are named after an argument of the object's constructor, as text.

    `shared` collects the objects among them, so that a config which every layer holds is described once.
    """
    attributes = getattr(value, "__dict__", {})
    found: dict[str, Any] = {}
    for name in _argument_names(type(value)):
        key = name if name in attributes else f"_{name}"
        if key not in attributes:
            continue
        argument = attributes[key]
        if shared is not None and hasattr(argument, "__dict__") and not callable(argument):
            if id(argument) in shared:
                continue
            shared.add(id(argument))
        found[name] = argument
    return _shown_by_name(found)


def _argument_names(kind: type) -> list[str]:
    names: list[str] = []
    for base in kind.__mro__:
        constructor = vars(base).get("__init__")
        if isinstance(constructor, FunctionType):
            names += inspect.getargs(inspect.unwrap(constructor).__code__).args
    return names


def _shown_by_name(values: Mapping[str, Any]) -> dict[str, str]:
    """Return as text those values that say what is learned. A secret does not, and must not be recorded."""
    shown = {}
    for name, value in _flattened(values, _DEEPEST):
        text = _shown(value)
        is_secret = any(map(is_secret_name, name.split("."))) or (text and redact_text(text) != text)
        if text is not None and not is_secret and not is_of_layout(name):
            shown[name] = text
    return shown


def _flattened(values: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield these values by name, with the fields of a dict, a dataclass or a model's config under dotted names."""
    for name, value in values.items():
        is_record = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace)
        is_config = type(value).__module__.startswith("transformers.") and hasattr(value, "to_diff_dict")
        fields = getattr(value, "__dict__", {}) if is_config or (is_record and not inspect.isclass(value)) else value
        if not isinstance(fields, Mapping):
            yield str(name), value
        elif depth and len(fields) <= _MOST_FIELDS:
            public = {f"{name}.{key}": item for key, item in fields.items() if not str(key).startswith("_")}
            yield from _flattened(public, depth - 1)


def is_of_layout(name: str) -> bool:
    """Return whether a setting of this name may differ between two launches of one run."""
    return bool(_OF_LAYOUT.fullmatch(name.rpartition(".")[2].lower()))


def is_users_file(file: str) -> bool:
    """Return whether a module's file is neither Lockstep's, nor an installed package's, nor Python's own."""
    installed = str(bundled.PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")
    is_installed = "-packages" in file or file.startswith(tuple(folder + os.sep for folder in installed))
    return Path(file).is_absolute() and not is_installed


def is_users_module(name: str) -> bool:
    """Return whether an imported module is the user's own, as a script or a notebook is."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (isinstance(file, str) and is_users_file(file))


def _shown(value: Any) -> str | None:
    """Return a plain value or a function as text, or None for anything that may differ between equal launches."""
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):  # a path may move
        return None if "/" in value or len(value) > _LONGEST_TEXT else repr(value)
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return f"[{', '.join(_shown(item) or '...' for item in value)}]"
    if isinstance(value, functools.partial):
        keywords = (f"{name}={text}" for name, text in _shown_by_name(value.keywords).items())
        return f"{_shown(value.func)}({', '.join(keywords)})"
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        numbers = [item for item in (*cells, *(value.__defaults__ or ())) if isinstance(item, float)]
        return value.__name__ + (repr(numbers) if numbers else "")
    return value.__name__ if inspect.isbuiltin(value) or inspect.isclass(value) else None
