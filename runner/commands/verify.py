"""`lockstep verify`: does the user's own task keep the promise?"""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

from runner import console
from runner.commands.traces import Difference, Trace, differing_buffers, first_difference
from runner.commands.trial import run_trial
from runner.config.schema import Config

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
        "The task depends on the rank, or on the passes that its process made before, as through a counter or a "
        "buffer that its forward both reads and writes."
    ),
    ("size", "task"): (
        "Dropout, BatchNorm, a random collate function or a loss that compares samples sees one micro-batch at a time. "
        "Set data.micro_batch_size. If the task has none of these, its weight() is not what its loss is a mean over."
    ),
}


def verify(config: Config, steps: int, processes: int) -> bool:
    gpus = torch.cuda.device_count() if config.train.device != "cpu" else 0
    others = min(processes, gpus) if gpus else processes
    # These trials share a micro-batch size, so that a difference has one cause. The last tells whether it matters.
    size = config.data.micro_batch_size or (config.data.batch_size and math.ceil(config.data.batch_size / processes))
    common = {"train.deterministic": True, "data.limit_val": 2, "data.micro_batch_size": size, "data.workers": 0}

    with tempfile.TemporaryDirectory(prefix="lockstep-verify-") as scratch:

        def trial(name: str, count: int, halfway: bool = False, **changes: Any) -> Trace:
            recorder = {"_target_": "runner.commands.probes.Recorder", "steps": steps, "halfway": halfway}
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


def _report(trial: str, difference: Difference | None, kind: str) -> None:
    if difference is None:
        console.say(f"{trial}: agrees")
    else:
        cause = _CAUSES[kind, difference.at_fault]
        console.say(f"{trial}: DIFFERS at step {difference.step}, first in {difference.what}\n  Likely cause: {cause}")
