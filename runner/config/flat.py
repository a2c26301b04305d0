"""A config as dotted keys, for comparing it and for showing it."""

import json
import re
from typing import Any

from runner.config.schema import Config


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys. Lists stay whole."""
    if not isinstance(value, dict) or not value:
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat.update(flatten(item, f"{prefix}.{key}" if prefix else str(key)))
    return flat


def shareable(config: Config) -> dict[str, Any]:
    """The flattened config for a tracker, less the places where people keep secrets."""
    secret = re.compile(r"^slurm\.setup$|(\.|_)(token|password|secret|api_key)$")
    return {key: value for key, value in flatten(config.plain()).items() if not secret.search(key)}


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
