"""`guard.audit_steps`: finds a device that computes wrongly.

Its gradient reaches every replica alike, so comparing the weights cannot. But in an exact run a micro-batch gives the
same bits on any process. So all repeat one of some process's micro-batches, which takes no longer than if one did.
"""

import socket
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor

from runner.data.batch import MicroBatch, SyncedBatch
from runner.data.nested import copied, moved
from runner.distributed.gradients.exact.exact_sum import ExactSum
from runner.distributed.objective import Forward, Objective
from runner.distributed.observer import Observer
from runner.runtime.events import Callback
from runner.runtime.run_folder import read_lines
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.going_back import GoBack
from runner.trainer.run import Run

_MOST_RANKS_NAMED = 8


class Audit(Callback, Observer):
    """Audits step 1, the step after each multiple of `every`, and the last. A pass vouches for the steps before."""

    def __init__(self, every: int, checkpointer: Checkpointer) -> None:
        state = checkpointer.state
        assert isinstance(state.engine.gradients, ExactSum)
        self._every = every
        self._checkpointer = checkpointer
        self._state = state
        self._world = state.world
        self._gradients = state.engine.gradients
        self._audited: int | None = None  # the last step that an audit has vouched for
        self._first_step = state.progress.step
        self._hashes: set[int] = set()  # of this process's gradients for the micro-batch, in the current audit
        self._watched: int | None = None  # the index of that micro-batch, if it is this process's own
        state.engine.observers.insert(0, self)
        checkpointer.may_go_back_to.append(self._last_safe_step)

    def update_begins(self, batch: SyncedBatch, objective: Objective) -> None:
        self._watched = None
        if self._hashes or not self._is_due():  # of a step's updates, the first is audited
            return
        world = self._world
        local = batch.local
        busy = [rank for rank, has_work in enumerate(world.gather(bool(local.micro_batches))) if has_work]
        owner = busy[self._state.progress.step // self._every % len(busy)]
        offer: Any = None
        if world.rank == owner:
            first = min(local.micro_batches, key=lambda micro: micro.round)
            self._watched = first.index
            offer = replace(first, data=moved(copied(first.data), "cpu"), round=0), local.on_device
        micro, was_on_device = world.broadcast(offer, owner)

        alone = replace(local, micro_batches=[micro], rounds=1, on_device=False)
        if was_on_device:
            self._state.engine.keep_on_device(alone)
        self._gradients.begin_hashing(adds=False)
        self._state.engine.repeat(batch._replace(local=alone), objective)
        self._hashes.add(self._gradients.end_hashing())

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        if micro.index == self._watched:
            self._gradients.begin_hashing(adds=True)
        return function

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        if micro.index == self._watched:
            self._hashes.add(self._gradients.end_hashing())

    def after_step(self, run: Run) -> None:
        if not self._hashes:
            return
        by_rank = self._world.gather((self._hashes, socket.gethostname()))
        self._hashes = set()
        suspects, is_certain = _odd_ones_out([hashes for hashes, _ in by_rank])
        if not suspects:
            self._audited = run.step - 1
            return

        hosts = [by_rank[rank][1] for rank in suspects]
        is_again = self._world.on_main(lambda: self._record(run.step, suspects, hosts))
        names = [f"rank {rank} on {host}" for rank, host in zip(suspects, hosts, strict=True)][:_MOST_RANKS_NAMED]
        found = f"In step {run.step}, {(' and ' if is_certain else ' or ').join(names)} computed a gradient wrongly."
        if is_again:
            found += " That has happened before, so take the machine out of the job, as with sbatch's --exclude."
        raise GoBack(found, self._last_safe_step(), and_fail=is_again)

    def _is_due(self) -> bool:
        done = self._state.progress.step
        is_last = done + 1 == self._state.length.total_steps
        return is_last or self._audited is None or done // self._every > self._audited // self._every

    def _last_safe_step(self) -> int:
        return self._first_step if self._audited is None else self._audited

    def _record(self, step: int, ranks: list[int], hosts: list[str]) -> bool:
        """Add a failed audit to the history, and return whether one of these ranks and hosts has failed one before."""
        folder = self._checkpointer.folder
        earlier: set[tuple[int, str]] = set()
        for line in read_lines(folder.history):
            if line.get("event") == "audit":
                earlier.update(zip(line["ranks"], line["hosts"], strict=True))
        folder.record("audit", step=step, ranks=ranks, hosts=hosts)
        return not earlier.isdisjoint(zip(ranks, hosts, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"audited": self._audited, "first_step": self._first_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._hashes = set()
        self._audited = state["audited"]
        self._first_step = state["first_step"]


def _odd_ones_out(hashes: list[set[int]]) -> tuple[list[int], bool]:
    """Return the ranks that may be at fault, and whether all of those are. Each has one hash, unless its two differ."""
    at_odds_with_itself = [rank for rank, own in enumerate(hashes) if len(own) > 1]
    if at_odds_with_itself:
        return at_odds_with_itself, True
    usual, count = Counter(min(own) for own in hashes).most_common(1)[0]
    if 2 * count <= len(hashes):
        return list(range(len(hashes))), False
    return [rank for rank, own in enumerate(hashes) if own != {usual}], True
