"""A config's `_target_`s: find the code that they name, check their arguments, and call them."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.config.document import KeyPath, Problems, dotted
from runner.config.literals import Thousands, Word, unquoted
from runner.config.problems import FOREIGN_KEYS
from runner.config.references import Unavailable
from runner.config.schema import HELD_OUT, Config
from runner.runtime import console, environment
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import is_secret_name

_SPECIAL_KEYS = ("_target_", "_args_", "_partial_")
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

# The words in a parameter's annotation, such as {"int", "None"}. They decide what an ambiguous value means.
TypeNames = set[str]
_NONE_NAMES = {"None", "NoneType", "Optional"}
# An annotation with no other words than these takes only a flag, as `<class 'bool'>` and `typing.Optional[bool]` do.
_FLAG_NAMES = {"bool", "class", "typing", *_NONE_NAMES}


# Finding the code.


@contextmanager
def in_project(config: Config) -> Iterator[None]:
    """Work in the config's `work_dir`, and import from its `import_paths`, within a `with` block.

    In a job with a snapshot, imports come from the copies of those folders. The working folder stays the real one.
    """
    # PYTHONPATH or an editable install may name the project too, so the entries that are there are redirected as well.
    originals = {_in_snapshot(path): path for path in sys.path}
    sys.path[:] = [_in_snapshot(path) for path in sys.path]
    import_paths = [_in_snapshot(path) for path in config.import_paths]
    added = [path for path in import_paths if path not in sys.path]
    sys.path[:0] = added
    finder = _SnapshotFinder()
    if environment.frozen_folders():
        sys.meta_path.insert(0, finder)
    importlib.invalidate_caches()
    try:
        if config.work_dir and Path(config.work_dir).is_dir():
            with chdir(config.work_dir):
                yield
        else:
            yield
    finally:
        sys.path[:] = [originals.get(path, path) for path in sys.path if path not in added]
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


def _in_snapshot(path: str) -> str:
    """Return the copy of a file or folder in the job's snapshot, or `path` itself if it has no copy."""
    for folder, folder_copy in environment.frozen_folders().items():
        for spelling in (Path(os.path.normpath(path)), Path(path).resolve()):
            if not spelling.is_relative_to(folder):
                continue
            copy = Path(folder_copy).resolve() / spelling.relative_to(folder)
            if copy.exists() and copy == copy.resolve():  # a link would lead back to the real project
                return str(copy)
    return path


class _SnapshotFinder:
    """An import hook that redirects a module from the real project to the job's snapshot.

    Despite `sys.path`, a module may be found in the real project: by an editable install's hook, or through an entry
    that was added later.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:  # a submodule follows its package
            return None
        spec = self._find_with_later_finders(name, target)
        if spec is None:
            return None
        if spec.has_location and spec.origin:
            copy = _in_snapshot(spec.origin)
            if copy != spec.origin:
                return spec_from_file_location(name, copy)

        # A namespace package has no file, only folders.
        folders = list(spec.submodule_search_locations or ())
        copies = [_in_snapshot(folder) for folder in folders]
        if copies != folders:
            spec.submodule_search_locations = copies
        return spec

    def _find_with_later_finders(self, name: str, target: ModuleType | None) -> ModuleSpec | None:
        position = sys.meta_path.index(self)
        for finder in sys.meta_path[position + 1 :]:
            if hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, None, target)
                if spec is not None:
                    return spec
        return None


def locate(name: Any) -> Callable[..., Any]:
    """Return the class or function at an import path. An error within the imported module is raised unchanged."""
    if isinstance(name, Unavailable):
        raise InputError(name)
    parts = name.replace(":", ".").split(".") if isinstance(name, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"{name!r} is not an import path. Write module.name, as in torch.nn.Linear.")

    path = parts[0]
    found: Any = _import_if_there(path)
    if found is None:
        raise InputError(
            f"cannot import {name}: there is no module {path}. "
            "Install it, or put it beside the config or in the working folder."
        )
    for part in parts[1:]:
        if hasattr(found, part):
            found = getattr(found, part)
        else:
            submodule = _import_if_there(f"{path}.{part}")
            if submodule is None:
                public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
                raise InputError(f"cannot import {name}: {path} has no {part}. {suggest(part, public)}")
            found = submodule
        path = f"{path}.{part}"

    if not callable(found):
        raise InputError(f"{name} cannot be called. Name a class or a function.")
    return found  # type: ignore[no-any-return]


def _import_if_there(path: str) -> ModuleType | None:
    """Import a module, or return None if there is no such module. If one of its own imports fails, that is raised."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        is_this_module_or_its_package = error.name is not None and f"{path}.".startswith(f"{error.name}.")
        if is_this_module_or_its_package:
            return None
        raise


