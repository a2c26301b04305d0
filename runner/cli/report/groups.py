"""Groups of runs that differ only in some keys, such as a fold and a seed, and their results at the best step."""

import csv
import io
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged
from runner.config.compare import flatten, has_digest, shown, under
from runner.config.document import read_file
from runner.config.links import links_to
from runner.config.schema import Config, Effect, keys_marked
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder, read_lines
from runner.runtime.spreadsheets import csv_cell

COUNT_COLUMNS = ("finished runs", "all runs")
_STATISTICS = ("mean", "std", "count")
# The keys that decide a result. The others say where and how fast a run goes.
_DECIDING = (
    *keys_marked(Effect.LEARNED),
    *keys_marked(Effect.LENGTH),
    *("vars", "eval", "data.val", "data.test", "data.limit_val", "data.limit_test"),
)


class Spread(NamedTuple):
    """One metric over a group's finished runs."""

    mean: float
    deviation: float | None  # of a sample, which takes two runs
    runs: int


@dataclass
class Group:
    """Runs whose configs differ only in the keys that are averaged over."""

    values: dict[str, Any]  # of the keys that tell it from the other groups
    runs: list[RunFolder] = field(default_factory=list)
    finished: list[RunFolder] = field(default_factory=list)
    metrics: dict[str, Spread] = field(default_factory=dict)


def read_config(folder: RunFolder) -> dict[str, Any]:
    """Return a run's config by dotted keys. A link to another key is left as it is written."""
    config = read_file(folder.config, str(folder.config)).data
    return flatten(redact(config))  # the files of earlier releases hold secrets


def group_runs(runs: Sequence[RunFolder], states: Sequence[str], over: Sequence[str]) -> list[Group]:
    """Return the groups of these runs, which are in these states. A key in `over` may be given by its last parts."""
    configs = [_with_digests(run, read_config(run)) for run in runs]
    all_keys = list(dict.fromkeys(itertools.chain.from_iterable(configs)))
    averaged = [key for name in over for key in _keys_called(name, all_keys)]
    differing = [key for key in all_keys if len({shown(config.get(key)) for config in configs}) > 1]
    telling = [key for key in differing if under(key, _DECIDING) and key not in averaged]

    groups: dict[tuple[str, ...], Group] = {}
    seen: dict[tuple[str, ...], RunFolder] = {}
    for run, state, config in zip(runs, states, configs, strict=True):
        values = {key: config.get(key) for key in telling}
        group = groups.setdefault(tuple(map(shown, values.values())), Group(values))
        group.runs.append(run)
        if state != "finished":
            continue
        group.finished.append(run)
        twin = seen.setdefault(tuple(shown(config.get(key)) for key in (*telling, *averaged)), run)
        if twin is not run:
            raise InputError(
                f"{twin.path} and {run.path} have the same config, and so would count twice in one mean. Leave one "
                "out. If they were handed different objects, say so in their vars."
            )
    for group in groups.values():
        group.metrics = _spreads([_results(run) for run in group.finished])
    return list(groups.values())


def _with_digests(run: RunFolder, config: dict[str, Any]) -> dict[str, Any]:
    """Return a config with what its last checkpoint knows of each value from the environment: a digest."""
    try:
        definition = Lineage.of(run.checkpoint(max(run.checkpoint_steps(), default=0))).definition
    except Damaged:
        return config
    # A key with a link follows another, and so tells no more than that one.
    unlinked = [key for key, value in config.items() if not links_to(value, tuple(Config.model_fields))]
    return config | {key: definition[key] for key in unlinked if has_digest(definition.get(key))}


def _keys_called(name: str, keys: Sequence[str]) -> list[str]:
    found = [key for key in keys if f".{key}".endswith(f".{name}") or under(key, [name])]
    if not found:
        choices = [*keys, *(key.rpartition(".")[2] for key in keys)]
        raise InputError(f"--over: no run has a key {name}. {suggest(name, choices)}")
    return found


def _results(run: RunFolder) -> dict[str, Any]:
    """Return a run's validation metrics at its best step, and its test metrics."""
    summary = run.read_summary()
    best_step = (summary.get("best") or summary).get("step")
    results = {}
    for line in read_lines(run.metrics):
        if line.get("step") == best_step:
            results.update({name: value for name, value in line.items() if name.startswith("val/")})
    return results | {name: value for name, value in summary.get("metrics", {}).items() if name.startswith("test/")}


def _spreads(results: Sequence[dict[str, Any]]) -> dict[str, Spread]:
    """Return each metric's spread over the runs in which it is finite."""
    spreads = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(results)):
        values = [
            each[name] for each in results if isinstance(each.get(name), int | float) and math.isfinite(each[name])
        ]
        if values:
            deviation = statistics.stdev(values) if len(values) > 1 else None
            spreads[name] = Spread(statistics.fmean(values), deviation, len(values))
    return spreads


def _metric_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.metrics))


def cells_of(groups: Sequence[Group]) -> list[list[str]]:
    """Return a heading, and a row for each group. A metric that some finished run lacks has its own count."""
    names = _metric_names(groups)
    rows = [[*groups[0].values, "RUNS", *names]]
    for group in groups:
        count = len(group.finished)
        runs = str(count) if count == len(group.runs) else f"{count} of {len(group.runs)}"
        cells = [_cell(group.metrics.get(name), count) for name in names]
        rows.append([*map(shown, group.values.values()), runs, *cells])
    return rows


def _cell(spread: Spread | None, finished: int) -> str:
    if spread is None:
        return "-"
    text = f"{spread.mean:.4g}" if spread.deviation is None else f"{spread.mean:.4g} ± {spread.deviation:.2g}"
    return text if spread.runs == finished else f"{text} ({spread.runs})"


def table(groups: Sequence[Group], states: Sequence[str]) -> str:
    """Return the groups as aligned text, and a line on the runs that do not count."""
    lines = [console.table(cells_of(groups))]
    others = [f"{states.count(state)} {state}" for state in dict.fromkeys(states) if state != "finished"]
    if others:
        lines.append(f"Only finished runs count. Left out: {', '.join(others)}.")
    return "\n".join(lines)


def as_json(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Return the groups as `--json` prints them."""
    return [
        {
            "values": group.values,
            "runs": [str(run.path) for run in group.runs],
            "finished": len(group.finished),
            "metrics": {name: dict(zip(_STATISTICS, each, strict=True)) for name, each in group.metrics.items()},
        }
        for group in groups
    ]


def as_csv(groups: Sequence[Group]) -> str:
    """Return a CSV file with a row for each group, and three columns for each metric."""
    names = _metric_names(groups)
    rows: list[list[Any]] = [[*groups[0].values, *COUNT_COLUMNS]]
    rows[0] += [f"{name} {statistic}" for name in names for statistic in _STATISTICS]
    for group in groups:
        numbers = [number for name in names for number in group.metrics.get(name, (None, None, 0))]
        rows.append([*group.values.values(), len(group.finished), len(group.runs), *numbers])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([csv_cell(value) for value in row] for row in rows)
    return text.getvalue()
