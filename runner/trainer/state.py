"""Everything that a run is at one step: what a checkpoint holds, and what loading one sets."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.shards import Shard
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import weights_in
from runner.data.shards import ShardSampler
from runner.data.train_loader import TrainLoader
from runner.distributed.engine import Engine
from runner.distributed.model.late_shapes import LateBuffers, shape_like
from runner.distributed.model.state_dict import tied_keys
from runner.distributed.world import World
from runner.optim.extra_state import ExtraOptimizerState
from runner.optim.optimizers import Optimizers
from runner.optim.schedules import Schedules
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor, Progress
from runner.runtime.torch_internals import plain_name
from runner.trainer.ema import Ema, OptimizerModes
from runner.trainer.length import RunLength
from runner.trainer.task_settings import TaskAttributes, TrainEvalModes


class Stateful(Protocol):
    """Anything whose state a checkpoint can keep."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass
class TrainState:
    """Gathers a run's state for a checkpoint, and loads a checkpoint's, before the first step or between any two.

    Besides these members, it saves the `state_dict` of each part that was named with `keep`.
    """

    world: World
    progress: Progress
    length: RunLength
    loader: TrainLoader
    engine: Engine  # holds the weights and the optimizers' state, wherever they are
    optimizers: Optimizers
    schedules: Schedules
    ema: Ema
    optimizer_modes: OptimizerModes
    modes: TrainEvalModes
    attributes: TaskAttributes
    late_buffers: LateBuffers

    parts: dict[str, Stateful] = field(init=False)
    whole_cursor: Cursor = field(default_factory=Cursor, init=False)  # the last with all processes' places in the data
    # Gives the weights to evaluate that a part has found while it gave its state, by their names in the task.
    other_eval_weights: Callable[[], dict[str, Tensor]] = field(default=dict, init=False)
    _loaded: Checkpoint | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # These names, and those given to `keep`, are part of the checkpoint format.
        self.parts = {
            "data": self.loader,
            "modes": self.modes.switches,
            "attributes": self.attributes,
            "strategy": self.engine,
            "optimizers": ExtraOptimizerState(self.optimizers.by_name),
        }
        self._about = {
            "tied": tied_keys(self.task),
            "buffers": [plain_name(name) for name, _ in self.task.named_buffers()],
            "optimizers": {name: type(optimizer).__name__ for name, optimizer in self.optimizers.by_name.items()},
        }

    @property
    def task(self) -> nn.Module:
        return self.engine.model.task

    def keep(self, name: str, part: Stateful) -> None:
        """Save and load this part's state from now on. If a checkpoint has been loaded, the part gets its state now."""
        if name in self.parts:
            raise InputError(f"Two objects are kept in the checkpoint as {name}. Give each a name of its own.")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise InputError(f"To be kept in a checkpoint, {name} needs both state_dict and load_state_dict.")
        self.parts[name] = part
        if self._loaded is not None:
            self._load_part(name, self._loaded)

    def eval_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the task has the weights to evaluate, such as the moving average."""
        return self.ema.applied() if self.ema.enabled else self.optimizer_modes.applied()

    def reapply_changes(self) -> None:
        """Set again what earlier launches had set on the task. It follows `before_run`, which every launch repeats."""
        self.engine.model.freezing.switches.reapply()
        self.modes.switches.reapply()
        self.attributes.reapply()

    # Saving

    def entries(self, about: dict[str, Any]) -> list[tuple[str, Any]]:
        """Return a checkpoint's entries, with this process's shards of the large tensors. Collective.

        Args:
            about: What the checkpoint is to say of its run, besides what this state knows.
        """
        entries = [("about", self.about(about)), ("state/progress", self._gather_progress())]
        entries += [(f"state/{name}", part.state_dict()) for name, part in self.parts.items()]
        entries.append(("state/schedules", self.schedules.state_dict()))
        sharding = self.engine.sharding
        entries += [(f"ema/{name}", value) for name, value in self.sharded_eval_weights()]
        entries += [(f"model/{name}", value) for name, value in sharding.sharded_state_dict()]
        entries += [(f"optimizer/{name}", value) for name, value in sharding.sharded_optimizer_state()]
        return entries

    def about(self, run: dict[str, Any]) -> dict[str, Any]:
        """Return a checkpoint's `about`: what is known of its `run`, and what this state adds."""
        return run | self._about | {"total_steps": self.length.total_steps, "late_buffers": self.late_buffers.names()}

    def final_weights(self) -> Iterator[tuple[str, Any]]:
        """Yield the task's whole `state_dict`. Collective."""
        with self.optimizer_modes.applied():
            for name, value in self.engine.sharding.gather_state_dict():
                if self.optimizer_modes.enabled and isinstance(value, Tensor):
                    value = value.clone()  # the task is about to get its training weights back
                yield name, value

    def _gather_progress(self) -> dict[str, Any]:
        state = self.progress.state_dict()
        if isinstance(self.loader.sampler, ShardSampler):  # each process knows the cursors of only its own shards
            cursors: dict[Any, Any] = {}
            for cursors_of_rank in self.world.gather(self.progress.cursor.state):
                cursors.update(cursors_of_rank or {})
            self.whole_cursor = self.progress.cursor._replace(state=cursors)
            state["cursor"] = tuple(self.whole_cursor)
        return state

    def sharded_eval_weights(self) -> Iterator[tuple[str, Any]]:
        """Yield the weights to evaluate, if they are not the trained ones."""
        sharding = self.engine.sharding
        if self.ema.enabled:
            weights = self.ema.averages
        elif self.optimizer_modes.enabled:
            with self.optimizer_modes.applied():
                weights = [weight.clone() for weight in sharding.local_weights()]
        else:
            others = self.other_eval_weights().items()
            yield from ((name, value) for name, value in others if name not in self._about["tied"])
            return
        model = self.engine.model
        for name, weight in zip(model.freezing.joined, weights, strict=True):
            shard = sharding.entry_of(model.parameters[name])
            assert isinstance(shard, Shard)
            yield name, shard._replace(local=weight)

    # Loading

    def load(self, checkpoint: Checkpoint, has_new_rates: bool = False) -> None:
        """Make the run what it was at a checkpoint. Collective.

        Going back leaves two things as they are: a parameter that has joined the training since stays in its
        optimizer, frozen, and what a handler has since changed in a dataset is not undone.

        Args:
            checkpoint: Of this run or of its parent, from any layout.
            has_new_rates: Whether the user has changed the optimizer or the schedule. The saved rates would undo that.
        """
        self.progress.load_state_dict(checkpoint["state/progress"])
        self.whole_cursor = self.progress.cursor
        self.loader.set_epoch(self.progress.epoch)
        for name in self.parts:
            self._load_part(name, checkpoint)
        if has_new_rates:
            self.schedules.catch_up(self.progress, checkpoint["state/schedules"])
        else:
            self.schedules.load_state_dict(checkpoint["state/schedules"])
        self._load_tensors(checkpoint)
        self.length.start(self.schedules)
        self._loaded = checkpoint

    def _load_part(self, name: str, checkpoint: Checkpoint) -> None:
        if f"state/{name}" in checkpoint:
            self.parts[name].load_state_dict(checkpoint[f"state/{name}"])

    def _load_tensors(self, checkpoint: Checkpoint) -> None:
        sharding = self.engine.sharding
        shape_like(self.task, checkpoint, self.world.device)
        if self.ema.enabled:
            sharding.load_state_dict(weights_in(checkpoint), checkpoint.folder)
            self.ema.restart()
        sharding.load_state_dict(within(checkpoint.unread, "model/"), checkpoint.folder)
        # An optimizer of another class, which the user has allowed, starts afresh.
        earlier = checkpoint["about"]["optimizers"]
        unchanged = [
            name for name, optimizer in self.optimizers.by_name.items() if earlier.get(name) == type(optimizer).__name__
        ]
        sharding.load_optimizer_state(within(checkpoint.unread, "optimizer/"), unchanged)
        checkpoint.release()
