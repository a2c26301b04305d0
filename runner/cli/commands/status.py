"""`lockstep status`: finding runs, and where they stand, going by their files, their locks and SLURM's queue."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged
from runner.cli.compare.fingerprints import compare_runs, describe_comparison
from runner.cli.launcher import slurm
from runner.cli.report import groups
from runner.runtime import console, lock
from runner.runtime.errors import InputError
from runner.runtime.own_files import check_own_table
from runner.runtime.run_folder import RunFolder, read_object, write_atomically

_MAX_SEARCH_DEPTH = 3
_COLUMNS = ["RUN", "STATE", "JOB", "STEP", "METRIC", "LATEST", "BEST", "RESTARTS", "TIME LEFT", "FINGERPRINT"]


def find_runs(path: Path) -> list[RunFolder]:
    """Return the run at `path`, or those in the folders below it."""
    runs = _search(path, depth=0)
    if not runs:
        raise InputError(f"There is no run in {path}. Give a run_dir, or a folder that holds some.")
    return runs


def _search(path: Path, depth: int) -> list[RunFolder]:
    folder = RunFolder(path)
    if folder.is_run() or lock.owner(folder):
        runs = [folder]
        pattern = "*=*/"  # within a run there may still be a sweep of its config
    else:
        runs = []
        pattern = "[!.]*/"
    if depth < _MAX_SEARCH_DEPTH:
        for subfolder in sorted(path.glob(pattern)):
            runs += _search(subfolder, depth + 1)
    return runs


def find_all_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the runs in all of these paths, each once."""
    by_place = {run.path.resolve(): run for path in paths for run in find_runs(path)}
    return list(by_place.values())


def describe_groups(runs: list[RunFolder], over: Sequence[str], as_json: bool, csv_file: Path | None) -> str:
    """Return what `--over` prints, and write it to the CSV file if there is one."""
    runs = [run for run in runs if run.is_run()]
    if not runs:
        raise InputError("The run is still starting. Try again once it has made a step.")
    states = [row["state"] for row in describe(runs)]
    found = groups.group_runs(runs, states, over)
    if csv_file:
        check_own_table(csv_file, ",".join(groups.COUNT_COLUMNS))
        csv_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(csv_file, groups.as_csv(found), sources=[run.config for run in runs])
    return json.dumps(groups.as_json(found), indent=2) if as_json else groups.table(found, states)


def describe(runs: list[RunFolder]) -> list[dict[str, Any]]:
    """Return a row of facts for each run, as `--json` prints them. SLURM is asked once for all of the runs."""
    summaries = [run.read_summary() for run in runs]
    jobs = [run.read_job().get("job", "") for run in runs]
    unfinished_jobs = []
    for job, summary in zip(jobs, summaries, strict=True):
        if job and summary.get("status") != "finished":
            unfinished_jobs.append(job)
    job_states = slurm.states(unfinished_jobs)

    rows = []
    for run, summary, job in zip(runs, summaries, jobs, strict=True):
        rows.append(_describe_run(run, summary, job, job_states.get(job)))
    for row, comparison in zip(rows, compare_runs(runs), strict=True):
        row["compared"] = comparison
    return rows


def _describe_run(run: RunFolder, summary: dict[str, Any], job: str, job_state: str | None) -> dict[str, Any]:
    state = _state_of(run, summary, job_state)
    step = summary.get("step", 0)
    metrics = summary.get("metrics", {})

    if state in ("running", "pruned"):
        best = summary.get("best")
        fingerprint = summary.get("fingerprint")
        fingerprint_step = summary.get("fingerprint_step")
    else:
        # What a launch did after its last checkpoint is not kept, so the checkpoint counts and not the summary.
        saved_step = _newest_usable_step(run)
        if saved_step != step:
            step = saved_step
            metrics = {name: value for name, value in metrics.items() if name.startswith("perf/")}
            if state == "not started":
                state = "died"
            elif state in ("finished", "interrupted"):
                state = "damaged"
        best = best_evaluation(run, step)
        fingerprint = manifest.fingerprint(run.checkpoint(step))
        fingerprint_step = step

    metric = summary.get("monitor")
    if metric not in metrics:
        metric = "train/loss"

    total_steps = summary.get("total_steps")
    speed = metrics.get("perf/steps_per_second")
    seconds_left = None
    if total_steps and speed and state not in ("finished", "pruned"):
        seconds_left = round((summary.get("work_left") or total_steps - step) / speed)

    return {
        "run": os.fspath(run.path),
        "state": state,
        "job": job or None,
        "step": step,
        "total_steps": total_steps,
        "metric": metric,
        "latest": metrics.get(metric),
        "best": best.get("value") if best else None,
        "fingerprint": fingerprint,
        "fingerprint_step": fingerprint_step if fingerprint else None,
        "parent": read_object(run.identity).get("parent"),
        "restarts": summary.get("restarts", 0),
        "seconds_left": seconds_left,
    }


def _state_of(run: RunFolder, summary: dict[str, Any], job_state: str | None) -> str:
    """Return a run's state. Its lock and SLURM's queue know better than its summary, which a killed run leaves."""
    recorded: str = summary.get("status", "not started")
    if recorded != "finished" and lock.owner(run):
        return "running"
    if job_state == "RUNNING":
        return "starting"
    if job_state:
        return job_state.lower()
    if recorded == "running":
        return "died"
    return recorded


def _newest_usable_step(run: RunFolder) -> int:
    for step in reversed(run.checkpoint_steps()):
        if _is_usable(run, step):
            return step
    return 0


def _is_usable(run: RunFolder, step: int) -> bool:
    """Return whether the checkpoint of `step` is there, with all of its files at their sizes."""
    try:
        return not manifest.fault(run.checkpoint(step), manifest.verify_sizes)
    except InputError:  # it is of a newer format
        return True


def best_evaluation(run: RunFolder, step: int) -> dict[str, Any] | None:
    """Return the best evaluation up to the checkpoint of `step`, in the form that summary.json has.

    One is passed over if its checkpoint should have been kept, is lost, and has no mirror to come back from.
    """
    try:
        lineage = Lineage.of(run.checkpoint(step))
    except Damaged:
        return None
    keeps_best = lineage.config["checkpoint"]["keep_best"]
    has_mirror = read_object(run.identity).get("mirror")
    for score in lineage.ranking:
        if keeps_best and not has_mirror and not _is_usable(run, score.step):
            continue
        return {"metric": run.read_summary().get("monitor"), **asdict(score)}
    return None


def table(rows: list[dict[str, Any]]) -> str:
    """Return the rows of `describe` as aligned text, followed by how the runs' weights compare."""
    lines = [console.table([_COLUMNS, *map(_cells, rows)])]
    for row in rows:
        if row["compared"]:
            lines.append(describe_comparison(row["run"], row["compared"]))
    return "\n".join(lines)


def _cells(row: dict[str, Any]) -> list[str]:
    step = str(row["step"])
    if row["total_steps"]:
        step += f"/{row['total_steps']}"

    time_left = "-"
    if row["seconds_left"] is not None:
        time_left = console.duration(row["seconds_left"])

    fingerprint = row["fingerprint"] or "-"
    if row["fingerprint_step"] not in (None, row["step"]):
        fingerprint += f" at {row['fingerprint_step']}"

    return [
        row["run"],
        row["state"],
        row["job"] or "-",
        step,
        row["metric"],
        _format_number(row["latest"]),
        _format_number(row["best"]),
        str(row["restarts"]),
        time_left,
        fingerprint,
    ]


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
