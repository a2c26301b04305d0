"""What a trial of `verify` left behind, and where two of them first differ."""

from typing import Literal, NamedTuple

import torch

from runner.checkpoint.entries import within
from runner.checkpoint.format import Checkpoint
from runner.folder.files import RunFolder, read_lines


class Trace:
    def __init__(self, folder: RunFolder) -> None:
        self.step = folder.checkpoint_steps()[-1]
        self.checkpoint = Checkpoint(folder.checkpoint(self.step))
        self.values = {(line["step"], name): line[name] for line in read_lines(folder.metrics) for name in line}
        self.digests: dict[int, list[str]] = {}  # of each step's micro-batches, whichever process had them
        for path in folder.path.glob("batches-*.jsonl"):
            for line in read_lines(path):
                self.digests[line["step"]] = sorted(self.digests.get(line["step"], []) + line["digests"])


class Difference(NamedTuple):
    step: int
    at_fault: Literal["data", "task"]
    what: str


def first_difference(expected: Trace, actual: Trace, tolerance: float, same_cut: bool = True) -> Difference | None:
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
