"""`lockstep verify`: does the user's own task keep the promise? Short trials are run, and compared."""

import hashlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.cli.commands.trial import run_trial
from runner.config.schema import Config
from runner.data.nested import tensors_in
from runner.runtime import console
from runner.runtime.run_folder import RunFolder, read_lines
from runner.trainer.events import Callback
from runner.trainer.run import Run

_UNSEEDED = "a generator of its own that is not seeded, such as np.random.default_rng(), the clock, or a set's order"
_CAUSES = {
    ("repeat", "data"): f"The data draws from {_UNSEEDED}. Use the global generators of torch, NumPy or random.",
    ("repeat", "task"): f"The task draws from {_UNSEEDED}, or uses a kernel that is not deterministic.",
    ("resume", "data"): (
        "The data has state that a resume does not bring back, such as a counter or its own generator. "
        "Use the global generators; for a stream, correct its state_dict or set data.replay."
    ),
    ("resume", "task"): (
        "The task or a callback has state outside its state_dict, such as a counter or a plain tensor. "
        "Make it a buffer, or keep it with run.keep."
    ),
    ("layout", "data"): "A sample depends on the rank, the worker, or the samples read before it.",
    ("layout", "task"): (
        "The task depends on the rank, or on the forward calls that its process made before, as through a counter or a "
        "buffer that its forward both reads and writes."
    ),
    ("size", "task"): (
        "Dropout, BatchNorm, a random collate function or a loss that compares samples sees one micro-batch at a time. "
        "Set data.micro_batch_size. If the task has none of these, its weight() is not what its loss is a mean over."
    ),
}


def verify(config: Config, steps: int, processes: int) -> bool:
    """Run the trials, say how each compares with the first, and return whether all agree."""
    gpus = torch.cuda.device_count() if config.train.device != "cpu" else 0
    others = min(processes, gpus) if gpus else processes
    # These trials share a micro-batch size, so that a difference has one cause. The last tells whether it matters.
    size = config.data.micro_batch_size or (config.data.batch_size and math.ceil(config.data.batch_size / processes))
    common = {"train.deterministic": True, "data.limit_val": 2, "data.micro_batch_size": size, "data.workers": 0}

    with tempfile.TemporaryDirectory(prefix="lockstep-verify-") as scratch:

        def trial(name: str, count: int, halfway: bool = False, **changes: Any) -> Trace:
            recorder = {"_target_": f"{__name__}.Recorder", "steps": steps, "halfway": halfway}
            changes = common | changes | {"callbacks": [*config.callbacks, recorder]}
            return Trace(run_trial(config, Path(scratch, name), count, changes))

        straight = trial("straight", 1)
        console.say(f"straight through: {straight.step} steps")

        stopped_at = trial("resumed", 1, halfway=True).step
        resumed = first_difference(straight, trial("resumed", 1), tolerance=0.0)
        repeats = not resumed or resumed.step > stopped_at  # else it differed before it was stopped at all
        _report(f"stopped at step {stopped_at} and resumed", resumed, "resume" if repeats else "repeat")

        about = straight.checkpoint["about"]
        layout: dict[str, Any] = {"data.workers": 1, "data.micro_batch_size": about["micro_batch_size"]}
        tolerance = 1e-4 if about["config"]["train"]["precision"] == "fp32" else 2e-2
        elsewhere = trial("moved", others, **layout)
        moved = first_difference(straight, elsewhere, tolerance)
        _report(
            f"on {console.counted(others, 'process')} with a loader worker", moved, "layout" if repeats else "repeat"
        )
        if not moved and (buffers := differing_buffers(straight, elsewhere, tolerance)):
            console.say(
                f"  But for {buffers[0]}: buffers are rank zero's, so they and validation follow the process count."
            )
        if resumed or moved:
            return False

        # Left unset, the size is a process's share, so a run on other processes would have another.
        if config.data.micro_batch_size or processes == 1 or (own := about["micro_batch_size"]) in (None, 1):
            return True
        resized: dict[str, Any] = {"data.micro_batch_size": None if size else math.ceil(own / processes)}
        recut = first_difference(straight, trial("recut", 1, **resized), tolerance, same_cut=False)
        _report("with the micro-batch size of another process count", recut, "size")
        return not recut


