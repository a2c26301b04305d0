"""The fingerprint of a run's weights, and what is done when the processes' copies turn out to have different ones."""

import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from runner.distributed.fingerprint import MODULUS, hash_of
from runner.distributed.strategy import Strategy
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, read_lines

_SMALL = 0.1  # of the weights' norm. Rounding at random stays within it, and a flipped exponent does not


class Drifted(Exception):
    """The run is to go back to its checkpoint. It is raised on all processes, at the same place."""


@dataclass
class Fingerprints:
    """Taking one also compares the replicas, so weights that have drifted are never saved unnoticed."""

    strategy: Strategy
    world: World
    progress: Progress
    folder: RunFolder
    can_go_back: bool  # whether the run's objects can be built again in this process
    latest: str | None = None
    step: int | None = None  # of the latest
    replicas_agree: bool = True  # at the latest

    def __post_init__(self) -> None:
        self._tolerates = False

    def take(self) -> str:
        """The fingerprint of the trainable weights as they are now. Collective."""
        parts = list(self.strategy.local_parts())
        replicated = hash_of((name, part, 0) for name, part, start in parts if start is None)
        sharded = hash_of((name, part, start) for name, part, start in parts if start is not None)
        whole, shards = zip(*self.world.gather((replicated, sharded)), strict=True)
        size = self.strategy.shard_size
        groups = [sum(shards[first : first + size]) for first in range(0, len(shards), size)]
        copies = [(own + groups[rank // size]) % MODULUS for rank, own in enumerate(whole)]
        self.replicas_agree = len(set(copies)) == 1
        if not self.replicas_agree:
            self._judge(copies, may_be_small=not self.world.exact and len(set(groups)) == 1)
        self.latest, self.step = f"{copies[0]:016x}", self.progress.step
        return self.latest

    def _judge(self, copies: list[int], may_be_small: bool) -> None:
        """A drift that comes back is a bad device's doing or the task's own. The task's is left alone while small."""
        is_small = may_be_small and self._is_small()
        if is_small and self._tolerates:
            return
        usual, count = Counter(copies).most_common(1)[0]
        ranks = [rank for rank, each in enumerate(copies) if each != usual or 2 * count <= len(copies)]
        hosts = self.world.gather(socket.gethostname())
        saved, earlier = self.world.on_main(self._history)
        is_again = any(line.get("checkpoint") == saved for line in earlier)
        is_usual = any(line.get("outcome") == "tolerated" for line in earlier)
        goes_back = self.can_go_back and not is_again and not (is_small and is_usual)
        outcome = "went back" if goes_back else "tolerated" if is_small else "failed"
        if self.world.is_main:
            facts = {"ranks": ranks, "hosts": [hosts[rank] for rank in ranks], "checkpoint": saved, "outcome": outcome}
            self.folder.record("drift", step=self.progress.step, **facts)
        named = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:8]) + ", ..." * (len(ranks) > 8)
        found = f"At step {self.progress.step} the weights of {named} have drifted from the other copies."
        place = f"its checkpoint of step {saved}" if saved else "its start"
        cause = "a faulty device, or a handler or an optimizer that does not do the same on every process"
        if goes_back:
            console.warn(f"{found} The run goes back to {place}.")
            raise Drifted(found)
        if not is_small:
            raise RunError(f"{found} The cause is {cause}. Remove it, and the same command goes on from {place}.")
        self._tolerates = True
        console.warn(f"{found} The cause is {cause}. The gap is small, so the run goes on, and saves rank zero's.")

    def _is_small(self) -> bool:
        gaps, norms = [], []
        for _, part, start in self.strategy.local_parts():
            if start is None:
                gaps.append(torch.linalg.vector_norm(part - self.world.from_rank_zero(part)).double())
                norms.append(torch.linalg.vector_norm(part).double())
        ratio = float(torch.stack(gaps).norm() / torch.stack(norms).norm())
        return not self.world.sum([not ratio <= _SMALL])[0]

    def _history(self) -> tuple[int, list[dict[str, Any]]]:
        drifts = [line for line in read_lines(self.folder.history) if line.get("event") == "drift"]
        return max(self.folder.checkpoint_steps(), default=0), drifts
