"""A config as dotted keys, and whether a run may continue under another one."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from runner.config.document import unquoted
from runner.config.problems import value_at
from runner.config.references import map_scalars
from runner.config.schema import Config, Effect, keys_marked
from runner.runtime.redaction import SECRET, redact

_WITH_DIGEST = re.compile(r".*\(digest ([0-9a-f]{12})\)", re.DOTALL)
_DIGEST_ROUNDS = 50_000  # so that a value which is a secret after all is slow to guess


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys. Lists stay whole."""
    if not isinstance(value, dict) or not value:
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat.update(flatten(item, f"{prefix}.{key}" if prefix else str(key)))
    return flat


def shareable(config: Config) -> dict[str, Any]:
    """The recorded config for a tracker, flattened, and less the job's shell lines."""
    return {key: value for key, value in flatten(config.recorded()).items() if key != "slurm.setup"}


def shown(value: Any) -> str:
    """A value as a user would write it."""
    return value if isinstance(value, str) else json.dumps(value)


_LEARNED, _LENGTH = keys_marked(Effect.LEARNED), keys_marked(Effect.LENGTH)


def under(key: str, parents: Iterable[str]) -> bool:
    """Whether a dotted key is one of `parents`, or lies within one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def comparable(config: Config) -> dict[str, Any]:
    """The flattened config less its secrets. A value from the environment is its reference, with a digest of it."""
    recorded = flatten(config.recorded())
    flat = flatten(redact(config.origin.without_secret_variables(config.plain())))
    for key, value in flat.items():
        # The steps to skip are compared one by one.
        if value != SECRET and shown(value) != shown(recorded[key]) and key != "train.skip_steps":
            flat[key] = f"{shown(recorded[key])} (digest {_digest(key, value)})"
    return flat


def _digest(key: str, value: Any) -> str:
    """A digest that is the same for 1e-3 and 0.001, as text or as a number."""
    if isinstance(value, str) and (match := _WITH_DIGEST.fullmatch(value)):
        return match[1]

    def in_one_spelling(path: object, item: Any) -> Any:
        item = unquoted(item) if isinstance(item, str) else item
        return int(item) if isinstance(item, float) and item.is_integer() else item

    text = json.dumps(map_scalars(in_one_spelling, value))
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), _DIGEST_ROUNDS).hex()[:12]


def definition(config: Config, facts: dict[str, Any]) -> dict[str, Any]:
    """What a resume compares: the keys that change what is learned or the length, with `facts` as more such keys."""
    flat = comparable(config) | facts
    return {key: value for key, value in flat.items() if under(key, _LEARNED + _LENGTH) and value not in (None, {}, [])}


def normalised(stored: dict[str, Any], new: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return a stored definition in the form of the `new` one, which is `config`'s. It holds no secret.

    Earlier releases stored every value as it was, and a value may since have moved to the environment or from it.
    """
    plain = flatten(config.plain())
    redacted = _redacted(stored)
    old = {}
    for key in stored | new:
        value = redacted.get(key)
        now = new.get(key)
        has_digest = any(isinstance(side, str) and _WITH_DIGEST.fullmatch(side) for side in (value, now))
        if SECRET in (value, now) or stored.get(key) == now:
            value = now
        elif has_digest and value is not None:
            if stored[key] == plain.get(key) or _digest(key, value) == _digest(key, now):
                value = now
            elif not (isinstance(value, int | float) or _WITH_DIGEST.fullmatch(str(value))):
                value = f"another value (digest {_digest(key, value)})"  # it may be the environment's
        if value is not None:
            old[key] = value
    return old


def _redacted(flat: dict[str, Any]) -> dict[str, Any]:
    """Redact a flattened config. Each value is judged among its neighbours, as in the config itself."""
    tree: dict[Any, Any] = {}
    paths = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(f"{parent}.", {})  # apart from a fact of that name
        section[last] = value
        paths[key] = (*(f"{parent}." for parent in parents), last)
    tree = redact(tree)
    return {key: value_at(tree, path) for key, path in paths.items()}
