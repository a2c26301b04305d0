"""`lockstep status`: finding runs, and where they stand, going by their files, their locks and SLURM's queue."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.checkpoint import manifest
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Damaged
from runner.cli.commands.parting import compared
from runner.cli.launcher import slurm
from runner.runtime import console, lock
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, read_object

_DEEPEST = 3


def find_runs(path: Path) -> list[RunFolder]:
    """The run at `path`, or those in the folders below it."""

    def below(folder: Path, depth: int) -> list[RunFolder]:
        run = RunFolder(folder)
        found = [run] if run.is_run() or lock.owner(run) else []
        pattern = "*=*/" if found else "[!.]*/"  # within a run there may still be a sweep of its config
        inside = sorted(folder.glob(pattern)) if depth < _DEEPEST else []
        return found + [run for each in inside for run in below(each, depth + 1)]

    if runs := below(path, 0):
        return runs
    raise InputError(f"There is no run in {path}. Give a run_dir, or a folder that holds some.")


def describe(runs: list[RunFolder]) -> list[dict[str, Any]]:
    """A row of facts for each run. SLURM is asked once for all of them."""
    facts = [(run, run.read_summary(), run.read_job().get("job", "")) for run in runs]
    queue = slurm.states(job for _, summary, job in facts if job and summary.get("status") != "finished")
    rows = [_describe(run, summary, job, queue.get(job)) for run, summary, job in facts]
    return [row | {"compared": each} for row, each in zip(rows, compared(runs), strict=True)]


def _describe(run: RunFolder, summary: dict[str, Any], job: str, queued_as: str | None) -> dict[str, Any]:
    state = summary.get("status", "not started")
    if state != "finished" and lock.owner(run):
        state = "running"
    elif queued_as:
        state = {"RUNNING": "starting"}.get(queued_as, queued_as.lower())
    elif state == "running":
        state = "died"
    metrics, step, total = summary.get("metrics", {}), summary.get("step", 0), summary.get("total_steps")
    best, fingerprint = summary.get("best"), (summary.get("fingerprint"), summary.get("fingerprint_step"))
    if state != "running":  # what a launch did after its last checkpoint is not kept
        whole = (each for each in reversed(run.checkpoint_steps()) if not _fault(run, each))
        step, summarised = next(whole, 0), step
        fingerprint = manifest.fingerprint(run.checkpoint(step)), step
        if step != summarised:
            state = {"not started": "died", "finished": "damaged", "interrupted": "damaged"}.get(state, state)
            metrics = {name: value for name, value in metrics.items() if name.startswith("perf/")}
        best = best_of(run, step)
    metric = summary.get("monitor") if summary.get("monitor") in metrics else "train/loss"
    speed = metrics.get("perf/steps_per_second")
    return {
        "run": os.fspath(run.path),
        "state": state,
        "job": job or None,
        "step": step,
        "total_steps": total,
        "metric": metric,
        "latest": metrics.get(metric),
        "best": (best or {}).get("value"),
        "fingerprint": fingerprint[0],
        "fingerprint_step": fingerprint[0] and fingerprint[1],
        "parent": read_object(run.identity).get("parent"),
        "restarts": summary.get("restarts", 0),
        "seconds_left": round((total - step) / speed) if total and speed and state != "finished" else None,
    }


def _fault(run: RunFolder, step: int) -> str | None:
    try:
        return manifest.fault(run.checkpoint(step), manifest.verify_sizes)
    except InputError:  # of a newer format
        return None


def best_of(run: RunFolder, step: int) -> dict[str, Any] | None:
    """Return the best evaluation up to a checkpoint, as summary.json has it, among those that are not lost."""
    try:
        head = Lineage.of(run.checkpoint(step))
    except Damaged:
        return None
    settings = head.config["checkpoint"]
    is_lost_for_good = settings["keep_best"] and not read_object(run.identity).get("mirror")
    for score in head.ranking:
        if not (is_lost_for_good and _fault(run, score.step)):
            return {"metric": run.read_summary().get("monitor"), **asdict(score)}
    return None


def table(rows: list[dict[str, Any]]) -> str:
    """The rows as aligned text."""

    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.4g}"

    cells = [["RUN", "STATE", "JOB", "STEP", "METRIC", "LATEST", "BEST", "RESTARTS", "TIME LEFT", "FINGERPRINT"]]
    for row in rows:
        step = f"{row['step']}/{row['total_steps']}" if row["total_steps"] else str(row["step"])
        left = "-" if row["seconds_left"] is None else console.duration(row["seconds_left"])
        scores = row["metric"], number(row["latest"]), number(row["best"])
        earlier = f" at {row['fingerprint_step']}" * (row["fingerprint_step"] not in (None, row["step"]))
        rest = str(row["restarts"]), left, (row["fingerprint"] or "-") + earlier
        cells.append([row["run"], row["state"], row["job"] or "-", step, *scores, *rest])
    return "\n".join([console.table(cells), *partings(rows)])


def partings(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A sentence for each run that can be compared with an earlier one."""
    for row in rows:
        if other := row["compared"]:
            runs = " and ".join(name if name.isprintable() else repr(name) for name in (other["run"], row["run"]))
            same, differs = other["same_at"], other["differs_at"]
            if not differs:
                yield f"{runs} have the same weights at step {same}, the last that both have a record of."
            elif same:
                yield f"{runs} have the same weights at step {same}, and part by step {differs}."
            else:
                yield f"{runs} already differ at step {differs}, the first that both have a record of."