# Calling it.


def build(node: Any) -> Any:
    """Return a part of a config with every `_target_` in it called, innermost first."""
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
    keywords = build_arguments(function, arguments_of(node))
    positional = [_build_as(value, types) for value, types in _positional_arguments(function, node)]
    if _is_partial(node):
        return functools.partial(function, *positional, **keywords)
    return function(*positional, **keywords)


def build_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Build keyword arguments for `function`, each as the type that its parameter calls for."""
    parameters = signature_of(function) or {}
    built = {}
    for key, value in arguments.items():
        parameter = parameters.get(key)
        is_optional = parameter is None or parameter.default is not parameter.empty
        if isinstance(value, Unavailable) and is_secret_name(str(key)) and is_optional:
            # A secret only gives access to something, and changes no result. So try without it.
            console.warn(f"{value} For now it is left out.")
            continue
        types = _type_names(parameter) if parameter else set()
        built[key] = _build_as(value, types)
    return built


def arguments_of(node: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments in a `_target_`'s section."""
    return {key: value for key, value in node.items() if key not in _SPECIAL_KEYS}


def signature_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """Return a function's parameters by name, or None if Python does not know them."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # it is written in C
        return None


def _positional_arguments(function: Callable[..., Any], node: dict[str, Any]) -> list[tuple[Any, TypeNames]]:
    """Return each of a node's `_args_`, with the types that its parameter takes."""
    parameters = signature_of(function) or {}
    by_position = [parameter for parameter in parameters.values() if parameter.kind in _BY_POSITION]
    arguments = []
    for index, value in enumerate(node.get("_args_") or []):
        types = _type_names(by_position[index]) if index < len(by_position) else set()
        arguments.append((value, types))
    return arguments


def _is_partial(node: dict[str, Any]) -> bool:
    return bool(_build_as(node.get("_partial_"), {"bool"}))


def _type_names(parameter: inspect.Parameter) -> TypeNames:
    """Return the names of the types that a parameter takes, going by its annotation, or else by its default."""
    if parameter.annotation is parameter.empty:
        default = parameter.default
        examples = default if isinstance(default, tuple | list) else [default]
        # The extra name says that it may take other types too.
        return {"unannotated", *(type(example).__name__ for example in examples)}
    names = set(re.findall(r"[^\W_]+", str(parameter.annotation)))
    if "Literal" in names:
        names.remove("Literal")
        names.add("str")
    return names


def _build_as(value: Any, types: TypeNames) -> Any:
    """Build an argument. Read `no`, `'false'`, `None`, `1e4` and `'0.1'` as its parameter's types call for."""
    if "bool" in types and type(value) is str and _spells_flag(value, types):
        return build(unquoted(value.strip()))

    wants_text = "str" in types and "bool" not in types
    if wants_text and isinstance(value, Word):
        if value.meaning is None and types & _NONE_NAMES:
            return None
        return str(value)
    if isinstance(value, list):
        if wants_text:
            return [str(item) if isinstance(item, Word) else build(item) for item in value]
        if types & {"int", "float", "bool"} and not types & {"str", "Any"}:
            return [_build_as(item, types) for item in value]

    value = _as_number(value, types)
    if isinstance(value, float) and value.is_integer() and _wants_whole_number(types):
        return int(value)
    return build(value)


def _wants_whole_number(types: TypeNames) -> bool:
    return "int" in types and "float" not in types


