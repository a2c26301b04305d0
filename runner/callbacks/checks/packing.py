"""Whether a language model keeps the documents of a packed row apart, and gives the same for a row that is split."""

from runner.distributed.world import World
from runner.hf.packing import check_separation, is_packed
from runner.hf.parallel import check_pieces
from runner.hf.tasks import CausalLM
from runner.runtime.events import Callback
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.evaluator import Evaluator
from runner.trainer.run import Run


class PackingCheck(Callback):
    """Tries the model before a launch's first step, if the data is packed or the rows are split."""

    def __init__(self, task: CausalLM, batch: CurrentBatch, evaluator: Evaluator, world: World) -> None:
        self._task = task
        self._batch = batch
        self._evaluator = evaluator
        self._world = world
        self._is_done = False

    def before_step(self, run: Run) -> None:
        if self._is_done:
            return
        self._is_done = True
        if self._world.mesh and self._world.context.size > 1:
            check_pieces(self._task.model, self._world.mesh["context"], self._evaluator.infer)
        if self._task.data_notes.is_packed or self._is_packed_anywhere():
            rows = min(2, run.config.data.fixed_micro_batch_size or 2)
            check_separation(self._task.model, self._evaluator.infer, rows)

    def _is_packed_anywhere(self) -> bool:
        is_packed_here = any(is_packed(micro.data) for micro in self._batch.synced.local.micro_batches)
        return any(self._world.gather(is_packed_here))
