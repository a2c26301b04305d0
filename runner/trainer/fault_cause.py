"""Which process a fault began with, and how, going by what those that are left have seen.

A process's report has its `step`, whether it is `waiting` for others, and which of its machine's processes have `ended`
or are `stopped`. One that raised adds its `error`. One whose watchdog gave up adds `hang`, the seconds that it waited.
"""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from runner.distributed.world import World
from runner.runtime.redaction import scrub
from runner.trainer.marks import Halted
from runner.trainer.metrics.means import read_values

_MOST_NAMED = 8  # ranks
_LONGEST_ERROR = 300  # characters
# A rank whose innermost frame is in one of these is waiting for others, not keeping them waiting.
_WAITING_IN = (
    "torch/distributed/",
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "deepspeed/",
    "runner/distributed/gradients/",
    inspect.getfile(read_values),
    inspect.getfile(World),
)

Reports = Mapping[int, Mapping[str, Any]]  # by rank


class Cause(NamedTuple):
    """Where a fault began, and the sentences that say so."""

    kind: Literal["error", "absence", "hang", "unknown"]
    ranks: list[int]
    text: str


def is_secondary(error: Exception) -> bool:
    """Return whether an error is what a process gets when another one has failed."""
    return isinstance(error, Halted | dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error))


def is_waiting(stack: traceback.StackSummary) -> bool:
    """Return whether a thread with this stack is waiting for other processes."""
    return any(part in stack[-1].filename for part in _WAITING_IN)


def describe_error(error: Exception) -> str:
    """Return an error's class and the beginning of its message, in one line and without secrets."""
    message = " ".join(scrub(str(error)).split())[:_LONGEST_ERROR].removesuffix(".")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def find(reports: Reports, hosts: Sequence[str], stacks: Path) -> Cause:
    """Return the cause of a fault. `hosts` has each rank's, and `stacks` is where a hang's stacks are written."""
    raised = [rank for rank, report in reports.items() if "error" in report]
    if raised:
        first = raised[0]
        text = f"Rank {first} on {hosts[first]} raised {reports[first]['error']}."
        if len(raised) > 1:
            text += f" In all, {len(raised)} ranks raised an error."
        return Cause("error", raised, text)

    absent = [rank for rank in range(len(hosts)) if rank not in reports]
    if absent:
        sentences = [f"Rank {rank} on {hosts[rank]} {_fate_of(rank, reports)}." for rank in absent[:_MOST_NAMED]]
        return Cause("absence", absent, " ".join(sentences))

    hung = [report for report in reports.values() if "hang" in report]
    if not hung:
        return Cause("unknown", [], "A collective failed, although all processes are running.")
    behind = _ranks_behind(reports)
    who = " ".join(f"Rank {rank} on {hosts[rank]} is behind." for rank in behind[:_MOST_NAMED])
    if len(behind) == len(hosts) > 1:
        who = "All ranks are at the same point."
    waited = f"No step ended within {hung[0]['hang']:g} s after step {hung[0]['step']}."
    return Cause("hang", behind, f"{waited} {who} Every rank's stack is in {stacks}.")


def _fate_of(rank: int, reports: Reports) -> str:
    if any(rank in report["stopped"] for report in reports.values()):
        return "has been stopped, as by SIGSTOP"
    if any("hang" in report for report in reports.values()):
        return "does not answer at all"
    return "has died"


def _ranks_behind(reports: Reports) -> list[int]:
    """Return the ranks that the others are waiting for."""
    # A rank that waits for others is ahead of any that does not.
    progress = {rank: (report["waiting"], report["step"]) for rank, report in reports.items()}
    return [rank for rank, reached in progress.items() if reached == min(progress.values())]
