"""What the objects that were handed to `fit` are, in terms that a resume can compare. No config names them."""

import functools
import inspect
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from runner.config.compare import flatten
from runner.runtime.redaction import is_secret_name, redact_text
from runner.runtime.torch_internals import plain_name
from runner.tasks import Lightning

# These say where and how fast a run goes, and not what it learns.
_LAYOUT_WORDS = ("device", "rank", "world_size", "worker", "gpu", "verbose", "pin_memory", "prefetch", "log")
_LONGEST_TEXT = 80
_MOST_ITEMS = 32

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
    for path, module in task.named_modules():
        if plain_name(path) == path and not hasattr(module, "metric_state"):  # a metric changes nothing that is learned
            values["modules"][type(module).__name__] = None
            for name, value in _arguments(module).items():
                values.setdefault(f"{type(module).__name__}.{name}", {})[value] = None
    described = {key: ", ".join(sorted(found)) for key, found in values.items()}
    if isinstance(task, Lightning):
        described |= _shown_by_name(flatten(dict(task.host.module.hparams), "hparams"))
    return described


def data_arguments(data: Any) -> dict[str, str]:
    """Return the numbers and flags that a dataset was made with, such as its fold. Its digest leaves those out."""
    if isinstance(data, Mapping):
        return {f"{name}.{key}": value for name in data for key, value in data_arguments(data[name]).items()}
    inner = getattr(data, "__dict__", {}).get("dataset")
    described = {} if inner is None else data_arguments(inner)
    if isinstance(data, DataLoader) or type(data).__module__.startswith("runner."):
        return described
    return described | {name: value for name, value in _arguments(data).items() if not value.startswith("'")}


def collate_arguments(collate: Any) -> dict[str, str]:
    """Return a collate function's name, or a collator's class and arguments."""
    return {"name": _shown(collate) or type(collate).__name__} | _arguments(collate)


def task_code(task: nn.Module, is_users_module: Callable[[str], bool]) -> dict[str, str]:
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


def _arguments(value: Any) -> dict[str, str]:
    """Return the attributes that are named after an argument of the object's constructor, as text."""
    attributes = getattr(value, "__dict__", {})
    found: dict[str, Any] = {}
    for name in _argument_names(type(value)):
        for attribute in (name, f"_{name}"):
            if attribute in attributes:
                found.setdefault(name, attributes[attribute])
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
    for name, value in values.items():
        text = _shown(value)
        is_secret = any(map(is_secret_name, name.split("."))) or (text and redact_text(text) != text)
        if text is not None and not is_secret and not _is_of_layout(name):
            shown[name] = text
    return shown


def _is_of_layout(name: str) -> bool:
    words = f"_{name.rpartition('.')[2].lower()}_"
    return any(f"_{word}_" in words or f"_{word}s_" in words for word in _LAYOUT_WORDS)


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
