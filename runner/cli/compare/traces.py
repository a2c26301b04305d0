"""What a trial of `lockstep verify` leaves behind, and the first place where two trials differ."""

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

_TRAINING_METRICS = ("train/loss", "train/grad_norm", "train/lr")


class Recorder(Callback):
    """Writes a digest of each micro-batch to the run folder, and ends the trial.

    Args:
        steps: The step after which the run is interrupted.
        halfway: Whether to interrupt it after half of those steps instead.
    """

    def __init__(self, steps: int, halfway: bool) -> None:
        self._steps = steps
        self._halfway = halfway

    def before_step(self, run: Run) -> None:
        line = {"step": run.step + 1, "digests": [_digest(micro_batch) for micro_batch in run.batch]}
        parallel = run.config.train.parallel
        if run.rank % (parallel.context * parallel.tensor):  # the first of its team has the same
            return
        with (run.run_dir / f"batches-{run.rank}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def after_step(self, run: Run) -> None:
        last_step = min(self._steps, run.total_steps or self._steps)
        if self._halfway:
            last_step //= 2
        if run.step == last_step:
            run.interrupt()


def _digest(micro_batch: Any) -> str:
    """Return a digest of a micro-batch's tensors, whatever their order: a dict's may follow that of a set."""
    digests = []
    for tensor in tensors_in(micro_batch):
        dense = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.detach().reshape(-1))
        digests.append(hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


class Trace:
    """What one trial left in its run folder.

    Attributes:
        step: The trial's last step.
        checkpoint: The checkpoint of that step.
        metrics: The logged values, by step and name.
        digests: The sorted digests of each step's micro-batches, whichever process had them.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.step = folder.checkpoint_steps()[-1]
        self.checkpoint = Checkpoint(folder.checkpoint(self.step))

        self.metrics: dict[int, dict[str, Any]] = {}
        for line in read_lines(folder.metrics):
            self.metrics.setdefault(line["step"], {}).update(line)

        self.digests: dict[int, list[str]] = {}
        for path in folder.path.glob("batches-*.jsonl"):
            for line in read_lines(path):
                self.digests.setdefault(line["step"], []).extend(line["digests"])
        for digests in self.digests.values():
            digests.sort()


class Difference(NamedTuple):
    """The first place where two trials differ."""

    step: int
    at_fault: Literal["data", "task", "buffer", "validation"]
    what: str
    loss_ratio: float | None = None  # only if it is the training losses that differ


class _TensorGap(NamedTuple):
    """The largest difference between a tensor's elements in two trials."""

    significant: float  # among the elements that more than round-off has moved
    overall: float


def first_difference(
    expected: Trace, actual: Trace, tolerance: float, compare_batches: bool = True
) -> Difference | None:
    """Return the first difference between two trials, or None if they agree.

    A difference in validation is returned only if training agrees to the end, since it would follow from any other.

    Args:
        expected: The trial that sets the standard.
        actual: The trial to compare with it.
        tolerance: How far values may be apart. With 0, they must be equal.
        compare_batches: False if the trials cut their batches into different micro-batches.
    """
    about = expected.checkpoint["about"]
    buffers = {*about["buffers"], *about["late_buffers"]}
    gaps = {name: _tensor_gap(name, expected, actual, tolerance) for name in within(expected.checkpoint, "model/")}
    slack = _round_off_slack(gaps, buffers, tolerance)

    steps = sorted(expected.digests)
    for step in steps:
        if compare_batches and expected.digests[step] != actual.digests.get(step):
            return Difference(step, "data", "the batch")
        difference = _metric_difference(expected, actual, step, _TRAINING_METRICS, tolerance)
        if difference:
            return difference

    difference = _tensor_difference(expected.step, gaps, buffers, tolerance, slack)
    if difference:
        return difference

    # The gaps do not show a NaN, or the sign of a zero.
    if not tolerance and about["fingerprint"] != actual.checkpoint["about"]["fingerprint"]:
        return Difference(expected.step, "task", "the weights' fingerprint")

    for step in steps:
        names = _validation_metrics(expected, step, tolerance)
        difference = _metric_difference(expected, actual, step, names, tolerance + slack)
        if difference:
            return difference._replace(at_fault="validation")
    return None


def _round_off_slack(gaps: dict[str, _TensorGap], buffers: set[str], tolerance: float) -> float:
    """Return how much more than `tolerance` the buffers and the validation metrics may be apart.

    A weight that round-off alone has moved, such as a bias before BatchNorm, moves the statistics after it too.
    """
    largest = 0.0
    for name, gap in gaps.items():
        if name not in buffers and gap.significant <= tolerance:
            largest = max(largest, gap.overall)
    return 2 * largest


def _tensor_difference(
    step: int, gaps: dict[str, _TensorGap], buffers: set[str], tolerance: float, slack: float
) -> Difference | None:
    """Return the first buffer that is too far apart, or else the first such weight."""
    differing_buffers = []
    differing_weights = []
    for name, gap in gaps.items():
        if name in buffers:
            if gap.significant > tolerance + slack:
                differing_buffers.append(name)
        elif gap.significant > tolerance:
            differing_weights.append(name)

    differing = differing_buffers + differing_weights
    if not differing:
        return None
    what = f"the tensor {differing[0]} (by {gaps[differing[0]].significant:.3g})"
    return Difference(step, "task" if differing_weights else "buffer", what)


def _validation_metrics(trace: Trace, step: int, tolerance: float) -> list[str]:
    """Return the names of the validation metrics at `step` that can be held to `tolerance`."""
    names = [name for name in trace.metrics.get(step, {}) if name.startswith("val/")]
    if tolerance < 1e-3:
        return names
    # In 16 bits, round-off flips predictions, and so moves a metric such as the accuracy by a whole sample.
    return [name for name in names if name.endswith("/loss")]


def _metric_difference(
    expected: Trace, actual: Trace, step: int, names: Iterable[str], tolerance: float
) -> Difference | None:
    """Return the first of the metrics `names` that differs at `step`."""
    for name in names:
        expected_value = expected.metrics.get(step, {}).get(name)
        actual_value = actual.metrics.get(step, {}).get(name)
        if not _values_differ(expected_value, actual_value, tolerance):
            continue
        loss_ratio = None
        if name == "train/loss" and expected_value and actual_value:
            loss_ratio = expected_value / actual_value
        return Difference(step, "task", f"{name} ({expected_value} against {actual_value})", loss_ratio)
    return None


def _values_differ(expected: float | None, actual: float | None, tolerance: float) -> bool:
    if expected is None or actual is None:
        return expected != actual
    return abs(expected - actual) > tolerance * max(1, abs(expected))


def _tensor_gap(name: str, expected: Trace, actual: Trace, tolerance: float) -> _TensorGap:
    """Return how far the model's tensor `name` is apart in the two trials' last checkpoints."""
    expected_tensor = expected.checkpoint[f"model/{name}"]
    actual_tensor = actual.checkpoint.get(f"model/{name}")
    if not isinstance(expected_tensor, torch.Tensor) or not expected_tensor.numel():
        return _TensorGap(0.0, 0.0)
    if actual_tensor is None or expected_tensor.shape != actual_tensor.shape:
        return _TensorGap(math.inf, math.inf)

    gaps = (expected_tensor.double() - actual_tensor.double()).abs().nan_to_num()
    significant = gaps
    if tolerance:
        # Where the true gradient is zero, Adam blows round-off up to a whole step, to no effect on the model.
        for optimizer in expected.checkpoint["about"]["optimizers"]:
            key = f"optimizer/{optimizer}/{name}/exp_avg_sq"
            if key in expected.checkpoint:
                has_gradient = expected.checkpoint[key].sqrt() > 1e-3 * tolerance
                significant = significant * has_gradient
    return _TensorGap(float(significant.max()), float(gaps.max()))
