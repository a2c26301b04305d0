"""Whether each target in a config exists and takes its arguments, found out without calling it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from runner.config.document import KeyPath, Problems, dotted
from runner.config.foreign import FOREIGN_KEYS
from runner.config.schema import HELD_OUT
from runner.config.targets import arguments_of, locate, signature_of
from runner.errors import InputError, suggest

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def check_targets(node: Any, path: KeyPath) -> Problems:
    if isinstance(node, dict) and "_target_" in node:
        try:
            function = locate(node["_target_"])
        except InputError as error:
            yield (*path, "_target_"), str(error)
        else:
            supplied = len(node.get("_args_") or [])
            yield from check_arguments(function, arguments_of(node), path, supplied, not node.get("_partial_"))
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from check_targets(item, (*path, key))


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
        if whole and not unknown and each.default is each.empty and each.name not in arguments:
            yield path, f"{name} needs the argument {each.name}. Add {dotted((*path, each.name))}."
