"""Where a config's values came from, which decides how it is written down, and how private that is."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from runner.config.document import KeyPath, Reference
from runner.config.references import escaped, expand, map_scalars, scalars

HANDOVER_VARIABLE = "LOCKSTEP_HANDOVER"


class Resolved(NamedTuple):
    """A reference, the value that it gave, and that value less its variables that have a secret's name."""

    reference: Reference
    value: Any
    public: Any

    @classmethod
    def of(cls, reference: Reference, value: Any) -> Self:
        public = expand(reference, hide_secrets=True)
        return cls(reference, value, value if public == expand(reference) else public)


@dataclass(frozen=True)
class Origin:
    """A config's files and references. They play no part in whether two configs are equal."""

    files: tuple[Path, ...] = field(default=(), compare=False)
    references: Mapping[KeyPath, Resolved] = field(default_factory=dict, compare=False)

    def joined(self, other: "Origin") -> "Origin":
        """Return the origin of a config that has taken in values from `other`."""
        return Origin((*self.files, *other.files), {**self.references, **other.references})

    def with_references(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Return a config's values, with its reference in the place of each that came from the environment."""
        references = self._still_used(plain)

        def written(path: KeyPath, value: Any) -> Any:
            if path in references:
                return references[path].reference
            if not isinstance(value, str) or path[0] == "slurm":
                return value
            resolved = self.references.get(path)
            if resolved and isinstance(resolved.value, str) and value.startswith(resolved.value.rstrip("/") + "/"):
                below = value.removeprefix(resolved.value.rstrip("/"))  # as the mirror of a sweep's run is
                return Reference(resolved.reference.rstrip("/") + escaped(below))
            return escaped(value)

        return dict(map_scalars(written, plain))

    def without_secret_variables(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Return a config's values, less what came from a variable that has a secret's name."""
        references = self._still_used(plain)
        return dict(map_scalars(lambda path, value: references[path].public if path in references else value, plain))

    def _still_used(self, plain: dict[str, Any]) -> dict[KeyPath, Resolved]:
        values = dict(scalars(plain))
        return {
            path: resolved
            for path, resolved in self.references.items()
            if path in values and values[path] == resolved.value
        }


class Handover(NamedTuple):
    """What a launcher tells its processes through the environment, since the config that it writes does not.

    Attributes:
        secrets: Those that were typed in, by dotted key.
        files: For a config in a temporary file, the files that it came from.
    """

    secrets: dict[str, Any]
    files: dict[str, list[str]]

    @classmethod
    def inherited(cls) -> Self:
        return cls(*json.loads(os.environ.get(HANDOVER_VARIABLE, "[{}, {}]")))

    def variables(self) -> dict[str, str]:
        return {HANDOVER_VARIABLE: json.dumps(self)}
