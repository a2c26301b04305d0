"""A config as flat, dotted keys, in the form in which a resume compares it with the config of a checkpoint."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from runner.config.document import value_at
from runner.config.literals import unquoted
from runner.config.references import map_scalars
from runner.config.schema import Config, Effect, keys_marked
from runner.runtime.redaction import SECRET, redact

_WITH_DIGEST = re.compile(r".*\(digest ([0-9a-f]{12})\)", re.DOTALL)
_DIGEST_ROUNDS = 50_000  # so that a value which is a secret after all is slow to guess
_DEFINING_KEYS = keys_marked(Effect.LEARNED) + keys_marked(Effect.LENGTH)


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one dict with dotted keys. Lists stay whole."""
    if not isinstance(value, dict) or not value:
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        dotted_key = f"{prefix}.{key}" if prefix else str(key)
        flat.update(flatten(item, dotted_key))
    return flat


def shareable(config: Config) -> dict[str, Any]:
    """Return the recorded config for a tracker. It is flattened, and lacks the job's shell lines."""
    flat = flatten(config.recorded())
    flat.pop("slurm.setup", None)
    return flat


def shown(value: Any) -> str:
    """Return a value as a user would write it."""
    return value if isinstance(value, str) else json.dumps(value)


def under(key: str, parents: Iterable[str]) -> bool:
    """Return whether a dotted key is one of `parents`, or lies within one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def comparable(config: Config) -> dict[str, Any]:
    """Return the flattened config without its secrets.

    A value from the environment is given as its reference and a digest, such as `${LR} (digest 0123456789ab)`. So a
    change of the value is seen, although the value is not stored.
    """
    recorded = flatten(config.recorded())
    flat = flatten(redact(config.origin.without_secret_variables(config.plain())))
    for key, value in flat.items():
        if value == SECRET or key == "train.skip_steps":  # the steps to skip are compared one by one
            continue
        is_from_environment = shown(value) != shown(recorded.get(key, value))
        if is_from_environment:
            flat[key] = f"{shown(recorded[key])} (digest {_digest(key, value)})"
    return flat


def _digest(key: str, value: Any) -> str:
    """Return a digest of a value. It is the same for 1e-3 and 0.001, whether they are texts or numbers."""
    if isinstance(value, str):
        match = _WITH_DIGEST.fullmatch(value)
        if match:
            return match[1]
    text = json.dumps(map_scalars(_in_one_spelling, value))
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), _DIGEST_ROUNDS).hex()[:12]


def _in_one_spelling(path: object, value: Any) -> Any:
    if isinstance(value, str):
        value = unquoted(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def has_digest(value: Any) -> bool:
    """Return whether a value of a definition stands for one from the environment."""
    return isinstance(value, str) and _WITH_DIGEST.fullmatch(value) is not None


def definition(config: Config, facts: dict[str, Any]) -> dict[str, Any]:
    """Return what a resume compares: the keys that are set, and that change what is learned or the run's length.

    Args:
        config: The run's config.
        facts: More values under dotted keys, which are treated like the config's, such as `data.train.length`.
    """
    flat = comparable(config) | facts
    return {key: value for key, value in flat.items() if under(key, _DEFINING_KEYS) and value not in (None, {}, [])}


def normalised(stored: dict[str, Any], new: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return a stored definition in such a form that it equals the new one wherever the two mean the same.

    Checkpoints of earlier releases hold every value as it was, and a value may since have moved to the environment or
    from it. The result holds no secret.

    Args:
        stored: The definition in a checkpoint.
        new: The definition of `config`.
        config: The config of this launch.
    """
    actual_values = flatten(config.plain())
    redacted = _redact_flat(stored)
    result = {}
    for key in stored | new:
        value = redacted.get(key)
        new_value = new.get(key)
        if SECRET in (value, new_value) or stored.get(key) == new_value:
            value = new_value
        elif value is not None and (has_digest(value) or has_digest(new_value)):
            if stored[key] == actual_values.get(key) or _digest(key, value) == _digest(key, new_value):
                value = new_value
            elif not isinstance(value, int | float) and not has_digest(value):
                # It may have come from the environment, and so must not be shown.
                value = f"another value (digest {_digest(key, value)})"
        if value is not None:
            result[key] = value
    return result


def _redact_flat(flat: dict[str, Any]) -> dict[str, Any]:
    """Redact a flattened config. It is nested again for that, since a value is also judged by its neighbours."""
    tree: dict[Any, Any] = {}
    paths = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        section_names = [f"{parent}." for parent in parents]  # the dot keeps a section apart from a fact of its name
        section = tree
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
        paths[key] = (*section_names, name)
    redacted_tree = redact(tree)
    return {key: value_at(redacted_tree, path) for key, path in paths.items()}