def _report(trial: str, difference: "Difference | None", kind: str) -> None:
    if difference is None:
        console.say(f"{trial}: agrees")
    else:
        cause = _CAUSES[kind, difference.at_fault]
        console.say(f"{trial}: DIFFERS at step {difference.step}, first in {difference.what}\n  Likely cause: {cause}")


class Trace:
    """What a trial left behind: its last checkpoint, its logged values and its batches' digests."""

    def __init__(self, folder: RunFolder) -> None:
        self.step = folder.checkpoint_steps()[-1]
        self.checkpoint = Checkpoint(folder.checkpoint(self.step))
        self.values = {(line["step"], name): line[name] for line in read_lines(folder.metrics) for name in line}
        self.digests: dict[int, list[str]] = {}  # of each step's micro-batches, whichever process had them
        for path in folder.path.glob("batches-*.jsonl"):
            for line in read_lines(path):
                self.digests[line["step"]] = sorted(self.digests.get(line["step"], []) + line["digests"])


class Difference(NamedTuple):
    """The first place where two trials differ."""

    step: int
    at_fault: Literal["data", "task"]
    what: str


def first_difference(expected: Trace, actual: Trace, tolerance: float, same_cut: bool = True) -> Difference | None:
    """Compare two trials step by step. Their batches only compare if they have the `same_cut`."""
    for step in sorted(expected.digests):
        if same_cut and expected.digests[step] != actual.digests.get(step):
            return Difference(step, "data", "the batch")
        for name in ("train/loss", "train/grad_norm", "train/lr"):
            one, other = expected.values.get((step, name)), actual.values.get((step, name))
            if one != other and (one is None or other is None or abs(one - other) > tolerance * max(1, abs(one))):
                return Difference(step, "task", f"{name} ({one} against {other})")
    # Buffers are rank zero's, which in another layout saw other micro-batches.
    excused = expected.checkpoint["about"]["buffers"] if tolerance else ()
    for name in within(expected.checkpoint, "model/"):
        if name not in excused and (gap := _gap(name, expected.checkpoint, actual.checkpoint, tolerance)) > tolerance:
            return Difference(expected.step, "task", f"the tensor {name} (by {gap:.3g})")
    return None


def differing_buffers(expected: Trace, actual: Trace, tolerance: float) -> list[str]:
    """The buffers in which two trials end further apart than `tolerance`."""
    saved = [name for name in expected.checkpoint["about"]["buffers"] if f"model/{name}" in expected.checkpoint]
    return [name for name in saved if _gap(name, expected.checkpoint, actual.checkpoint, tolerance) > tolerance]


def _gap(name: str, expected: Checkpoint, actual: Checkpoint, tolerance: float) -> float:
    one, other = expected[f"model/{name}"], actual[f"model/{name}"]
    if not isinstance(one, torch.Tensor) or not one.numel():
        return 0.0
    gaps = (one.double() - other.double()).abs().nan_to_num()
    if tolerance:
        # Where the true gradient is zero, Adam blows round-off up to a whole step, to no effect on the model.
        for optimizer in expected["about"]["optimizers"]:
            if (key := f"optimizer/{optimizer}/{name}/exp_avg_sq") in expected:
                gaps = gaps * (expected[key].sqrt() > 1e-3 * tolerance)
    return float(gaps.max())


class Recorder(Callback):
    """Writes a digest of each micro-batch, and interrupts the run after `steps`, or half of them."""

    def __init__(self, steps: int, halfway: bool) -> None:
        self._steps, self._halfway = steps, halfway

    def before_step(self, run: Run) -> None:
        with (run.run_dir / f"batches-{run.rank}.jsonl").open("a") as file:
            file.write(json.dumps({"step": run.step + 1, "digests": [_digest(data) for data in run.batch]}) + "\n")

    def after_step(self, run: Run) -> None:
        steps = min(self._steps, run.total_steps or self._steps)
        if run.step == (steps // 2 if self._halfway else steps):
            run.interrupt()


def _digest(data: Any) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(data):
        digest.update(tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
