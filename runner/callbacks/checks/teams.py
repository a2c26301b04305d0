"""Whether the processes that share a micro-batch under `train.parallel` have read the same one."""

from runner.data.nested import tensors_in
from runner.distributed.fingerprint import hash_of
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.run import Run


class TeamsAgree(Callback):
    """Each process reads its team's samples itself. This compares them after a launch's 1st, 2nd, 4th... step."""

    def __init__(self, batch: CurrentBatch, world: World) -> None:
        self._batch = batch
        self._world = world
        self._steps_begun = 0
        self._is_due = False

    def before_step(self, run: Run) -> None:
        self._steps_begun += 1
        self._is_due = self._steps_begun.bit_count() == 1

    def after_step(self, run: Run) -> None:
        if not self._is_due:
            return
        tensors = tensors_in([micro.data for micro in self._batch.synced.local.micro_batches])
        hashes = self._world.gather(hash_of((str(number), tensor, 0) for number, tensor in enumerate(tensors)))
        team_size = self._world.data.stride
        for rank, value in enumerate(hashes):
            first = rank - rank % team_size
            if value != hashes[first]:
                raise InputError(
                    f"Ranks {first} and {rank} share a micro-batch under train.parallel, but have different tensors "
                    "for it. Have the data and the handlers draw only from torch's, NumPy's or Python's global "
                    "generator, and not look at the rank."
                )
