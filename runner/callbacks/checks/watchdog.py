"""Ends a run that has hung, with every rank's stack on disk, so that a restart can take over."""

import faulthandler
import inspect
import json
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.schema import GuardSection
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.errors import Exit
from runner.runtime.events import Callback
from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.run_folder import RunFolder, write_atomically
from runner.trainer.metrics.means import read_values
from runner.trainer.run import Run

_REPORT_SECONDS = 3.0  # the time that a rank is given to notice another's report, or to finish its own
_MOST_NAMED = 8  # ranks, in the message
# A rank whose innermost frame is in one of these is waiting for others, not keeping them waiting.
_WAITING_IN = (
    "torch/distributed/",
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "deepspeed/",
    inspect.getfile(read_values),
    inspect.getfile(World),
)


class Watchdog(Callback):
    """Watches the clock's last sign of life from a thread of its own, and ends the process when there is none."""

    def __init__(self, guard: GuardSection, folder: RunFolder, world: World, clock: Clock) -> None:
        self._step_limit = guard.hang_seconds or 0.0
        self._grace = max(guard.grace_seconds, self._step_limit)  # the limit for a first step, and outside the steps
        self._folder = folder
        self._world = world
        self._clock = clock
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def before_run(self, run: Run) -> None:
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # exiting would lose the user's interpreter
            return
        launch_name = self._world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        stacks_folder = self._folder.path / "hangs" / launch_name
        self._clock.beat()
        self._thread = threading.Thread(
            target=self._watch,
            args=(run, run.step, threading.get_ident(), stacks_folder),
            name="lockstep-watchdog",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, run: Run, first_step: int, training_thread: int, stacks_folder: Path) -> None:
        """Look for a sign of life until `close` is called. If there is none for too long, report it and exit."""
        interval = min(1.0, self._step_limit / 4)
        silence = 0.0
        last_beat = self._clock.last_beat
        while not self._closed.wait(interval):
            if self._clock.phase == "steps" and run.step > first_step:
                limit = self._step_limit
            else:
                limit = self._grace
            # For a hang that holds the GIL, and so stops this thread too.
            faulthandler.dump_traceback_later(self._grace + 30 * _REPORT_SECONDS, file=2, exit=True)

            # Counted in turns of this loop and not by the clock, which runs on while a job is suspended.
            if self._clock.last_beat == last_beat:
                silence += interval
            else:
                silence = 0.0
            last_beat = self._clock.last_beat

            # The rank that hangs fell silent first. The others join in when they see its report.
            if silence > limit or (silence > _REPORT_SECONDS and stacks_folder.exists()):
                try:
                    self._report(run.step, limit, training_thread, stacks_folder)
                finally:
                    os._exit(Exit.FAILED)

    def _report(self, step: int, limit: float, training_thread: int, stacks_folder: Path) -> None:
        """Write this rank's stack. The lowest of the ranks that do so then says who is behind."""
        self._write_stack(step, training_thread, stacks_folder)
        reports = self._wait_for_reports(stacks_folder)
        if self._world.rank != min(report["rank"] for report in reports):
            time.sleep(_REPORT_SECONDS)  # exiting at once would give the others an error of less use
            return

        behind = _describe_who_is_behind(reports, self._world.size)
        message = (
            f"No step ended within {limit:g} s after step {step}. {behind} Every rank's stack is in {stacks_folder}."
        )
        self._folder.record("hang", step=step, message=message)
        with suppress(OSError):
            self._folder.mark_failed(message)
        launcher = LauncherFolder.inherited()
        if launcher:
            launcher.report(Exit.FAILED, f"error: {message}", final=False)
        else:
            print(f"error: {message}", file=sys.stderr, flush=True)

    def _write_stack(self, step: int, training_thread: int, stacks_folder: Path) -> None:
        """Write this rank's file: a report in one line of JSON, and then the training thread's stack."""
        rank = self._world.rank
        frames = traceback.extract_stack(sys._current_frames()[training_thread])
        is_waiting = any(part in frames[-1].filename for part in _WAITING_IN)
        report = {"rank": rank, "host": socket.gethostname(), "step": step, "waiting": is_waiting}
        stack = "".join(frames.format())
        stacks_folder.mkdir(parents=True, exist_ok=True)
        write_atomically(stacks_folder / f"rank-{rank}.txt", f"{json.dumps(report)}\n{stack}")

    def _wait_for_reports(self, stacks_folder: Path) -> list[dict[str, Any]]:
        """Return the reports of all ranks, or of those that write theirs in time."""
        deadline = time.monotonic() + min(self._grace, 20 * _REPORT_SECONDS)  # NFS may hide a new file for a minute
        while len(list(stacks_folder.glob("rank-*.txt"))) < self._world.size and time.monotonic() < deadline:
            time.sleep(0.5)
        reports = []
        for path in stacks_folder.glob("rank-*.txt"):
            first_line = path.read_text().partition("\n")[0]
            reports.append(json.loads(first_line))
        return reports


def _describe_who_is_behind(reports: list[dict[str, Any]], processes: int) -> str:
    """Return sentences that name the ranks for which the others are waiting."""
    answered = {report["rank"] for report in reports}
    silent = [str(rank) for rank in range(processes) if rank not in answered]
    if silent:
        return f"Rank {', '.join(silent)} is behind: it does not answer at all."

    def progress(report: dict[str, Any]) -> tuple[bool, int]:
        return report["waiting"], report["step"]  # a rank that waits for others is ahead of any that does not

    least = min(progress(report) for report in reports)
    behind = [report for report in reports if progress(report) == least]
    if processes > 1 and len(behind) == processes:
        return "All ranks are at the same point."
    return " ".join(f"Rank {report['rank']} on {report['host']} is behind." for report in behind[:_MOST_NAMED])
