"""`lockstep verify`: short trials of a config, which must give the same model however they are run."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

from runner.cli.commands.trial import run_trial, trial_warnings
from runner.cli.compare.traces import Difference, Recorder, Trace, first_difference
from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.errors import InputError

_EPOCH_STEPS = 2  # so that what happens at an epoch's start and end is tried too
_FP32_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 2e-2

_UNSEEDED = "a generator that is not seeded, such as a new np.random.default_rng(), the clock, or a set's order"
# The likely cause of a difference, by what the trial varied and by the part that is at fault.
_CAUSES = {
    ("repeat", "data"): f"The data draws from {_UNSEEDED}. Use the global generators of torch, NumPy or random.",
    ("repeat", "task"): f"The task draws from {_UNSEEDED}, or uses a kernel that is not deterministic.",
    ("repeat", "validation"): f"The validation data or a metric draws from {_UNSEEDED}.",
    ("resume", "data"): (
        "The data has state that a resume does not bring back, such as a counter. "
        "For a stream, correct its state_dict or set data.replay. Else keep that state with run.keep."
    ),
    ("resume", "task"): (
        "The task or a callback has state that no checkpoint holds, such as a global variable, a function that a "
        "handler sets, or a callback's counter. Set it in before_run, or keep it with run.keep."
    ),
    ("resume", "validation"): "The validation data or a metric keeps state from one validation to the next.",
    ("worker", "data"): "A sample depends on the loader's worker, or on something that changes while workers run.",
    ("worker", "task"): "The task and the data share state, which a loader worker has only a copy of.",
    ("worker", "validation"): "A validation sample depends on the loader's worker.",
    ("processes", "data"): "A sample depends on the rank, or on the samples that its process read before it.",
    ("processes", "task"): (
        "The task depends on the rank, or on the forward calls that its process made before, as through a counter, a "
        "queue, or a buffer that forward both reads and writes."
    ),
    ("processes", "buffer"): (
        "Forward calls change this buffer, and rank zero's value is kept, which has seen only its own micro-batches."
    ),
    ("processes", "validation"): (
        "A metric is gathered by hand on each process. Return it from forward, or put a torchmetrics one in "
        "task.metrics."
    ),
    ("size", "sum"): "The loss is a sum over the micro-batch. Return the mean, as with reduction='mean'.",
    ("size", "buffer"): "This buffer, such as BatchNorm's, sees one micro-batch at a time. Set data.micro_batch_size.",
    ("size", "task"): (
        "Dropout, BatchNorm, a random collate function or a loss that compares samples sees one micro-batch at a time. "
        "Set data.micro_batch_size. If the task has none of these, its weight() is not what its loss is a mean over."
    ),
}


def verify(config: Config, steps: int, processes: int) -> bool:
    """Run the trials, say how each compares with the first, and return whether all agree."""
    with tempfile.TemporaryDirectory(prefix="lockstep-verify-") as scratch:
        verifier = _Verifier(config, steps, processes, Path(scratch))
        resume_agrees = verifier.check_resume()
        layout_agrees = verifier.check_other_layout()
        agrees = resume_agrees and layout_agrees
        if agrees:
            agrees = verifier.check_other_micro_batch_size()
    for warning in dict.fromkeys(verifier.warnings):
        console.say(warning)
    return agrees


class _Verifier:
    """Trains the config straight through on one process, and compares other trials with that one.

    Each check prints its verdict, and returns whether its trial agrees. The trials share a micro-batch size, so that
    a difference has one cause. Only the last check varies it.
    """

    def __init__(self, config: Config, steps: int, processes: int, scratch: Path) -> None:
        self._config = config
        self._steps = steps
        least = config.train.parallel.least_processes
        self._processes = math.ceil(processes / least) * least
        self._scratch = scratch
        self._is_repeatable = True  # whether the same launch gives the same result twice

        self._micro_batch_size = config.data.fixed_micro_batch_size
        if not self._micro_batch_size and config.data.batch_size:
            self._micro_batch_size = math.ceil(config.data.batch_size / processes)

        self._straight = self._run("straight")
        self.warnings = trial_warnings(scratch / "straight")
        console.say(f"straight through: {self._straight.step} steps")

        if config.train.exact and least == 1:
            self._tolerance = 0.0
        elif self._straight.checkpoint["about"]["config"]["train"]["precision"] == "fp32":
            self._tolerance = _FP32_TOLERANCE
        else:
            self._tolerance = _HALF_PRECISION_TOLERANCE

    def check_resume(self) -> bool:
        """Stop a trial halfway, and resume it."""
        stopped_at = self._run("resumed", halfway=True).step
        difference = first_difference(self._straight, self._run("resumed"), tolerance=0.0)

        # The resume is to blame only if the trials agree until then, and a second straight trial agrees throughout.
        if difference and difference.step <= stopped_at:
            self._is_repeatable = False
        elif difference:
            self._is_repeatable = first_difference(self._straight, self._run("again"), tolerance=0.0) is None

        varied = "resume" if self._is_repeatable else "repeat"
        return _report(f"stopped at step {stopped_at} and resumed", difference, varied)

    def check_other_layout(self) -> bool:
        """Run a trial on several processes, each with a loader worker."""
        processes = self._processes
        if self._config.train.device != "cpu" and torch.cuda.device_count():
            processes = min(processes, torch.cuda.device_count())
        title = f"on {console.counted(processes, 'process')} with a loader worker"
        if not self._tolerance:
            title += ", bit for bit"

        changes = {"data.workers": 1, "data.micro_batch_size": _micro_batch_size_of(self._straight)}
        try:
            moved = self._run("moved", processes, changes)
            self.warnings += trial_warnings(self._scratch / "moved")
            difference = first_difference(self._straight, moved, self._tolerance)
        except InputError as error:
            console.say(f"{title}: REFUSED\n  {error}")
            return False

        if difference is None or not self._is_repeatable:
            return _report(title, difference, "repeat")
        # Two things have changed. The worker is to blame if it makes a difference on one process too.
        if processes == 1 or first_difference(self._straight, self._run("worker", changes=changes), tolerance=0.0):
            return _report(title, difference, "worker")
        cause = None
        if self._config.train.parallel.least_processes > 1 and difference.at_fault == "task":
            cause = f"Dropout draws other masks in a split model. If there is none: {_CAUSES['processes', 'task']}"
        return _report(title, difference, "processes", cause)

    def check_other_micro_batch_size(self) -> bool:
        """Run a trial with the micro-batch size that another number of processes would have.

        That applies only if the config leaves the size unset, which makes it one process's share of the batch.
        """
        straight_size = _micro_batch_size_of(self._straight)
        if self._config.data.fixed_micro_batch_size or self._processes == 1 or straight_size in (None, 1):
            return True

        # The straight trial had a share of the batch if the config gives the batch's size, and else all of it.
        other_size = None if self._micro_batch_size else math.ceil(straight_size / self._processes)
        recut = self._run("recut", changes={"data.micro_batch_size": other_size})
        difference = first_difference(self._straight, recut, self._tolerance, compare_batches=False)

        cause = None
        size_ratio = straight_size / _micro_batch_size_of(recut)
        if difference and difference.loss_ratio and math.isclose(difference.loss_ratio, size_ratio, rel_tol=0.2):
            cause = _CAUSES["size", "sum"]
        return _report("with the micro-batch size of another process count", difference, "size", cause)

    def _run(
        self, name: str, processes: int = 1, changes: dict[str, Any] | None = None, halfway: bool = False
    ) -> Trace:
        """Run the trial `name`, or resume it, and return what it left behind."""
        recorder = {"_target_": f"{Recorder.__module__}.Recorder", "steps": self._steps, "halfway": halfway}
        settings: dict[str, Any] = {
            "train.deterministic": True,
            "train.steps_per_epoch": _EPOCH_STEPS,
            "data.micro_batch_size": self._micro_batch_size,
            "data.workers": 0,
            "data.limit_val": 2,
            "eval.every_steps": None,
            "callbacks": [*self._config.callbacks, recorder],
        }
        if processes % self._config.train.parallel.least_processes:
            settings["train.parallel"] = {}
        if changes:
            settings.update(changes)
        # The schedule is that of a whole run, which the recorder interrupts.
        total_steps = self._config.train.steps or max(1000, self._steps)
        return Trace(run_trial(self._config, self._scratch / name, total_steps, processes, settings))


def _micro_batch_size_of(trace: Trace) -> Any:
    """Return the micro-batch size that a trial ran with, or None if its data comes in batches already."""
    return trace.checkpoint["about"]["micro_batch_size"]


def _report(title: str, difference: Difference | None, varied: str, cause: str | None = None) -> bool:
    """Print a trial's verdict, and return whether it agrees. `varied` picks the likely cause, unless one is given."""
    if difference is None:
        console.say(f"{title}: agrees")
        return True
    if cause is None:
        cause = _CAUSES.get((varied, difference.at_fault), _CAUSES[varied, "task"])
    console.say(f"{title}: DIFFERS at step {difference.step}, first in {difference.what}\n  Likely cause: {cause}")
    return False
