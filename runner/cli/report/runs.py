"""The contents of `lockstep report`'s page, read from the run folders."""

import base64
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.cli.compare.fingerprints import describe_comparison
from runner.cli.report.groups import cells_of, group_runs, read_config
from runner.cli.report.page import Chart, Mark, Series, render
from runner.config.compare import shown
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, parse_line, read_lines

_MARK_OF_EVENT = {"start": "restart", "skip": "skip", "save": "checkpoint", "rollback": "rollback"}
_PHASE_LABELS = {
    "steps": "steps kept",
    "lost": "steps lost",
    "validation": "validation",
    "saving": "saving",
    "startup": "start and end",
}
_MAX_VALIDATION_CHARTS = 6  # besides that of the loss
_MAX_MEDIA_NAMES = 12
_MEDIA_STEPS = 4  # that are shown of each name
_MAX_MEDIA_PER_STEP = 12
_MAX_MEDIA_BYTES = 2**21


class _LoggedMetric:
    """One metric of one run. It is held in arrays, since a run may have logged millions of steps."""

    def __init__(self) -> None:
        self.steps = array("d")
        self.values = array("d")


def report(folders: Sequence[RunFolder], statuses: Sequence[dict[str, Any]], over: Sequence[str] = ()) -> str:
    """Return the page about these runs, as HTML.

    Args:
        folders: The runs.
        statuses: Their rows of `lockstep status`.
        over: Finished runs that differ only in these keys are drawn as one curve.
    """
    for folder in folders:
        _warn_of_torn_lines(folder.metrics)
        _warn_of_torn_lines(folder.history)
    configs = [_read_config(folder) for folder in folders]

    groups = group_runs(folders, [status["state"] for status in statuses], over) if over else []
    members = [group.runs for group in groups] or [[folder] for folder in folders]
    colours = {folder.path: colour for colour, runs in enumerate(members) for folder in runs}

    runs = []
    comparisons = []
    media: list[dict[str, Any]] = []
    for folder, status, config in zip(folders, statuses, configs, strict=True):
        name = config.get("name") or folder.path.name
        runs.append({**status, "name": name, "colour": colours[folder.path], **_read_times(folder)})
        media.extend(_read_media(folder, name))
        if status["compared"]:
            comparisons.append(describe_comparison(status["run"], status["compared"]))

    title = runs[0]["name"] if len(runs) == 1 else f"{len(runs)} runs"
    return render(
        title,
        _charts([group.finished for group in groups] or members, with_marks=not groups),
        groups=cells_of(groups) if groups else [],
        runs=runs,
        comparisons=comparisons,
        phases=_PHASE_LABELS,
        media=media,
        differences=_config_differences(configs),
    )


