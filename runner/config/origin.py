"""Where a config's values came from. That decides how the config is written down, and how private that file is."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from runner.config.document import KeyPath, is_for_shell
from runner.config.literals import Reference
from runner.config.references import escaped, expand, map_scalars, scalars

HANDOVER_VARIABLE = "LOCKSTEP_HANDOVER"


class Resolved(NamedTuple):
    """A reference that has been filled in.

    Attributes:
        reference: What the config says, such as `${DATA}/train`.
        value: The value that it gave.
        public: That value, with `SECRET` in the place of each variable that has a secret's name.
    """

    reference: Reference
    value: Any
    public: Any

    @classmethod
    def of(cls, reference: Reference, value: Any) -> Self:
        """Pair a reference with its value, and work out the public form from the environment."""
        without_secrets = expand(reference, hide_secrets=True)
        if without_secrets == expand(reference):
            return cls(reference, value, public=value)
        return cls(reference, value, public=without_secrets)


@dataclass(frozen=True)
class Origin:
    """The files and the references that a config came from. They play no part in whether two configs are equal."""

    files: tuple[Path, ...] = field(default=(), compare=False)
    references: Mapping[KeyPath, Resolved] = field(default_factory=dict, compare=False)
    links: Mapping[KeyPath, Reference] = field(default_factory=dict, compare=False)  # to other keys
    leaves_schedule_open: bool = field(default=False, compare=False)  # whether nothing was said of `schedule`
    leaves_optimizer_open: bool = field(default=False, compare=False)  # whether `optimizer` has values and no name
    leaves_precision_open: bool = field(default=False, compare=False)  # whether it is fp32 only since nobody has said

    def joined(self, other: "Origin") -> "Origin":
        """Return the origin of a config that has taken in values from `other`."""
        return replace(self, files=(*self.files, *other.files), references={**self.references, **other.references})

    def with_references(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Return a config's values, with a reference in the place of each value that came from the environment."""
        unchanged = self._unchanged_references(plain)

        def as_written(path: KeyPath, value: Any) -> Any:
            if path in unchanged:
                return unchanged[path].reference
            if not isinstance(value, str) or is_for_shell(path):
                return value
            # A path may have been extended since it was filled in, as the mirror of a sweep's run is.
            resolved = self.references.get(path)
            if resolved and isinstance(resolved.value, str):
                folder = resolved.value.rstrip("/")
                if value.startswith(f"{folder}/"):
                    return Reference(resolved.reference.rstrip("/") + escaped(value.removeprefix(folder)))
            return escaped(value)

        written = dict(map_scalars(as_written, plain))
        if self.leaves_optimizer_open and written["optimizer"].get("name") == "AdamW":  # it may be a module's own
            del written["optimizer"]["name"]
        return written

    def without_secret_variables(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Return a config's values, without what came from a variable that has a secret's name."""
        unchanged = self._unchanged_references(plain)

        def public(path: KeyPath, value: Any) -> Any:
            if path in unchanged:
                return unchanged[path].public
            return value

        return dict(map_scalars(public, plain))

    def _unchanged_references(self, plain: dict[str, Any]) -> dict[KeyPath, Resolved]:
        """Return the references whose keys still have the values that those references gave."""
        values = dict(scalars(plain))
        unchanged = {}
        for path, resolved in self.references.items():
            if path in values and values[path] == resolved.value:
                unchanged[path] = resolved
        return unchanged


class Handover(NamedTuple):
    """What a launcher tells its processes through the environment, since the config that it writes leaves it out.

    Attributes:
        secrets: The secrets that were typed into the config or the command line, by dotted key.
        files: For a config in a temporary file, the files that it came from.
    """

    secrets: dict[str, Any]
    files: dict[str, list[str]]

    @classmethod
    def inherited(cls) -> Self:
        """Return what this process's launcher handed over. It is empty if there is none."""
        secrets, files = json.loads(os.environ.get(HANDOVER_VARIABLE, "[{}, {}]"))
        return cls(secrets, files)

    def variables(self) -> dict[str, str]:
        """Return the environment variables that hand this over to a child process."""
        return {HANDOVER_VARIABLE: json.dumps(self)}

    def original_files(self, files: Iterable[Path]) -> list[Path]:
        """Return `files`, with a launcher's temporary config replaced by the files that it came from."""
        originals = []
        for file in files:
            names = self.files.get(str(file), [str(file)])
            originals += [Path(name) for name in names]
        return originals
