"""What a launch prints: its plan, then a progress bar on a terminal and plain lines elsewhere, then how it ended."""

import sys
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from runner.runtime import console
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder
from runner.trainer.length import RunLength
from runner.trainer.run import Run
from runner.trainer.trainer import Trainer

_BAR_SECONDS = 0.2  # between two drawings of the bar
_LINE_SECONDS = 2.0  # between two training lines, where there is no bar


class ConsoleOutput(Callback):
    """Prints the `plan` and the `warnings` at the start, then progress, and last how the launch ended."""

    main_only = True

    def __init__(self, plan: str, warnings: Sequence[str], trainer: Trainer, debug: bool) -> None:
        self._plan = plan
        self._warnings = warnings
        self._validation = trainer.validation
        self._fingerprints = trainer.checkpointer.fingerprints
        self._length = trainer.state.length
        self._debug = debug
        self._wants_bar = sys.stdout.isatty() and not debug  # a bar would draw over a debugger's prompt
        self._bar: Any = None
        self._due_at = 0.0  # when progress is next shown

    def before_run(self, run: Run) -> None:
        console.say(self._plan)
        for warning in self._warnings:
            console.warn(warning)
        if self._wants_bar:
            self._start_bar(run)

    def on_log(self, run: Run) -> None:
        line = run.line
        place = f"step {line['step']}"
        if run.total_steps:
            place += f"/{run.total_steps}"

        if "train/loss" not in line:
            values = [f"{name} {value:.4g}" for name, value in line.items() if name not in ("step", "epoch")]
            console.say("  ".join([place, *values]))
            return
        if self._bar:
            return
        if self._debug or monotonic() >= self._due_at or run.step == run.total_steps:
            self._due_at = monotonic() + _LINE_SECONDS
            console.say(f"{place}  {_describe_progress(line, self._length)}")

    def after_run(self, run: Run) -> None:
        if self._bar:
            self._draw_bar(run)
        self.close()
        console.say(self._describe_end(run))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start_bar(self, run: Run) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            auto_refresh=False,
            expand=True,
        )
        self._bar.add_task("", total=run.total_steps, completed=run.step)
        self._bar.start()
        run.on("after_step", self._draw_bar_if_due, is_builtin=True)

    def _draw_bar_if_due(self, run: Run) -> None:
        if monotonic() >= self._due_at:
            self._draw_bar(run)

    def _draw_bar(self, run: Run) -> None:
        self._due_at = monotonic() + _BAR_SECONDS
        self._bar.update(
            self._bar.task_ids[0],
            total=run.total_steps,
            completed=run.step,
            description=_describe_progress(run.metrics, self._length),
            refresh=True,
        )

    def _describe_end(self, run: Run) -> str:
        """Return the launch's last line, which says how it ended."""
        fingerprint = ""
        if self._fingerprints.latest:
            fingerprint = f" The weights' fingerprint is {self._fingerprints.latest}."
        if run.status != "finished":
            return f"Interrupted and saved at step {run.step}.{fingerprint} Run the same command to continue."

        text = f"Finished at step {run.step}."
        if self._debug:
            return text
        best = self._validation.best()
        if best:
            text += f" The best {best['metric']} was {best['value']:.4g}, at step {best['step']}."
            if not RunFolder(run.run_dir).checkpoint(best["step"]).exists():
                text += " Its checkpoint was not kept, since checkpoint.keep_best is 0."
        return f"{text}{fingerprint} The run is in {run.run_dir}."


def _describe_progress(metrics: Mapping[str, float], length: RunLength) -> str:
    """Return the loss, the learning rate, the speed and the time left, as far as they are known."""
    if "train/loss" not in metrics:
        return ""
    fields = [f"loss {metrics['train/loss']:.4g}", f"lr {metrics['train/lr']:.2e}"]
    if "train/reward" in metrics:  # which says more than the loss of a policy's own samples
        fields.insert(1, f"reward {metrics['train/reward']:.4g}")
    steps_per_second = metrics.get("perf/steps_per_second")
    if steps_per_second:
        unit = "tokens" if "perf/tokens_per_second" in metrics else "samples"
        units_per_second = metrics[f"perf/{unit}_per_second"]
        fields.append(f"{units_per_second:,.0f} {unit}/s")
        work_left = length.work_left()
        if work_left is not None:
            fields.append(f"{console.duration(work_left / steps_per_second)} left")
    return "  ".join(fields)
