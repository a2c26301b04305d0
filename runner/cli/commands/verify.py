"""`lockstep verify`: does the user's own task keep the promise? Short trials are run, and compared."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

from runner.cli.commands.traces import Difference, Recorder, Trace, first_difference
from runner.cli.commands.trial import run_trial
from runner.config.schema import Config
from runner.runtime import console
from runner.runtime.errors import InputError

_EPOCH_STEPS = 2  # so that what happens at an epoch's start and end is tried too
_UNSEEDED = "a generator that is not seeded, such as a new np.random.default_rng(), the clock, or a set's order"
_CAUSES = {
    ("repeat", "data"): f"The data draws from {_UNSEEDED}. Use the global generators of torch, NumPy or random.",
    ("repeat", "task"): f"The task draws from {_UNSEEDED}, or uses a kernel that is not deterministic.",
    ("repeat", "validation"): f"The validation data or a metric draws from {_UNSEEDED}.",
    ("resume", "data"): (
        "The data has state that a resume does not bring back, such as a counter. "
        "For a stream, correct its state_dict or set data.replay. Else keep that state with run.keep."
    ),
    ("resume", "task"): (
        "The task or a callback has state outside its state_dict, such as a counter, a plain tensor, or a "
        "number that a handler sets just once. "
        "Make it a buffer, or keep it with run.keep."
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
        trials = _Trials(config, steps, processes, Path(scratch))
        agree = all([trials.resumed(), trials.elsewhere()]) and trials.recut()
    for warning in trials.warnings:
        console.say(warning)
    return agree


class _Trials:
    """They share a micro-batch size, so that a difference has one cause. The last tells whether that size matters."""

    def __init__(self, config: Config, steps: int, processes: int, scratch: Path) -> None:
        self._config, self._steps, self._processes, self._scratch = config, steps, processes, scratch
        data = config.data
        self._size = data.micro_batch_size or (data.batch_size and math.ceil(data.batch_size / processes))
        self.warnings: dict[str, None] = {}  # of all trials, in order
        self._repeats = True  # whether the same launch gives the same result twice
        self._straight = self._run("straight", 1)
        self._about = self._straight.checkpoint["about"]
        round_off = 1e-4 if self._about["config"]["train"]["precision"] == "fp32" else 2e-2
        self._tolerance = 0.0 if config.train.exact else round_off
        console.say(f"straight through: {self._straight.step} steps")

    def resumed(self) -> bool:
        stopped_at = self._run("resumed", 1, halfway=True).step
        difference = first_difference(self._straight, self._run("resumed", 1), tolerance=0.0)
        if difference:
            self._repeats = difference.step > stopped_at and not first_difference(
                self._straight, self._run("again", 1), 0.0
            )
        return _report(f"stopped at step {stopped_at} and resumed", difference, "resume" if self._repeats else "repeat")

    def elsewhere(self) -> bool:
        gpus = torch.cuda.device_count() if self._config.train.device != "cpu" else 0
        count = min(self._processes, gpus or self._processes)
        title = f"on {console.counted(count, 'process')} with a loader worker{', bit for bit' * (not self._tolerance)}"
        changes: dict[str, Any] = {"data.workers": 1, "data.micro_batch_size": self._about["micro_batch_size"]}
        try:
            difference = first_difference(self._straight, self._run("moved", count, **changes), self._tolerance)
        except InputError as error:
            console.say(f"{title}: REFUSED\n  {error}")
            return False
        if not (difference and self._repeats):
            return _report(title, difference, "repeat")
        by_worker = count == 1 or first_difference(self._straight, self._run("worker", 1, **changes), 0.0)
        return _report(title, difference, "worker" if by_worker else "processes")

    def recut(self) -> bool:
        """Left unset, the size is a process's share, so a run on other processes would have another."""
        own = self._about["micro_batch_size"]
        if self._config.data.micro_batch_size or self._processes == 1 or own in (None, 1):
            return True
        changes: dict[str, Any] = {"data.micro_batch_size": None if self._size else math.ceil(own / self._processes)}
        trial = self._run("recut", 1, **changes)
        difference = first_difference(self._straight, trial, self._tolerance, same_cut=False)
        sizes = own / trial.checkpoint["about"]["micro_batch_size"]
        is_sum = difference and difference.ratio and math.isclose(difference.ratio, sizes, rel_tol=0.2)
        title = "with the micro-batch size of another process count"
        return _report(title, difference, "size", _CAUSES["size", "sum"] if is_sum else None)

    def _run(self, name: str, processes: int, halfway: bool = False, **changes: Any) -> Trace:
        recorder = {"_target_": f"{Recorder.__module__}.Recorder", "steps": self._steps, "halfway": halfway}
        common = {
            **{"train.deterministic": True, "data.micro_batch_size": self._size, "data.workers": 0},
            **{"train.steps": self._config.train.steps or max(1000, self._steps), "train.epochs": None},
            "train.tokens": None,
            **{"train.steps_per_epoch": _EPOCH_STEPS, "eval.every_steps": None, "data.limit_val": 2},
            "callbacks": [*self._config.callbacks, recorder],
        }
        trace = Trace(run_trial(self._config, self._scratch / name, processes, common | changes))
        self.warnings |= dict.fromkeys(trace.warnings if name in ("straight", "moved") else ())
        return trace


def _report(trial: str, difference: Difference | None, kind: str, cause: str | None = None) -> bool:
    if difference is None:
        console.say(f"{trial}: agrees")
    else:
        cause = cause or _CAUSES.get((kind, difference.at_fault), _CAUSES[kind, "task"])
        console.say(f"{trial}: DIFFERS at step {difference.step}, first in {difference.what}\n  Likely cause: {cause}")
    return difference is None
