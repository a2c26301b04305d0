"""The fingerprint of a run's weights, and what is done when the processes' copies turn out to have different ones."""

import socket
from collections import Counter
from typing import Any

import torch

from runner.distributed.fingerprint import MODULUS, hash_of
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import BuildAgain, RunError
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, read_lines

_SMALL_GAP = 1e-3  # of the weights' norm. The round-off of a kernel that is not deterministic stays within it
_MOST_RANKS_NAMED = 8
_CAUSE = "The cause is a faulty device, or a handler or an optimizer that does not do the same on every process."


class Fingerprints:
    """Takes the weights' fingerprint. That also compares the replicas, so a drift is never saved unnoticed.

    Args:
        can_go_back: Whether the run's objects can be built again in this process.
    """

    def __init__(
        self, sharding: Sharding, world: World, progress: Progress, folder: RunFolder, can_go_back: bool
    ) -> None:
        self._sharding = sharding
        self._world = world
        self._progress = progress
        self._folder = folder
        self._can_go_back = can_go_back
        self._tolerates_small_gaps = False
        self.latest: str | None = None
        self.step: int | None = None  # of the latest
        self.replicas_agree = True  # at the latest

    def take(self) -> str:
        """Return the fingerprint of the trainable weights as they are now. Collective."""
        parts = list(self._sharding.local_parts())
        replicated = hash_of((name, part, 0) for name, part, start in parts if start is None)
        sharded = hash_of((name, part, start) for name, part, start in parts if start is not None)
        replicated_by_rank, sharded_by_rank = zip(*self._world.gather((replicated, sharded)), strict=True)

        # The hashes of the parts add up to that of the whole. A rank's copy is its own weights and its group's shards.
        size = self._sharding.copy_size
        groups = [sum(sharded_by_rank[first : first + size]) for first in range(0, self._world.size, size)]
        copies = [(value + groups[rank // size]) % MODULUS for rank, value in enumerate(replicated_by_rank)]
        self.replicas_agree = len(set(copies)) == 1
        if not self.replicas_agree:
            may_be_small = not self._world.exact and len(set(groups)) == 1
            self._handle_drift(copies, is_small=may_be_small and self._is_gap_small())
        self.latest = f"{copies[0]:016x}"
        self.step = self._progress.step
        return self.latest

    def _handle_drift(self, copies: list[int], is_small: bool) -> None:
        """Go back to the last checkpoint once. If the weights differ again, go on only while the gap is small."""
        if is_small and self._tolerates_small_gaps:
            return
        saved_step, earlier_drifts = self._world.on_main(self._history)
        is_again = any(drift.get("checkpoint") == saved_step for drift in earlier_drifts)
        was_tolerated = any(drift.get("outcome") == "tolerated" for drift in earlier_drifts)
        if self._can_go_back and not is_again and not (is_small and was_tolerated):
            outcome = "went back"
        else:
            outcome = "tolerated" if is_small else "failed"

        ranks = _odd_ones_out(copies)
        all_hosts = self._world.gather(socket.gethostname())
        hosts = [all_hosts[rank] for rank in ranks]
        step = self._progress.step
        if self._world.is_main:
            self._folder.record("drift", step=step, ranks=ranks, hosts=hosts, checkpoint=saved_step, outcome=outcome)

        names = [f"rank {rank} on {all_hosts[rank]}" for rank in ranks[:_MOST_RANKS_NAMED]]
        if len(ranks) > _MOST_RANKS_NAMED:
            names.append("...")
        found = f"At step {step} the weights of {', '.join(names)} have drifted from the other copies."
        place = f"its checkpoint of step {saved_step}" if saved_step else "its start"
        if outcome == "went back":
            console.warn(f"{found} The run goes back to {place}.")
            raise BuildAgain(found)
        if outcome == "failed":
            raise RunError(f"{found} {_CAUSE} Remove it, and the same command goes on from {place}.")
        self._tolerates_small_gaps = True
        console.warn(f"{found} {_CAUSE} The gap is small, so the run goes on, and saves rank zero's.")

    def _is_gap_small(self) -> bool:
        """Return whether every process's replicated weights are near rank zero's. Collective."""
        gaps = []
        norms = []
        for _, part, start in self._sharding.local_parts():
            if start is None:
                gaps.append(torch.linalg.vector_norm(part - self._world.from_rank_zero(part)).double())
                norms.append(torch.linalg.vector_norm(part).double())
        is_small = float(torch.stack(gaps).norm() / torch.stack(norms).norm()) <= _SMALL_GAP  # a NaN is not
        return all(self._world.gather(is_small))

    def _history(self) -> tuple[int, list[dict[str, Any]]]:
        """Return the step of the newest checkpoint, and the drifts that the run's history has."""
        drifts = [line for line in read_lines(self._folder.history) if line.get("event") == "drift"]
        return max(self._folder.checkpoint_steps(), default=0), drifts


def _odd_ones_out(copies: list[int]) -> list[int]:
    """Return the ranks whose copy is not the majority's, or all ranks if there is no majority."""
    usual, count = Counter(copies).most_common(1)[0]
    has_majority = 2 * count > len(copies)
    return [rank for rank, copy in enumerate(copies) if copy != usual or not has_majority]