def _spells_flag(text: str, types: TypeNames) -> bool:
    """Return whether a text spells a flag's value. For a parameter that takes text too, only true and false do."""
    value = unquoted(text.strip())
    if "str" in types:
        return isinstance(value, bool)
    if isinstance(value, Word | None):
        return True
    return isinstance(value, int) and value in (0, 1)


def _as_number(value: Any, types: TypeNames) -> Any:
    """Return the number that a text spells, if the parameter takes numbers and no text. Else return the value."""
    wants_number = types & {"int", "float"} and "str" not in types
    if not wants_number or type(value) is not str:
        return value
    text = value.strip()
    is_not_finite = text.lower().lstrip("+-") in ("inf", "infinity", "nan")  # as Python and its JSON write them
    if is_not_finite and "float" in types:
        return float(text)
    number = unquoted(text)
    return number if isinstance(number, int | float) else value


# Checking the arguments.


def check_targets(node: Any, path: KeyPath) -> Problems:
    """Yield what is wrong with the `_target_`s in the part of a config at `path`. None of them is called."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from check_targets(item, (*path, index))
    if not isinstance(node, dict):
        return

    if "_target_" in node:
        try:
            function = locate(node["_target_"])
        except InputError as error:
            yield (*path, "_target_"), str(error)
        else:
            if not isinstance(node.get("_args_") or [], list):
                args_path = (*path, "_args_")
                yield args_path, f"{dotted(args_path)} is a list. Put it in brackets."
                return
            yield from _check_call(function, node, path)
    for key, item in node.items():
        yield from check_targets(item, (*path, key))


def _check_call(function: Callable[..., Any], node: dict[str, Any], path: KeyPath) -> Problems:
    positional = _positional_arguments(function, node)
    for index, (value, types) in enumerate(positional):
        yield from _check_value(value, types, (*path, "_args_", index))
    yield from _check_value(node.get("_partial_"), {"bool"}, (*path, "_partial_"))
    yield from check_arguments(
        function, arguments_of(node), path, supplied=len(positional), whole=not _is_partial(node)
    )


def check_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], path: KeyPath, supplied: int = 0, whole: bool = True
) -> Problems:
    """Yield what is wrong with the keyword arguments of a call.

    Args:
        function: What is to be called.
        arguments: The keyword arguments, as the config has them.
        path: The key of the section that holds them.
        supplied: How many arguments come before them, by position.
        whole: Whether no more arguments will be added, so that a missing one is a mistake.
    """
    signature = signature_of(function)
    if signature is None:
        return
    function_name = getattr(function, "__name__", repr(function))
    parameters = list(signature.values())
    by_name = {parameter.name: parameter for parameter in parameters[supplied:] if parameter.kind in _BY_NAME}
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    has_unknown = False
    for key, value in arguments.items():
        if key in by_name or (takes_any_name and isinstance(key, str)):
            continue
        has_unknown = True
        advice = FOREIGN_KEYS.get(key) or suggest(str(key), by_name)
        if path in HELD_OUT and isinstance(value, dict):
            advice += f" If it is a set's name, add {dotted(path)}._target_: null beside it, so that nothing is merged."
        yield (*path, key), f"{function_name} takes no argument {key}. {advice}"

    for name, parameter in by_name.items():
        argument_path = (*path, name)
        yield from _check_value(arguments.get(name), _type_names(parameter), argument_path)
        is_missing = parameter.default is parameter.empty and name not in arguments
        if is_missing and whole and not has_unknown:  # an unknown argument may be this one, misspelled
            yield path, f"{function_name} needs the argument {name}. Add {dotted(argument_path)}."


def _check_value(value: Any, types: TypeNames, path: KeyPath) -> Problems:
    """Yield a problem if a parameter would take a value for something other than what its author meant."""
    number = _as_number(value, types)
    takes_only_flag = "bool" in types and types <= _FLAG_NAMES
    if isinstance(number, Thousands) and _wants_whole_number(types):
        yield path, f"for {dotted(path)}, {number.advice}."
    elif takes_only_flag and type(value) is str and not _spells_flag(value, types):
        yield path, f"for {dotted(path)}, write true or false, since any text counts as true."
