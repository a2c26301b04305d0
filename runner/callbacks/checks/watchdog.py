"""Finds a run that has hung, or has lost a process. It saves what it can and exits, so that a restart can take over."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import psutil
import torch

from runner.callbacks.checks.silence import Silence
from runner.config.schema import GuardSection
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.errors import Exit
from runner.runtime.events import Callback
from runner.runtime.launcher_folder import tell_of_failure
from runner.runtime.run_folder import RunFolder
from runner.trainer.rescue import ALARM, Rescue
from runner.trainer.run import Run

# Under `guard.hang_seconds: auto`, a step may take this many times the longest so far, and at least so many seconds.
_TIMES_LONGEST_STEP = 10
_LEAST_SECONDS = 90.0
_LINGER_SECONDS = 10.0  # that the training thread is given to raise an error of its own, after another rank's fault
_BUSY = "busy"  # the note by which a rank tells those that wait for it that it is at work
_COMPILING_IN = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/utils/cpp_extension.py")
_DEBUGGING_IN = ("/bdb.py", "pydevd")
_USERS_WORK_IN = ("runner/runtime/events.py", "runner/data/train_loader.py")  # handlers, and reading data


class Watchdog(Callback):
    """Watches the clock's last sign of life from a thread of its own.

    Time is counted in its own waits, and not by the clock, which runs on while a job is suspended.
    """

    def __init__(self, guard: GuardSection, folder: RunFolder, world: World, clock: Clock, rescue: Rescue) -> None:
        self._setting = guard.hang_seconds
        self._fixed_limit = None if isinstance(guard.hang_seconds, str) else guard.hang_seconds
        self._grace = max(guard.grace_seconds, self._fixed_limit or 0)  # for a first step, and outside the steps
        self._folder = folder
        self._world = world
        self._clock = clock
        self._rescue = rescue
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._training_thread = threading.get_ident()
        self._longest_step = 0.0
        self._first_step_seconds = 0.0  # which are all that the next step can be judged by
        self._last_busy_note: object = None
        self._waited = 0.0  # in this turn of the loop

    def before_run(self, run: Run) -> None:
        silence = Silence(self._rescue, self._world)
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # exiting would lose the user's interpreter
            return
        self._clock.beat()
        self._thread = threading.Thread(
            target=self._watch, args=(run, run.step, silence), name="lockstep-watchdog", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()
            if self._setting:
                faulthandler.cancel_dump_traceback_later()

    def _watch(self, run: Run, first_step: int, silence: Silence) -> None:
        """Look for signs of life until `close` is called."""
        notes = self._rescue.notes
        assert notes
        interval = min(1.0 if silence.has_other_machines else 0.25, (self._fixed_limit or 1) / 4)
        last_beat = self._clock.last_beat
        stalled = 0.0  # since this process's last beat
        unexcused = 0.0  # since then, or since a rank was last seen at long work
        is_in_step = False
        while not self._wait(interval):
            passed, self._waited = self._waited, 0.0
            if self._setting:  # for a hang that holds the GIL, and so stops this thread too
                faulthandler.dump_traceback_later(self._grace + _LEAST_SECONDS, file=2, exit=True)
            silence.beat(passed)
            if self._clock.last_beat != last_beat:
                last_beat = self._clock.last_beat
                if is_in_step:
                    self._longest_step = max(self._longest_step, unexcused)
                stalled = 0.0
                unexcused = 0.0
                silence.reset()
                continue

            stalled += passed
            unexcused += passed
            is_in_step = self._clock.phase == "steps" and run.step != first_step
            if self._clock.phase == "steps" and run.step == first_step:
                self._first_step_seconds = max(self._first_step_seconds, stalled)
            if not self._rescue.is_training_over and ALARM in notes.names():
                self._join_rescue()
            if not self._setting or self._rescue.is_training_over:
                continue
            if silence.has_lost_a_process(passed):
                self._end_launch(round(stalled))
            longest = self._first_step_seconds if run.step == first_step + 1 else self._longest_step
            limit = self._fixed_limit or max(_LEAST_SECONDS, _TIMES_LONGEST_STEP * longest)
            if unexcused > min(limit, _LEAST_SECONDS) / 2 and self._is_any_rank_at_work(is_in_step):
                unexcused = 0.0
            if stalled > self._grace:
                self._end_launch(self._grace)
            if unexcused > limit:
                self._end_launch(round(limit, 1))

    def _wait(self, seconds: float) -> bool:
        """Let time pass, and count it. Return whether the watchdog has been closed."""
        self._waited += seconds
        return self._closed.wait(seconds)

    # Work that only looks like a hang

    def _is_any_rank_at_work(self, is_in_step: bool) -> bool:
        """Return whether this process, or one that it may be waiting for, is at work that may take long."""
        notes = self._rescue.notes
        assert notes
        if not is_in_step or self._is_at_long_work():
            if self._world.size > 1:
                with suppress(OSError):
                    notes.write(_BUSY, rank=self._world.rank, time=time.time())
            return True
        note = notes.read(_BUSY)
        is_new = bool(note) and note != self._last_busy_note
        self._last_busy_note = note
        return is_new

    def _is_at_long_work(self) -> bool:
        """Return whether the training thread is compiling, in a debugger, or under `auto` computing for the user."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._training_thread])]
        files = " ".join(frame.f_code.co_filename for frame in frames)
        if any(part in files for part in (*_COMPILING_IN, *_DEBUGGING_IN)):
            return True
        if self._fixed_limit or not any(part in files for part in _USERS_WORK_IN):
            return False
        return self._is_computing()

    def _is_computing(self) -> bool:
        """Return whether this process and its children keep a tenth of a core busy. A wait for a GPU does not count."""
        process = psutil.Process()
        children = process.children(recursive=True)
        where = _position_of(self._training_thread)
        own_seconds = -_cpu_seconds([process])
        childrens_seconds = -_cpu_seconds(children)
        self._wait(1.0)
        own_seconds += _cpu_seconds([process])
        childrens_seconds += _cpu_seconds(children)
        device = self._world.device
        has_moved = _position_of(self._training_thread) != where
        waits_for_gpu = device.type == "cuda" and not has_moved and not torch.cuda.default_stream(device).query()
        return childrens_seconds + (0 if waits_for_gpu else own_seconds) > 0.1

    # Ending the launch

    def _join_rescue(self) -> None:
        """Take part for the training thread, which is stuck or has yet to notice. Exit unless it then raises."""
        outcome = self._rescue.take_part({})
        if outcome.get("kind") != "hang":
            self._rescue.end_stopped_neighbours()
            self._closed.wait(_LINGER_SECONDS)
        if not self._rescue.is_training_over and not self._closed.is_set():
            self._exit("Another process has failed.")

    def _end_launch(self, waited: float) -> NoReturn:
        try:
            self._rescue.take_part({"hang": waited})
        finally:
            self._exit(f"No step ended within {waited:g} s.")

    def _exit(self, fallback: str) -> NoReturn:
        """Exit from this thread. The rescue's leader tells of the outcome. Without one, all tell `fallback`."""
        try:
            outcome = self._rescue.outcome
            message = f"{outcome['cause']} {outcome['result']}" if outcome else fallback
            if not outcome or (outcome["leader"] == self._world.rank and outcome["kind"] != "error"):
                with suppress(OSError):
                    self._folder.mark_failed(message)
                tell_of_failure(f"error: {message}")
            self._rescue.end_stopped_neighbours()
        finally:
            os._exit(Exit.FAILED)


def _position_of(thread: int) -> tuple[int, int]:
    frame = sys._current_frames()[thread]
    return id(frame), frame.f_lasti


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # its own, and those of its children that have ended
    return total
