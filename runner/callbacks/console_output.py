"""The plan, then a progress bar on a terminal and plain lines elsewhere."""

import sys
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from runner.runtime import console
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.run import Run
from runner.trainer.validation import Validation

_BAR_SECONDS, _LINE_SECONDS = 0.2, 2.0


class ConsoleOutput(Callback):
    """Prints the `plan` and the `warnings` at the start, then progress, and last how the launch ended."""

    main_only = True

    def __init__(
        self, plan: str, warnings: Sequence[str], validation: Validation, fingerprints: Fingerprints, debug: bool
    ) -> None:
        self._fingerprints = fingerprints
        self._plan, self._warnings, self._validation, self._debug = plan, warnings, validation, debug
        self._wants_bar = sys.stdout.isatty() and not debug  # a bar would draw over a debugger's prompt
        self._bar: Any = None
        self._due_at = 0.0

    def before_run(self, run: Run) -> None:
        console.say(self._plan)
        for warning in self._warnings:
            console.warn(warning)
        if self._wants_bar:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            columns = MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, auto_refresh=False, expand=True)
            self._bar.add_task("", total=run.total_steps, completed=run.step)
            self._bar.start()
            run.on("after_step", self._draw, is_builtin=True)

    def on_log(self, run: Run) -> None:
        line = run.line
        place = f"step {line['step']}" + (f"/{run.total_steps}" if run.total_steps else "")
        if "train/loss" not in line:
            values = [f"{name} {value:.4g}" for name, value in line.items() if name not in ("step", "epoch")]
            console.say("  ".join([place, *values]))
        elif not self._bar and (self._debug or monotonic() >= self._due_at or run.step == run.total_steps):
            self._due_at = monotonic() + _LINE_SECONDS
            console.say(f"{place}  {_describe(line, run)}")

    def after_run(self, run: Run) -> None:
        if self._bar:
            self._due_at = 0.0
            self._draw(run)
        self.close()
        console.say(self._last_words(run))

    def _last_words(self, run: Run) -> str:
        fingerprint = f" The weights' fingerprint is {self._fingerprints.latest}." * bool(self._fingerprints.latest)
        if run.status != "finished":
            return f"Interrupted and saved at step {run.step}.{fingerprint} Run the same command to continue."
        text = f"Finished at step {run.step}."
        if self._debug:
            return text
        if best := self._validation.best():
            text += f" The best {best['metric']} was {best['value']:.4g}, at step {best['step']}."
            if not RunFolder(run.run_dir).checkpoint(best["step"]).exists():
                text += " Its checkpoint was not kept, since checkpoint.keep_best is 0."
        return f"{text}{fingerprint} The run is in {run.run_dir}."

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, run: Run) -> None:
        if monotonic() >= self._due_at:
            self._due_at = monotonic() + _BAR_SECONDS
            self._bar.update(
                self._bar.task_ids[0],
                total=run.total_steps,
                completed=run.step,
                description=_describe(run.metrics, run),
                refresh=True,
            )


def _describe(metrics: Mapping[str, float], run: Run) -> str:
    if "train/loss" not in metrics:
        return ""
    fields = [f"loss {metrics['train/loss']:.4g}", f"lr {metrics['train/lr']:.2e}"]
    if speed := metrics.get("perf/steps_per_second"):
        unit = "tokens" if "perf/tokens_per_second" in metrics else "samples"
        fields.append(f"{metrics[f'perf/{unit}_per_second']:,.0f} {unit}/s")
        if run.total_steps:
            fields.append(f"{console.duration((run.total_steps - run.step) / speed)} left")
    return "  ".join(fields)
