"""How the checkpoints of earlier releases differ from today's. `runtime/migrate.py` has the same for run folders.

Every reader of a checkpoint's values.json goes through `read_values`, so all other code sees only today's form. The
migration is made in memory, and a stored checkpoint is never rewritten. Entries were added without a new format
version, so each step goes by what the checkpoint holds. This module needs no torch.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from runner.runtime.run_folder import step_of_line

CURVE_STATE = "state/callbacks/MetricsFile"
_NUMBERED_CALLBACK = re.compile(r"(state/callbacks/\w+)-([0-9]+)")
_PROVENANCE_PARTS = ("code", "methods", "data", "arguments", "versions", "hardware")
_RENAMED_TARGETS = {"runner.datasets.JsonLines": "runner.datasets.Records"}
_RENAMED_CLASSES = {"JsonLines": "Records"}


def read_values(text: bytes) -> dict[str, Any]:
    """Parse a checkpoint's values.json, and return its entries in today's form. They are still packed as JSON."""
    values = _renumber_callbacks(json.loads(text))
    if "about" in values:
        values["about"] = _complete_about(values["about"])
        _rename_datasets(values)
    if CURVE_STATE in values:
        values[CURVE_STATE].setdefault("crc32", None)  # see `complete_curve_state`
    if "state/settings" in values:
        values["state/attributes"] = _settings_as_attributes(values.pop("state/settings"))
    if "state/schedules" in values:
        # With no intervals, each scheduler for which none is given counts steps.
        values["state/schedules"] = {"intervals": None, "held_objects": [], "set_by_hand": []} | values[
            "state/schedules"
        ]
    if "state/data" in values:
        values["state/data"].setdefault("rewritten", {})
    if "state/skips" in values:
        values["state/skips"].setdefault("non_finite", 0)
    return values


def _settings_as_attributes(settings: list[Any]) -> dict[str, Any]:
    """Return today's form of the numbers and texts that epoch handlers had set on the task's modules."""
    changes = []
    for setting in settings:
        module, key, value = setting["value"]  # a packed tuple
        changes.append([{"$": "tuple", "value": [module, key]}, value, "assigned"])
    return {"changes": changes, "by_rank": []}


def _complete_about(about: dict[str, Any]) -> dict[str, Any]:
    """Return `about` with an empty value for all that it does not record, and with two facts that are never stored."""
    is_first_release = "provenance" not in about
    defaults: dict[str, Any] = {
        "launches": [],
        "base": {},
        "late_buffers": [],
        "data_notes": {},
        "fingerprint": None,
        "momentum_teachers": [],
        "size_is_default": False,  # such a run goes on with the micro-batches that it had, whatever its loss
        # That release left frozen weights out of its checkpoints even if they had come from train.init_from.
        "omits_initial_weights": is_first_release,
        # It also kept no listing of the files that it exported to the run's own export folder.
        "has_unlisted_exports": is_first_release,
    }
    provenance: dict[str, Any] = {part: {} for part in _PROVENANCE_PARTS}
    provenance["content"] = None  # not recorded, whereas an empty one would say that there was no data
    provenance.update(about.get("provenance", {}))
    return defaults | about | {"provenance": provenance}


def _renumber_callbacks(values: dict[str, Any]) -> dict[str, Any]:
    """Number the states of a class's callbacks from the first that has state.

    Some checkpoints gave the first number to a built-in callback of the same name, which has no state.
    """
    renumbered = {}
    for name, value in values.items():
        match = _NUMBERED_CALLBACK.fullmatch(name)
        if not match or match[1] in values or f"{match[1]}-2" not in values:
            renumbered[name] = value
        elif match[2] == "2":
            renumbered[match[1]] = value
        else:
            renumbered[f"{match[1]}-{int(match[2]) - 1}"] = value
    return renumbered


def _rename_datasets(values: dict[str, Any]) -> None:
    """Give a dataset class that has been removed its successor's name, so that a resume sees no change of data."""
    about = values["about"]
    for key in about.keys() & {"config", "definition"}:
        about[key] = _with_renamed_targets(about[key])
    definition = about.get("definition", {})
    if definition.get("data.train.class") in _RENAMED_CLASSES:
        definition["data.train.class"] = _RENAMED_CLASSES[definition["data.train.class"]]
    if "state/validation" in values:
        values["state/validation"] = _with_renamed_targets(values["state/validation"])


def _with_renamed_targets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_renamed_targets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_renamed_targets(item) for item in value]
    if isinstance(value, str):
        return _RENAMED_TARGETS.get(value, value)
    return value


def complete_curve_state(state: dict[str, Any], curve: bytes, step: int) -> dict[str, Any]:
    """Return the state of `MetricsFile` in today's form, for a checkpoint of `step`.

    Format 1 has only the length of metrics.jsonl, so the rest has to come from `curve`, the file as it is now. The
    checksum stays None, which matches no file, if the part before that length has lost lines or has torn ones.
    """
    if state["crc32"] is not None:
        return state
    length = state["length"]
    kept_lines = []
    last_lines = []
    end = 0
    for line in curve.splitlines(keepends=True):
        end += len(line)
        line_step = step_of_line(line)
        if line_step is not None and line_step < step:
            kept_lines.append(line)
        elif line_step == step and end <= length:
            kept_lines.append(line)
            last_lines.append(line)
    kept = b"".join(kept_lines)
    is_intact = len(kept) == length and curve.startswith(kept)
    return {
        "length": length,
        "crc32": zlib.crc32(kept) if is_intact else None,
        "last_step": step,
        "last_lines": b"".join(last_lines).decode(),
    }


def curve_within(checkpoint: Path) -> Path:
    """Return where format 2 put the curve of a checkpoint that it set aside. Today's curves lie beside them."""
    return checkpoint / "metrics.jsonl"
