"""The config's JSON Schema and its reference page, both made from `schema.py`. `make docs` writes them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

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
    """The JSON Schema that editors check a config with."""
    schema = Config.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A path from this file, or a bundled name."}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def reference() -> str:
    """The reference page, as Markdown."""
    return "\n".join([_INTRODUCTION, *_sections("Top level", "", Config, set())])


def _sections(title: str, prefix: str, model: type[BaseModel], seen: set[type]) -> Iterator[str]:
    inherited = {name for base in seen if issubclass(model, base) for name in base.model_fields}  # type: ignore[attr-defined]
    seen.add(model)
    rows, nested = [], []
    for name, field in model.model_fields.items():
        key = field.alias or name
        if name in inherited:
            continue
        if field.description:
            default = "required" if field.is_required() else f"`{shown(field.get_default(call_default_factory=True))}`"
            choices = [each for each in get_args(field.annotation) if isinstance(each, str)]
            listing = f"One of {', '.join(f'`{each}`' for each in choices)}. " if choices else ""
            star = " *" if under(f"{prefix}{key}", keys_marked(Effect.LEARNED)) else ""
            rows.append(f"| `{prefix}{key}`{star} | {default} | {listing}{field.description} |")
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                slot = {"dict": ".NAME", "list": ".N"}.get(getattr(field.annotation, "__name__", ""), "")
                nested.append((f"{prefix}{key}{slot}", kind))
    yield "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    for path, kind in nested:
        if kind not in seen and not (path.endswith("NAME.schedule")):
            yield from _sections(path, f"{path}.", kind, seen)


if __name__ == "__main__":
    Path(sys.argv[1], "config.schema.json").write_text(json_schema())
    Path(sys.argv[1], "config-reference.md").write_text(reference())
