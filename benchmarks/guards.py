"""What the guards cost a run that has no fault: their share of the bundled GPT's step, on two processes.

That share is below a machine's noise. So it is not a ratio of two runs, but the time that is spent in their methods.
"""

import functools
import os
import subprocess
import tempfile
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

import runner
from benchmarks import harness
from runner.callbacks.checks.audit import Audit
from runner.distributed.gradients.exact.exact_sum import ExactSum
from runner.trainer.marks import Marks
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.spare_terms import SpareTerms
from runner.trainer.trainer import Trainer

_STEPS = 400
_TIMED = {
    "steps": [(Trainer, "run_steps")],
    "Marks": [(Marks, "take"), (Marks, "void")],
    "Sharing the logged values": [(SpareTerms, "optimizers_begin")],
    "Rollback": [(MetricsLogger, "_losses_by_step")],
    "An audit in 100 steps": [(Audit, "update_begins"), (Audit, "after_step"), (ExactSum, "_hash_gradients")],
}
_seconds = Counter[str]()
_running: set[str] = set()


def _time(owner: type, method: str, label: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if label in _running:
            return original(*args, **kwargs)
        _running.add(label)
        began = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            _seconds[label] += time.perf_counter() - began  # type: ignore[assignment]
            _running.remove(label)

    setattr(owner, method, timed)


def _shares(micro_batches: int) -> list[str]:
    workload = harness.small_gpt()
    _seconds.clear()
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "run_dir": folder,
            "data": {"batch_size": workload.batch_size, "micro_batch_size": 16 // micro_batches},
            "train": {"steps": _STEPS, "exact": True},
            "guard": {"rollback": {}, "audit_steps": 100},
            "log": {"wandb": {"mode": "disabled"}},
        }
        shared = [config]
        dist.broadcast_object_list(shared)
        # The run's last step has an audit too, so it is stopped before that.
        stop = runner.on("after_step", runner.Run.interrupt, once=_STEPS - 1)
        stop.is_builtin = True
        runner.fit(shared[0], task=workload.task(), train=workload.data, callbacks=[stop])
        dist.barrier()
    total = _seconds.pop("steps")
    shares = [_seconds[label] / total for label in _TIMED if label != "steps"]
    return [str(micro_batches), f"{1000 * total / _STEPS:.0f}", *(f"{share:.2%}" for share in (*shares, sum(shares)))]


def main() -> None:
    dist.init_process_group("nccl" if harness.DEVICE.type == "cuda" else "gloo")
    for label, methods in _TIMED.items():
        for owner, method in methods:
            _time(owner, method, label)
    rows = [_shares(1), _shares(4)]
    if dist.get_rank() == 0:
        columns = ["Micro-batches for each process", "ms per step", *list(_TIMED)[1:], "All"]
        harness.print_table("Share of a step", columns, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        subprocess.run(harness.accelerate(2, "-m", "benchmarks.guards"), check=True)
