"""Which parts have state in a checkpoint, and giving them that of the one that the run continues from."""

from pathlib import Path
from typing import Any

from runner.assembly.parts import Parts
from runner.backends.world import World
from runner.checkpoint.weight_files import open_weights
from runner.checkpoint.weights import write_weights
from runner.config import compare
from runner.data.shards import ShardedOrder
from runner.progress import Progress


def restore(parts: Parts) -> None:
    state, progress = parts.state, parts.progress
    is_sharded = isinstance(parts.feed.order, ShardedOrder)
    # The parts were built from it, so it has its state already.
    state.keep("progress", _GatheredProgress(progress, parts.world) if is_sharded else progress, restore=False)
    state.keep("events", parts.events)
    state.keep("journal", parts.journal)
    state.keep("skips", parts.skips)
    state.keep("gates", parts.updater)
    state.keep("validation", parts.validation)

    # The saved rates would undo a change that the user has allowed.
    retuned = any(compare.under(key, ("optimizer", "optimizers", "schedule")) for key in parts.changes)
    state.keep("schedules", parts.schedules, restore=not retuned)
    if retuned:
        parts.schedules.catch_up(progress)

    if parts.checkpoint:
        state.restore_tensors(parts.checkpoint)
        parts.saver.mark_saved()
    elif source := parts.config.train.init_from:
        write_weights(parts.backend, open_weights(Path(source)), Path(source))
        parts.ema.restart()
    parts.schedules.start(progress, parts.total_steps)


class _GatheredProgress:
    """Each process knows the cursors of only its own shards."""

    def __init__(self, progress: Progress, world: World) -> None:
        self._progress, self._world = progress, world
        self.load_state_dict = progress.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        cursor = self._progress.cursor
        cursors = {shard: each for own in self._world.gather(cursor.state) for shard, each in (own or {}).items()}
        return self._progress.state_dict() | {"cursor": tuple(cursor._replace(state=cursors))}
