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

_REPORT_SECONDS = 3.0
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
    """Watches the clock's last sign of life from a thread of its own."""

    def __init__(self, guard: GuardSection, folder: RunFolder, world: World, clock: Clock) -> None:
        self._limit, self._grace = guard.hang_seconds or 0.0, max(guard.grace_seconds, guard.hang_seconds or 0.0)
        self._folder, self._world, self._clock = folder, world, clock
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def before_run(self, run: Run) -> None:
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # exiting would lose the user's interpreter
            return
        launch = self._world.broadcast(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        stacks = self._folder.path / "hangs" / launch
        arguments = run, run.step, threading.get_ident(), stacks
        self._clock.beat()
        self._thread = threading.Thread(target=self._watch, args=arguments, name="lockstep-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, run: Run, first_step: int, thread: int, stacks: Path) -> None:
        interval = min(1.0, self._limit / 4)
        silence, last_beat = 0.0, self._clock.last_beat
        while not self._closed.wait(interval):
            limit = self._limit if self._clock.phase == "steps" and run.step > first_step else self._grace
            # For a hang that holds the GIL, and so stops this thread too.
            faulthandler.dump_traceback_later(self._grace + 30 * _REPORT_SECONDS, file=2, exit=True)
            # Counted in turns of this loop and not by the clock, which runs on while a job is suspended.
            silence = silence + interval if self._clock.last_beat == last_beat else 0.0
            last_beat = self._clock.last_beat
            # The rank that hangs fell silent first. The others join in when they see its report.
            if silence > limit or (silence > _REPORT_SECONDS and stacks.exists()):
                try:
                    self._report(run.step, limit, thread, stacks)
                finally:
                    os._exit(Exit.FAILED)

    def _report(self, step: int, limit: float, thread: int, stacks: Path) -> None:
        rank, frames = self._world.rank, traceback.extract_stack(sys._current_frames()[thread])
        waiting = any(part in frames[-1].filename for part in _WAITING_IN)
        heading = json.dumps({"rank": rank, "host": socket.gethostname(), "step": step, "waiting": waiting})
        stacks.mkdir(parents=True, exist_ok=True)
        write_atomically(stacks / f"rank-{rank}.txt", f"{heading}\n{''.join(frames.format())}")
        deadline = time.monotonic() + min(self._grace, 20 * _REPORT_SECONDS)  # NFS may hide a new file for a minute
        while len(list(stacks.glob("rank-*.txt"))) < self._world.size and time.monotonic() < deadline:
            time.sleep(0.5)
        reports = [json.loads(path.read_text().partition("\n")[0]) for path in stacks.glob("rank-*.txt")]
        if rank != min(report["rank"] for report in reports):
            time.sleep(_REPORT_SECONDS)  # an exit now would give the others an error of less use
            return
        behind = _behind(reports, self._world.size)
        message = f"No step ended within {limit:g} s after step {step}. {behind} Every rank's stack is in {stacks}."
        self._folder.record("hang", step=step, message=message)
        with suppress(OSError):
            self._folder.mark_failed(message)
        if launcher := LauncherFolder.inherited():
            launcher.report(Exit.FAILED, f"error: {message}", final=False)
        else:
            print(f"error: {message}", file=sys.stderr, flush=True)


def _behind(reports: list[dict[str, Any]], size: int) -> str:
    if silent := sorted(set(range(size)) - {report["rank"] for report in reports}):
        return f"Rank {', '.join(map(str, silent))} is behind: it does not answer at all."
    order = {report["rank"]: (report["waiting"], report["step"]) for report in reports}
    last = [report for report in reports if order[report["rank"]] == min(order.values())]
    if len(last) == size > 1:
        return "All ranks are at the same point."
    return " ".join(f"Rank {report['rank']} on {report['host']} is behind." for report in last[:8])
