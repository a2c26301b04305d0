"""`_target_`: finding the code that a config names, checking its arguments, and calling it."""

import functools
import importlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.config.document import KeyPath, Problems, Thousands, Word, dotted, unquoted
from runner.config.problems import FOREIGN_KEYS
from runner.config.references import Unavailable
from runner.config.schema import HELD_OUT, Config
from runner.runtime import console, environment
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import is_secret_name


@contextmanager
def in_project(config: Config) -> Iterator[None]:
    """Work in the folder, and import from the folders, that the config was written for.

    In a job with a snapshot, imports come from the copies of those folders. The working folder stays the real one.
    """
    real = {frozen(path): path for path in sys.path}  # PYTHONPATH or an editable install may name the project too
    sys.path[:] = map(frozen, sys.path)
    added = [path for path in map(frozen, config.import_paths) if path not in sys.path]
    sys.path[:0] = added
    finders = [_SnapshotFinder()] if environment.frozen_folders() else []
    sys.meta_path[:0] = finders
    importlib.invalidate_caches()
    try:
        with chdir(config.work_dir) if config.work_dir and Path(config.work_dir).is_dir() else nullcontext():
            yield
    finally:
        sys.path[:] = [real.get(path, path) for path in sys.path if path not in added]
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in finders]


def frozen(path: str) -> str:
    """The copy of a file or folder in the job's snapshot, or `path` itself if it has none."""
    for folder, copy in environment.frozen_folders().items():
        for spelling in (Path(os.path.normpath(path)), Path(path).resolve()):
            if spelling.is_relative_to(folder):
                found = Path(copy).resolve() / spelling.relative_to(folder)
                if found.exists() and found == found.resolve():  # a link leads back to the real project
                    return str(found)
    return path


class _SnapshotFinder:
    """Redirects what is found in the real project after all: by an editable install's hook, or a new sys.path entry."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:  # a submodule follows its package
            return None
        others = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.has_location and spec.origin and (copy := frozen(spec.origin)) != spec.origin:
            return spec_from_file_location(name, copy)
        folders = list(spec.submodule_search_locations or ()) if spec else []
        if spec and (copies := list(map(frozen, folders))) != folders:  # a namespace package
            spec.submodule_search_locations = copies
        return spec


def locate(name: Any) -> Callable[..., Any]:
    """The callable at an import path. An error inside the module that it imports is left as it is."""
    if isinstance(name, Unavailable):
        raise InputError(name)
    parts = name.replace(":", ".").split(".") if isinstance(name, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"{name!r} is not an import path. Write module.name, as in torch.nn.Linear.")
    found: Any = None
    for index, part in enumerate(parts):
        path = ".".join(parts[: index + 1])
        if index and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{path}.".startswith(f"{error.name}."):
                raise
            if not index:
                raise InputError(
                    f"cannot import {name}: there is no module {part}. "
                    "Install it, or put it beside the config or in the working folder."
                ) from None
            public = [each for each in dir(found) if not each.startswith("_")]
            raise InputError(
                f"cannot import {name}: {'.'.join(parts[:index])} has no {part}. {suggest(part, public)}"
            ) from None
    if not callable(found):
        raise InputError(f"{name} cannot be called. Name a class or a function.")
    return found  # type: ignore[no-any-return]


def build(node: Any) -> Any:
    """The node with every `_target_` in it called, innermost first."""
    if isinstance(node, list):
        return [build(item) for item in node]
    if isinstance(node, Unavailable):
        raise InputError(node)
    if isinstance(node, Word):
        return node.meaning
    if isinstance(node, Thousands):
        return float(node)
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {key: build(item) for key, item in node.items()}
    function = locate(node["_target_"])
    arguments = build_arguments(function, arguments_of(node))
    positional = [_build_as(value, kinds) for value, kinds in _positional(function, node)]
    if _is_partial(node):
        return functools.partial(function, *positional, **arguments)
    return function(*positional, **arguments)


def build_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Build keyword arguments for `function`, each as the type that its parameter calls for."""
    parameters = signature_of(function) or {}
    built = {}
    for key, value in arguments.items():
        parameter = parameters.get(key)
        is_optional = parameter is None or parameter.default is not parameter.empty
        if isinstance(value, Unavailable) and is_secret_name(str(key)) and is_optional:
            console.warn(f"{value} For now it is left out.")  # a secret opens a door, and changes no result
        else:
            built[key] = _build_as(value, _kinds(parameter) if parameter else set())
    return built


def _positional(function: Callable[..., Any], node: dict[str, Any]) -> list[tuple[Any, set[str]]]:
    """Return each of a node's `_args_`, with the types that its parameter takes."""
    parameters = (signature_of(function) or {}).values()
    kinds = [_kinds(parameter) for parameter in parameters if parameter.kind in _BY_POSITION]
    return list(zip(node.get("_args_") or [], itertools.chain(kinds, itertools.repeat(set())), strict=False))


def _is_partial(node: dict[str, Any]) -> bool:
    return bool(_build_as(node.get("_partial_"), {"bool"}))


