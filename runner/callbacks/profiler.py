"""A trace of a few steps from each rank, for Perfetto or chrome://tracing."""

from torch import profiler

from runner.runtime import console
from runner.runtime.events import Callback
from runner.trainer.run import Run


class Profiler(Callback):
    """Traces `steps` steps, the first of which is `start`."""

    def __init__(self, start: int, steps: int) -> None:
        self._window = range(start, start + steps)
        self._profile: profiler.profile | None = None

    def before_step(self, run: Run) -> None:
        if self._profile is None and run.step + 1 in self._window:
            self._profile = profiler.profile(record_shapes=True)
            self._profile.start()

    def after_step(self, run: Run) -> None:
        if run.step + 1 not in self._window:
            self._write_trace(run)

    def after_run(self, run: Run) -> None:
        self._write_trace(run)

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile = None

    def _write_trace(self, run: Run) -> None:
        """End the trace that is under way, if any, and write it to the run folder."""
        profile = self._profile
        if profile is None:
            return
        self.close()
        path = run.run_dir / "profile" / f"step-{self._window.start}-rank-{run.rank}.json"
        try:
            path.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
            console.say(f"The traces are in {path.parent}.")
        except OSError as error:
            console.warn(f"{path} could not be written: {error.strerror}. Training goes on.")
