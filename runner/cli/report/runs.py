"""`lockstep report`: one page about one run or several."""

import base64
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.cli.commands.status import partings
from runner.cli.report.page import Chart, Mark, Series, render
from runner.config.compare import flatten, shown
from runner.config.document import read_file
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder, parse_line, read_lines

_MARKS = {"start": "restart", "skip": "skip", "save": "checkpoint"}
_PHASES = {
    "steps": "steps kept",
    "lost": "steps lost",
    "validation": "validation",
    "saving": "saving",
    "startup": "start and end",
}
_MOST_METRICS = 6
_MOST_MEDIA, _MEDIA_STEPS, _MOST_MEDIA_BYTES = 12, 4, 2**21


def report(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]]) -> str:
    """The page about these runs. `statuses` are their rows of `lockstep status`."""
    for path in (path for folder in folders for path in (folder.metrics, folder.history) if path.exists()):
        with path.open("rb") as file:
            if any(line.endswith(b"\n") and not parse_line(line) for line in file):
                console.warn(f"{path} has a torn line, which the report leaves out.")
    curves = [_curves(folder) for folder in folders]
    configs = [_config(folder) for folder in folders]
    marks = [mark for folder in folders for mark in _marks(folder)]

    def chart(title: str, *names: str, log_y: bool = False) -> Chart:
        series = [
            Series(index, np.array(own[name][0]), np.array(own[name][1]), dotted=name.startswith("val/"))
            for index, own in enumerate(curves)
            for name in names
            if name in own
        ]
        return Chart(title, series, marks, log_y=log_y)

    unit = "tokens" if all("perf/tokens_per_second" in own for own in curves) else "samples"
    others = dict.fromkeys(name for own in curves for name in own if name.startswith("val/") and name != "val/loss")
    charts = [
        chart("Loss (validation dashed)", "train/loss", "val/loss", log_y=True),
        chart("Learning rate", "train/lr"),
        chart("Gradient norm, before clipping", "train/grad_norm", log_y=True),
        chart(f"{unit.capitalize()} per second", f"perf/{unit}_per_second"),
        *(chart(name, name) for name in list(others)[:_MOST_METRICS]),
    ]
    runs = [
        {**status, "name": config.get("name") or folder.path.name, **_time(folder.read_summary())}
        for folder, status, config in zip(folders, statuses, configs, strict=True)
    ]
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("name", "run_dir"))
    values = {key: [shown(config.get(key)) for config in configs] for key in keys}
    differences = {key: row for key, row in values.items() if len(set(row)) > 1}
    title = runs[0]["name"] if len(runs) == 1 else f"{len(runs)} runs"
    media = [each for folder, run in zip(folders, runs, strict=True) for each in _media(folder, run["name"])]
    facts = {"runs": runs, "differences": differences, "partings": list(partings(statuses)), "media": media}
    return render(title, charts, phases=_PHASES, **facts)


def _media(folder: RunFolder, run: str) -> Iterator[dict[str, Any]]:
    """Of each name, a few steps from the last to the first."""
    for name, files in itertools.islice(folder.media().items(), _MOST_MEDIA):
        steps = sorted({step for step, _ in files}, reverse=True)
        chosen = dict.fromkeys(steps[round(each)] for each in np.linspace(0, len(steps) - 1, _MEDIA_STEPS))
        shown = {step: [_content(path) for own, path in files if own == step][:_MOST_MEDIA] for step in chosen}
        yield {"run": run, "name": name, "steps": shown}


def _content(path: Path) -> dict[str, str]:
    if (size := path.stat().st_size) > _MOST_MEDIA_BYTES:
        return {"text": f"{path} has {size:,} bytes, too many to show here."}
    if path.suffix == ".png":
        return {"png": base64.b64encode(path.read_bytes()).decode()}
    return {"text": path.read_text("utf-8", "replace")}


def _config(folder: RunFolder) -> dict[str, Any]:
    try:
        return flatten(redact(read_file(folder.config, str(folder.config)).data))  # earlier releases kept secrets
    except InputError as error:
        console.warn(f"{error} The report leaves it out.")
        return {}


def _curves(folder: RunFolder) -> dict[str, tuple["array[float]", "array[float]"]]:
    curves: dict[str, tuple[array[float], array[float]]] = {}
    for line in read_lines(folder.metrics):
        step = line.pop("step", 0)
        line.pop("fingerprint", None)
        for name, value in line.items():
            if name not in curves:
                curves[name] = array("d"), array("d")
            curves[name][0].append(step)
            curves[name][1].append(math.nan if value is None else value)
    return curves


def _marks(folder: RunFolder) -> list[Mark]:
    events = [line for line in read_lines(folder.history) if line.get("event") in _MARKS]
    return [
        Mark(line["step"], _MARKS[line["event"]], f"{_MARKS[line['event']]} at step {line['step']}")
        for line in events[1:]
    ]


def _time(summary: dict[str, Any]) -> dict[str, Any]:
    seconds = summary.get("seconds", {})
    return {
        "seconds": seconds,
        "wall": sum(seconds.values()),
        "goodput": summary.get("goodput"),
        "skipped": summary.get("skipped", 0),
    }
