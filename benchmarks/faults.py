"""Kills, stops and exceptions, at random moments and on random ranks of three, under `ddp` and the default settings.

Every run must end with the unbroken run's weights and losses. It also reports how much each fault has cost.
"""

import argparse
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import runner
from benchmarks.harness import print_table
from runner.config.writing import dump
from runner.runtime.events import Handler
from runner.runtime.run_folder import RunFolder, read_lines

_PROCESSES = 3
_STEPS = 600
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "exception": signal.SIGUSR2}


def stopwatch() -> Handler:
    """Notes each step that a rank begins. It also makes SIGUSR2 raise, wherever the training thread then is."""

    def fail(*_: object) -> None:
        raise ArithmeticError("a fault that the benchmark has planted")

    def note(run: runner.Run) -> None:
        with (run.run_dir / "begun.txt").open("a") as file:
            file.write(f"{time.time()} {run.rank} {psutil.Process().pid} {run.step + 1}\n")

    signal.signal(signal.SIGUSR2, fail)
    return Handler("before_step", note, is_builtin=True)  # no part of the workload


@dataclass(frozen=True)
class Begun:
    time: float
    rank: int
    pid: int
    step: int


@dataclass
class Report:
    runs: int = 0
    runs_that_differ: int = 0
    repeated: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # steps, by the kind of fault
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # until the next step
    cold_seconds: list[float] = field(default_factory=list)
    misnamed: int = 0

    @property
    def faults(self) -> int:
        return sum(map(len, self.repeated.values()))


def _config(folder: Path) -> Path:
    data = {"_target_": "benchmarks.chaos.Augmented"}
    settings = {
        "task": {"_target_": "runner.tasks.Supervised", "model": {"_target_": "benchmarks.chaos.model"}},
        "data": {"train": data, "val": data, "batch_size": 24, "micro_batch_size": 4, "workers": 1},
        "train": {"steps": _STEPS, "steps_per_epoch": 50, "device": "cpu"},
        "callbacks": [{"_target_": "benchmarks.faults.stopwatch"}],
        "log": {"wandb": {"mode": "disabled"}},
        "import_paths": [str(Path(__file__).parents[1])],
    }
    path = folder / "faults.yaml"
    path.write_text(dump(settings))
    return path


def _start(config: Path, run: RunFolder) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "runner", "run", str(config), f"run_dir={run.path}"]
    with run.path.with_suffix(".log").open("ab") as log:
        return subprocess.Popen([*command, f"--processes={_PROCESSES}", "--max-restarts=100"], stdout=log, stderr=log)


def _begun(run: RunFolder) -> list[Begun]:
    path = run.path / "begun.txt"
    rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [Begun(float(moment), int(rank), int(pid), int(step)) for moment, rank, pid, step in rows]


def _await_new_processes(run: RunFolder, launcher: "subprocess.Popen[bytes]", known: set[int]) -> list[Begun]:
    """Return the first step of each process that is not `known`, once all have begun one. None do at the run's end."""
    while launcher.poll() is None:
        first = {begun.rank: begun for begun in reversed(_begun(run)) if begun.pid not in known}
        if len(first) == _PROCESSES:
            known.update(begun.pid for begun in first.values())
            return list(first.values())
        time.sleep(0.1)
    return []


def _survive_one_run(config: Path, run: RunFolder, report: Report, faults: int, chance: random.Random) -> int:
    """Time a cold resume, strike until the run ends or the report has enough `faults`, and return the exit status."""
    known: set[int] = set()
    launcher = _start(config, run)
    _await_new_processes(run, launcher, known)
    launcher.terminate()
    launcher.wait()
    began = time.time()
    launcher = _start(config, run)
    ranks = _await_new_processes(run, launcher, known)
    report.cold_seconds.append(min(begun.time for begun in ranks) - began)

    while ranks and report.faults < faults:
        time.sleep(chance.uniform(0, 1.5))
        if _begun(run)[-1].step > _STEPS - 20:
            break
        kind = chance.choice(list(_SIGNALS))
        victim = chance.choice(ranks)
        struck_at = time.time()
        psutil.Process(victim.pid).send_signal(_SIGNALS[kind])
        old = set(known)
        ranks = _await_new_processes(run, launcher, known)
        if not ranks:
            break
        reached = max(begun.step for begun in _begun(run) if begun.pid in old and begun.time < struck_at + 60)
        report.repeated[kind].append(reached - ranks[0].step + 1)
        report.seconds[kind].append(min(begun.time for begun in ranks) - struck_at)
        found = [line for line in read_lines(run.history) if line["event"] in ("fault", "hang")]
        report.misnamed += not found or found[-1]["time"] < struck_at or found[-1]["ranks"] != [victim.rank]
    return launcher.wait()


def survive(folder: Path, faults: int, seed: int) -> Report:
    config = _config(folder)
    unbroken = RunFolder(folder / "unbroken")
    if _start(config, unbroken).wait():
        raise RuntimeError(f"the unbroken run of {config} failed")
    chance = random.Random(seed)
    report = Report()
    while report.faults < faults:
        run = RunFolder(folder / f"run-{report.runs}")
        failed = _survive_one_run(config, run, report, faults, chance)
        report.runs += 1
        report.runs_that_differ += bool(failed) or _outcome(run) != _outcome(unbroken)
        print(f"{report.faults} faults in {report.runs} runs, {report.runs_that_differ} of which differ", flush=True)
    return report


def _outcome(run: RunFolder) -> tuple[bytes, list[tuple[object, ...]]]:
    losses = [(line["step"], line.get("train/loss"), line.get("val/loss")) for line in read_lines(run.metrics)]
    return (run.path / "model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs and their logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = survive(options.keep or Path(folder), options.faults, seed=0)

    cold = statistics.median(report.cold_seconds)
    rows = []
    for kind, repeated in report.repeated.items():
        seconds = report.seconds[kind]
        cheap = sum(steps <= 1 for steps in repeated)
        median = statistics.median(seconds)
        rows.append([kind, len(repeated), cheap, f"{median:.1f}", f"{max(seconds):.1f}", f"{median / cold:.2f}"])
    columns = ["Fault", "Count", "Repeated one step at most", "Seconds to the next step", "Most", "Of a cold resume"]
    print_table(f"A cold resume takes {cold:.1f} s", columns, rows)
    print(f"The history named the wrong rank, or none, {report.misnamed} times")
    print(f"{report.runs - report.runs_that_differ} of {report.runs} runs ended bit-identical to the unbroken run")
    sys.exit(report.runs_that_differ > 0)


if __name__ == "__main__":
    main()