def _warn_of_torn_lines(path: Path) -> None:
    """Warn if a line is damaged. One without its line break is still being written."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if any(line.endswith(b"\n") and not parse_line(line) for line in file):
            console.warn(f"{path} has a torn line, which the report leaves out.")


def _charts(groups: Sequence[Sequence[RunFolder]], with_marks: bool) -> list[Chart]:
    """Return the charts, in each of which every group of runs has a curve in its own colour."""
    metrics_by_group = [[_read_metrics(folder) for folder in group] for group in groups]
    metrics_by_run = list(itertools.chain.from_iterable(metrics_by_group))
    marks = [mark for group in groups for folder in group if with_marks for mark in _read_marks(folder)]

    def chart(title: str, names: list[str], log_y: bool = False) -> Chart:
        series = []
        for colour, of_group in enumerate(metrics_by_group):
            for name in names:
                curves = [metrics[name] for metrics in of_group if name in metrics]
                if curves:
                    series.append(_mean_curve(colour, curves, dotted=name.startswith("val/")))
        return Chart(title, series, marks, log_y=log_y)

    all_count_tokens = all("perf/tokens_per_second" in metrics for metrics in metrics_by_run)
    unit = "tokens" if all_count_tokens else "samples"
    charts = [
        chart("Loss (validation dashed)", ["train/loss", "val/loss"], log_y=True),
        chart("Learning rate", ["train/lr"]),
        chart("Gradient norm, before clipping", ["train/grad_norm"], log_y=True),
        chart(f"{unit.capitalize()} per second", [f"perf/{unit}_per_second"]),
    ]

    all_names = dict.fromkeys(itertools.chain.from_iterable(metrics_by_run))
    validation_names = [name for name in all_names if name.startswith("val/") and name != "val/loss"]
    for name in validation_names[:_MAX_VALIDATION_CHARTS]:
        charts.append(chart(name, [name]))
    return charts


def _mean_curve(colour: int, curves: Sequence[_LoggedMetric], dotted: bool) -> Series:
    """Return a single curve as it is, or else the mean and the deviation of several, as far as all of them go."""
    steps = [np.array(curve.steps) for curve in curves]
    if len(curves) == 1:
        return Series(colour, steps[0], np.array(curves[0].values), dotted)
    # Folds of unequal size end their epochs at different steps.
    x = np.unique(max(steps, key=len))
    x = x[(x >= max(each[0] for each in steps)) & (x <= min(each[-1] for each in steps))]
    values = np.array([np.interp(x, own, curve.values) for own, curve in zip(steps, curves, strict=True)])
    return Series(colour, x, values.mean(axis=0), dotted, spread=values.std(axis=0, ddof=1))


def _read_metrics(folder: RunFolder) -> dict[str, _LoggedMetric]:
    metrics: dict[str, _LoggedMetric] = {}
    for line in read_lines(folder.metrics):
        step = line.pop("step", 0)
        line.pop("fingerprint", None)
        for name, value in line.items():
            if name not in metrics:
                metrics[name] = _LoggedMetric()
            metrics[name].steps.append(step)
            metrics[name].values.append(math.nan if value is None else value)
    return metrics


def _read_marks(folder: RunFolder) -> list[Mark]:
    events = [line for line in read_lines(folder.history) if line.get("event") in _MARK_OF_EVENT]
    marks = []
    for event in events[1:]:  # the first is the run's start, which is no restart
        kind = _MARK_OF_EVENT[event["event"]]
        place = f"over steps {event['step']} to {event['last']}" if "last" in event else f"at step {event['step']}"
        marks.append(Mark(event["step"], kind, f"{kind} {place}"))
    return marks


def _read_times(folder: RunFolder) -> dict[str, Any]:
    """Return where a run's time went, and how many steps it skipped."""
    summary = folder.read_summary()
    seconds = summary.get("seconds", {})
    return {
        "seconds": seconds,
        "wall": sum(seconds.values()),
        "goodput": summary.get("goodput"),
        "skipped": summary.get("skipped", 0),
    }


def _read_media(folder: RunFolder, run_name: str) -> Iterator[dict[str, Any]]:
    """Yield the logged texts and images of each name, at a few evenly spaced steps from the last to the first."""
    for name, files in itertools.islice(folder.media().items(), _MAX_MEDIA_NAMES):
        steps = sorted({step for step, _ in files}, reverse=True)
        chosen_steps = {steps[round(position)] for position in np.linspace(0, len(steps) - 1, _MEDIA_STEPS)}
        contents = {}
        for step in sorted(chosen_steps, reverse=True):
            paths = [path for logged_at, path in files if logged_at == step]
            contents[step] = [_read_media_file(path) for path in paths[:_MAX_MEDIA_PER_STEP]]
        yield {"run": run_name, "name": name, "steps": contents}


def _read_media_file(path: Path) -> dict[str, str]:
    size = path.stat().st_size
    if size > _MAX_MEDIA_BYTES:
        return {"text": f"{path} has {size:,} bytes, too many to show here."}
    if path.suffix == ".png":
        return {"png": base64.b64encode(path.read_bytes()).decode()}
    return {"text": path.read_text("utf-8", "replace")}


def _read_config(folder: RunFolder) -> dict[str, Any]:
    """Return a run's config by dotted keys. It is empty if the file cannot be read."""
    try:
        return read_config(folder)
    except InputError as error:
        console.warn(f"{error} The report leaves it out.")
        return {}


def _config_differences(configs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Return each run's value for the keys in which the configs differ."""
    differences = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(configs)):
        if key in ("name", "run_dir"):
            continue
        values = [shown(config.get(key)) for config in configs]
        if len(set(values)) > 1:
            differences[key] = values
    return differences
