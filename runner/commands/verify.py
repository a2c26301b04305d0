"""`lockstep verify`: does the user's own task keep the promise?"""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

from runner import console
from runner.checkpoint.format import Checkpoint
from runner.commands.trial import run_trial
from runner.config.schema import Config
from runner.folder.files import RunFolder, read_lines

_UNSEEDED = "a generator of its own that is not seeded, such as np.random.default_rng(), the clock, or a set's order"
_CAUSES = {
    ("repeat", "batch"): f"The data draws from {_UNSEEDED}. Use the global generators of torch, NumPy or random.",
    ("repeat", "model"): f"The task draws from {_UNSEEDED}, or uses a kernel that is not deterministic.",
    (
        "resume",
        "batch",
    ): "The data has state that a resume does not bring back, such as a counter or its own generator. "
    "Use the global generators; for a stream, correct its state_dict or set data.replay.",
    (
        "resume",
        "model",
    ): "The task or a callback has state outside its state_dict, such as a counter or a plain tensor. "
    "Make it a buffer, or keep it with run.keep.",
    ("layout", "batch"): "A sample depends on the rank, the worker, or the samples read before it.",
    ("layout", "model"): "The task depends on the rank, or on the passes that its process made before, as through a "
    "counter or a buffer that its forward both reads and writes.",
}


def verify(config: Config, steps: int, processes: int) -> bool:
    data, gpus = config.data, torch.cuda.device_count() if config.train.device != "cpu" else 0
    other = min(processes, gpus) if gpus else processes
    # Dropout and BatchNorm follow the micro-batch size, so all trials have the same.
    size = data.micro_batch_size or (data.batch_size and math.ceil(data.batch_size / processes))
    common = {"train.deterministic": True, "data.limit_val": 2, "data.micro_batch_size": size, "data.workers": 0}

    with tempfile.TemporaryDirectory(prefix="lockstep-verify-") as scratch:

        def trial(name: str, count: int, halfway: bool = False, **changes: Any) -> RunFolder:
            recorder = {"_target_": "runner.commands.probes.Recorder", "steps": steps, "halfway": halfway}
            return run_trial(
                config, Path(scratch, name), count, common | changes | {"callbacks": [*config.callbacks, recorder]}
            )

        straight = trial("straight", 1)
        last = _last(straight)
        console.say(f"straight through: {last['state/progress']['step']} steps")
        stopped_at = trial("resumed", 1, halfway=True).checkpoint_steps()[-1]
        resumed = _first_difference(straight, trial("resumed", 1), 0.0)
        _report(
            f"stopped at step {stopped_at} and resumed",
            resumed,
            "repeat" if resumed and resumed[0] <= stopped_at else "resume",
        )

        layout = {"data.workers": 1, "data.micro_batch_size": last["about"]["micro_batch_size"]}
        tolerance = 1e-4 if last["about"]["config"]["train"]["precision"] == "fp32" else 2e-2
        moved = _first_difference(straight, trial("moved", other, False, **layout), tolerance)
        repeats = not resumed or resumed[0] > stopped_at
        _report(
            f"on {other} process{'es' * (other > 1)} with a loader worker", moved, "layout" if repeats else "repeat"
        )
    return not resumed and not moved


def _report(trial: str, difference: tuple[int, str, str] | None, kind: str) -> None:
    if difference is None:
        console.say(f"{trial}: agrees")
    else:
        step, where, what = difference
        console.say(f"{trial}: DIFFERS at step {step}, first in {what}\n  Likely cause: {_CAUSES[kind, where]}")


def _first_difference(expected: RunFolder, actual: RunFolder, tolerance: float) -> tuple[int, str, str] | None:
    """The step, whether the data or the model is at fault, and what differs."""
    batches, lines = (_batches(expected), _batches(actual)), (_values(expected), _values(actual))
    for step in sorted(batches[0]):
        if batches[0][step] != batches[1].get(step):
            return step, "batch", "the batch"
        for name in ("train/loss", "train/grad_norm", "train/lr"):
            one, other = (each.get((step, name)) for each in lines)
            if one != other and (one is None or other is None or abs(one - other) > tolerance * max(1, abs(one))):
                return step, "model", f"{name} ({one} against {other})"
    reference, candidate = _last(expected), _last(actual)
    for name in (name for name in reference if name.startswith("model/")):
        if gap := _gap(name, reference, candidate, tolerance):
            return max(batches[0]), "model", f"the tensor {name.removeprefix('model/')} (by {gap:.3g})"
    return None


def _gap(name: str, reference: Checkpoint, candidate: Checkpoint, tolerance: float) -> float:
    one, other = reference[name], candidate[name]
    if not isinstance(one, torch.Tensor) or not one.numel():
        return 0.0
    gaps = (one.double() - other.double()).abs().nan_to_num()
    if tolerance:
        if name.removeprefix("model/") in reference["about"]["buffers"]:  # rank zero's, which saw other micro-batches
            return 0.0
        # Where the true gradient is zero, Adam blows round-off up to a whole step, to no effect on the model.
        for optimizer in reference["about"]["optimizers"]:
            if (key := f"optimizer/{optimizer}/{name.removeprefix('model/')}/exp_avg_sq") in reference:
                gaps = gaps * (reference[key].sqrt() > 1e-3 * tolerance)
    return float(gaps.max()) if gaps.max() > tolerance else 0.0


def _last(folder: RunFolder) -> Checkpoint:
    return Checkpoint(folder.checkpoint(folder.checkpoint_steps()[-1]))


def _batches(folder: RunFolder) -> dict[int, list[str]]:
    digests: dict[int, list[str]] = {}
    for path in folder.path.glob("batches-*.jsonl"):
        for line in read_lines(path):
            digests[line["step"]] = sorted(digests.get(line["step"], []) + line["digests"])
    return digests


def _values(folder: RunFolder) -> dict[tuple[int, str], float | None]:
    return {(line["step"], name): value for line in read_lines(folder.metrics) for name, value in line.items()}
