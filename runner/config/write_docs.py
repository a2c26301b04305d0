"""Generate the config's JSON Schema and its reference page from `schema.py`. `make docs` writes them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from runner.config.compare import shown, under
from runner.config.schema import Config, Effect, keys_marked

_INTRODUCTION = """# Config reference

Every key, with its default. [config.md](config.md) says how configs are written and combined.
Keys marked * change what is learned, so a resume refuses another value unless `train.allow_changes` names them.
So it does for the run's length if the schedule depends on that, and under `train.exact` for `data.micro_batch_size` and
`train.threads`.
This page and [config.schema.json](config.schema.json) are made from `runner/config/schema.py` by `make docs`.
"""


def json_schema() -> str:
    """Return the JSON Schema with which editors check a config."""
    schema = Config.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A path from this file, or a bundled name."}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def reference() -> str:
    """Return the reference page, as Markdown."""
    return "\n".join([_INTRODUCTION, *_tables("Top level", "", Config, set())])


def _tables(title: str, prefix: str, model: type[BaseModel], described: set[type[BaseModel]]) -> Iterator[str]:
    """Yield the table of a section's keys, and then those of the sections within it.

    Args:
        title: The table's heading.
        prefix: What comes before each key, such as `train.`.
        model: The section's class.
        described: The classes that have a table already. Their keys are not repeated.
    """
    inherited: set[str] = set()
    for base in described:
        if issubclass(model, base):
            inherited.update(base.model_fields)
    described.add(model)

    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    inner_sections: list[tuple[str, type[BaseModel]]] = []
    for name, field in model.model_fields.items():
        if name in inherited:
            continue
        key = prefix + (field.alias or name)
        if field.description:
            lines.append(_row(key, field))
        inner_sections.extend(_sections_in(key, field))
    yield "\n".join(lines) + "\n"

    for key, section in inner_sections:
        has_table_at_top_level = key.endswith("NAME.schedule")
        if section not in described and not has_table_at_top_level:
            yield from _tables(key, f"{key}.", section, described)


def _row(key: str, field: FieldInfo) -> str:
    label = f"`{key}`"
    if under(key, keys_marked(Effect.LEARNED)):
        label += " *"

    default = "required"
    if not field.is_required():
        default = f"`{shown(field.get_default(call_default_factory=True))}`"

    meaning = field.description
    choices = [f"`{choice}`" for choice in get_args(field.annotation) if isinstance(choice, str)]
    if choices:
        meaning = f"One of {', '.join(choices)}. {meaning}"
    return f"| {label} | {default} | {meaning} |"


def _sections_in(key: str, field: FieldInfo) -> Iterator[tuple[str, type[BaseModel]]]:
    """Yield the key and the class of the section that a field holds, directly or in a dict or list."""
    container = get_origin(field.annotation)
    if container is dict:
        key += ".NAME"
    elif container is list:
        key += ".N"
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield key, kind


if __name__ == "__main__":
    Path(sys.argv[1], "config.schema.json").write_text(json_schema())
    Path(sys.argv[1], "config-reference.md").write_text(reference())