def _build_as(value: Any, kinds: set[str]) -> Any:
    """Build an argument, reading `no`, `'false'`, `None`, `1e4` and `'0.1'` as the types of its parameter call for."""
    if "bool" in kinds and type(value) is str and _is_flag(value, kinds):
        return build(unquoted(value.strip()))
    if "str" in kinds and "bool" not in kinds:
        if isinstance(value, Word):
            is_null = value.meaning is None and kinds & {"None", "NoneType", "Optional"}
            return None if is_null else str(value)
        if isinstance(value, list):
            return [str(item) if isinstance(item, Word) else build(item) for item in value]
    if isinstance(value, list) and kinds & {"int", "float", "bool"} and not kinds & {"str", "Any"}:
        return [_build_as(item, kinds) for item in value]
    value = _as_number(value, kinds)
    if isinstance(value, float) and value.is_integer() and "int" in kinds and "float" not in kinds:
        return int(value)
    return build(value)


def _is_flag(text: str, kinds: set[str]) -> bool:
    """Return whether a text spells a flag's value. Where text is taken too, only true and false do."""
    value = unquoted(text.strip())
    if "str" in kinds:
        return isinstance(value, bool)
    return isinstance(value, Word | None) or (value in (0, 1) and not isinstance(value, float))


def _as_number(value: Any, kinds: set[str]) -> Any:
    wants_number = kinds & {"int", "float"} and "str" not in kinds
    if not wants_number or type(value) is not str:
        return value
    text = value.strip()
    if "float" in kinds and text.lower().lstrip("+-") in (
        "inf",
        "infinity",
        "nan",
    ):  # as Python and its JSON write them
        return float(text)
    number = unquoted(text)
    return number if isinstance(number, int | float) else value


def _misreading(value: Any, kinds: set[str]) -> str | None:
    """Return what to write instead of a value that its parameter would take for something else."""
    if isinstance(number := _as_number(value, kinds), Thousands) and "int" in kinds and "float" not in kinds:
        return number.advice
    is_only_flag = "bool" in kinds and kinds <= {"bool", "class", "None", "NoneType", "typing", "Optional"}
    if is_only_flag and type(value) is str and not _is_flag(value, kinds):
        return "write true or false, since any text counts as true"
    return None


def arguments_of(node: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments in a `_target_`'s section."""
    return {key: value for key, value in node.items() if key not in ("_target_", "_args_", "_partial_")}


def signature_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """A function's parameters, where Python knows them."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # written in C
        return None


def _kinds(parameter: inspect.Parameter) -> set[str]:
    """Which plain types a parameter takes, going by its annotation, else its default."""
    if parameter.annotation is parameter.empty:
        items = parameter.default if isinstance(parameter.default, tuple | list) else [parameter.default]
        return {"unannotated", *(type(item).__name__ for item in items)}
    words = "".join(char if char.isalnum() else " " for char in str(parameter.annotation)).split()
    return {"str" if word == "Literal" else word for word in words}


_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def check_targets(node: Any, path: KeyPath) -> Problems:
    """What is wrong with the `_target_`s in a node, found without calling any."""
    if isinstance(node, dict) and "_target_" in node:
        try:
            function = locate(node["_target_"])
        except InputError as error:
            yield (*path, "_target_"), str(error)
        else:
            if not isinstance(node.get("_args_") or [], list):
                yield (*path, "_args_"), f"{dotted((*path, '_args_'))} is a list. Put it in brackets."
                return
            positional = _positional(function, node)
            for index, (value, kinds) in enumerate(positional):
                yield from _check_value(value, kinds, (*path, "_args_", index))
            yield from _check_value(node.get("_partial_"), {"bool"}, (*path, "_partial_"))
            yield from check_arguments(function, arguments_of(node), path, len(positional), not _is_partial(node))
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from check_targets(item, (*path, key))


def _check_value(value: Any, kinds: set[str], path: KeyPath) -> Problems:
    if advice := _misreading(value, kinds):
        yield path, f"for {dotted(path)}, {advice}."


def check_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], path: KeyPath, supplied: int = 0, whole: bool = True
) -> Problems:
    """Check a call in which the first `supplied` arguments come by position."""
    parameters = signature_of(function)
    if parameters is None:
        return
    name = getattr(function, "__name__", repr(function))
    named = [each for each in list(parameters.values())[supplied:] if each.kind in _BY_NAME]
    names = [each.name for each in named]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    unknown = [key for key in arguments if key not in names and not (takes_any and isinstance(key, str))]
    for key in unknown:
        advice = FOREIGN_KEYS.get(key) or suggest(str(key), names)
        if path in HELD_OUT and isinstance(arguments[key], dict):
            advice += f" If it is a set's name, add {dotted(path)}._target_: null beside it, so that nothing is merged."
        yield (*path, key), f"{name} takes no argument {key}. {advice}"
    for each in named:
        yield from _check_value(arguments.get(each.name), _kinds(each), (*path, each.name))
        if whole and not unknown and each.default is each.empty and each.name not in arguments:
            yield path, f"{name} needs the argument {each.name}. Add {dotted((*path, each.name))}."
