"""Everything that a run is at one step, as the entries of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import weights_in
from runner.distributed.strategy import Strategy
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress
from runner.tasks.task import members_of
from runner.trainer.ema import Ema, OptimizerModes


class Stateful(Protocol):
    """Anything whose state a checkpoint can keep."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class RunState:
    """Gathers a run's state for a checkpoint, and hands a checkpoint's back to the parts.

    Args:
        strategy: It holds the weights and the optimizers' state.
        ema: The moving average.
        modes: The optimizers that have other weights to evaluate.
        about: The config and what was built from it, which every checkpoint records.
        late_buffers: Gives the names of the buffers that are not as building the task made them.
        restored: The checkpoint that this launch goes on from.
    """

    def __init__(
        self,
        strategy: Strategy,
        ema: Ema,
        modes: OptimizerModes,
        about: dict[str, Any],
        late_buffers: Callable[[], list[str]],
        restored: Checkpoint | None,
    ) -> None:
        self._modes, self._late_buffers = modes, late_buffers
        self._strategy, self._ema, self._about, self._restored = strategy, ema, about, restored
        self._parts: dict[str, Stateful] = {}

    def keep(self, name: str, part: Stateful, restore: bool = True) -> None:
        """Save the part's state from now on, and give it the state that it had in the checkpoint resumed from."""
        if name in self._parts:
            raise InputError(f"Two objects are kept in the checkpoint as {name}. Give each a name of its own.")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise InputError(f"To be kept in a checkpoint, {name} needs both state_dict and load_state_dict.")
        self._parts[name] = part
        if restore and self._restored and f"state/{name}" in self._restored:
            part.load_state_dict(self._restored[f"state/{name}"])

    def parts(self) -> Mapping[str, Stateful]:
        """What is kept, by name."""
        return self._parts

    def entries(self, fingerprint: str) -> list[tuple[str, Any]]:
        """A checkpoint's entries, with this process's shards of the large tensors. Collective."""
        parts = [(f"state/{name}", part.state_dict()) for name, part in self._parts.items()]
        about = self._about | {"late_buffers": self._late_buffers(), "fingerprint": fingerprint}
        return [("about", about), *parts, *self._tensors()]

    def final_weights(self) -> Iterator[tuple[str, Any]]:
        """The task's whole `state_dict`. Collective."""
        with self._modes.applied():
            for name, value in self._strategy.gather_state_dict():
                yield name, value.clone() if self._modes.enabled and isinstance(value, Tensor) else value

    def _tensors(self) -> Iterator[tuple[str, Any]]:
        strategy = self._strategy
        if self._ema.enabled or self._modes.enabled:
            local = dict(zip(strategy.freezing.joined, self._eval_weights(), strict=True))
            for name, shard in strategy.sharded_state_dict(only_trainable=True):
                yield f"ema/{name}", shard._replace(local=local[name])
        yield from ((f"model/{name}", value) for name, value in strategy.sharded_state_dict())
        yield from ((f"optimizer/{name}", value) for name, value in strategy.sharded_optimizer_state())

    def _eval_weights(self) -> list[Tensor]:
        if self._ema.enabled:
            return self._ema.averages
        with self._modes.applied():
            return [each.clone() for each in self._strategy.local_weights()]

    def restore_tensors(self, checkpoint: Checkpoint) -> None:
        """Load the weights, their average and the optimizers' state. Collective."""
        strategy, earlier = self._strategy, checkpoint["about"]["optimizers"]
        if self._ema.enabled:
            strategy.load_state_dict(weights_in(checkpoint), checkpoint.folder)
            self._ema.restart()
        strategy.load_state_dict(within(checkpoint.unread, "model/"), checkpoint.folder)
        # Another algorithm, which the user has allowed, starts afresh.
        same = [name for name, kind in self._about["optimizers"].items() if earlier.get(name) == kind]
        strategy.load_optimizer_state(within(checkpoint.unread, "optimizer/"), same)
        checkpoint.release()


class StrategyHistory:
    """What the updates have changed besides tensors, such as which parameters are frozen."""

    def __init__(self, strategy: Strategy) -> None:
        self.state_dict, self.load_state_dict = strategy.gather_history, strategy.load_history


class GatheredProgress:
    """Progress over `Shards`, where each process knows the cursors of only its own."""

    def __init__(self, progress: Progress, world: World) -> None:
        self._progress, self._world = progress, world
        self.load_state_dict = progress.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        cursor = self._progress.cursor
        cursors = {shard: each for own in self._world.gather(cursor.state) for shard, each in (own or {}).items()}
        return self._progress.state_dict() | {"cursor": tuple(cursor._replace(state=cursors))}


def lacks_initial_weights(checkpoint: Checkpoint, task: nn.Module, init_from: Path) -> bool:
    """Whether frozen weights must come from `init_from` again, since the checkpoint leaves them out."""
    return checkpoint["about"]["omits_initial_weights"] and not members_of(task).save_frozen and init_from.exists()
