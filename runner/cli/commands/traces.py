"""What `verify`'s trials leave behind, and the first place where two of them differ."""

import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.data.nested import tensors_in
from runner.runtime.events import Callback
from runner.runtime.run_folder import RunFolder, read_lines
from runner.trainer.run import Run

_TRAINING = ("train/loss", "train/grad_norm", "train/lr")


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


class Trace:
    """A trial's last checkpoint, its logged values, its batches' digests and its warnings."""

    def __init__(self, folder: RunFolder) -> None:
        self.step = folder.checkpoint_steps()[-1]
        self.checkpoint = Checkpoint(folder.checkpoint(self.step))
        self.values = {(line["step"], name): line[name] for line in read_lines(folder.metrics) for name in line}
        self.digests: dict[int, list[str]] = {}  # of each step's micro-batches, whichever process had them
        for path in folder.path.glob("batches-*.jsonl"):
            for line in read_lines(path):
                self.digests[line["step"]] = sorted(self.digests.get(line["step"], []) + line["digests"])
        printed = folder.path.with_suffix(".log").read_text(errors="replace").splitlines()
        self.warnings = [line for line in printed if line.startswith("warning: ")]


class Difference(NamedTuple):
    """The first place where two trials differ."""

    step: int
    at_fault: Literal["data", "task", "buffer", "validation"]
    what: str
    ratio: float | None = None  # of the two losses, if it is those that differ


def first_difference(expected: Trace, actual: Trace, tolerance: float, same_cut: bool = True) -> Difference | None:
    """Compare two trials step by step. Their batches only compare if they have the `same_cut`."""
    buffers = {*expected.checkpoint["about"]["buffers"], *expected.checkpoint["about"]["late_buffers"]}
    gaps = {name: _gaps(name, expected, actual, tolerance) for name in within(expected.checkpoint, "model/")}
    # A weight that round-off alone has moved, such as a bias before BatchNorm, moves the statistics after it too.
    slack = 2 * max(
        (whole for name, (gap, whole) in gaps.items() if name not in buffers and gap <= tolerance), default=0
    )
    apart = {name: gap for name, (gap, _) in gaps.items() if gap > tolerance + slack * (name in buffers)}
    in_validation = None
    for step in sorted(expected.digests):
        if same_cut and expected.digests[step] != actual.digests.get(step):
            return Difference(step, "data", "the batch")
        if found := _in_values(expected, actual, step, _TRAINING, tolerance):
            return found
        # In 16 bits, round-off flips predictions, and so moves a metric such as the accuracy by a whole sample.
        names = [name for at, name in expected.values if at == step and name.startswith("val/")]
        names = [name for name in names if tolerance < 1e-3 or name.endswith("/loss")]
        in_validation = in_validation or _in_values(expected, actual, step, names, tolerance + slack)
    for name in sorted(apart, key=lambda name: name not in buffers)[:1]:
        only_buffers = apart.keys() <= buffers
        return Difference(
            expected.step, "buffer" if only_buffers else "task", f"the tensor {name} (by {apart[name]:.3g})"
        )
    if not tolerance and expected.checkpoint["about"]["fingerprint"] != actual.checkpoint["about"]["fingerprint"]:
        return Difference(expected.step, "task", "the weights' fingerprint")  # as with NaN, or the sign of a zero
    return in_validation and in_validation._replace(at_fault="validation")


def _in_values(expected: Trace, actual: Trace, step: int, names: Iterable[str], tolerance: float) -> Difference | None:
    for name in names:
        one, other = expected.values.get((step, name)), actual.values.get((step, name))
        if one != other and (one is None or other is None or abs(one - other) > tolerance * max(1, abs(one))):
            ratio = one / other if name == "train/loss" and one and other else None
            return Difference(step, "task", f"{name} ({one} against {other})", ratio)
    return None


def _gaps(name: str, expected: Trace, actual: Trace, tolerance: float) -> tuple[float, float]:
    """How far two trials' tensors are apart where that is not round-off's doing, and anywhere."""
    key = f"model/{name}"
    one, other = expected.checkpoint[key], actual.checkpoint.get(key)
    if not isinstance(one, torch.Tensor) or not one.numel():
        return 0.0, 0.0
    if other is None or one.shape != other.shape:
        return math.inf, math.inf
    counted = gaps = (one.double() - other.double()).abs().nan_to_num()
    # Where the true gradient is zero, Adam blows round-off up to a whole step, to no effect on the model.
    for optimizer in expected.checkpoint["about"]["optimizers"] if tolerance else ():
        if (key := f"optimizer/{optimizer}/{name}/exp_avg_sq") in expected.checkpoint:
            counted = counted * (expected.checkpoint[key].sqrt() > 1e-3 * tolerance)
    return float(counted.max()), float(gaps.max())
