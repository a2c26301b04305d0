"""Building a run's parts, and giving them the state of the checkpoint that it continues from."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runner.backends.choose import make_backend
from runner.backends.modules import Modes
from runner.backends.world import World
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.saver import Saver
from runner.checkpoint.state import RunState
from runner.checkpoint.weights import open_weights, tied_keys, write_weights
from runner.clock import Clock
from runner.config import compare
from runner.config.schema import Config
from runner.data.feed import TrainingFeed
from runner.data.shards import ShardedOrder
from runner.events import Events
from runner.loop import Loop
from runner.metrics.journal import Journal
from runner.metrics.skips import Skips
from runner.optim.optimizers import Optimizers, plain_name
from runner.optim.schedules import Schedules
from runner.progress import Progress
from runner.session.changes import accept_changes, define
from runner.session.claim import Claim
from runner.session.feeds import Feeds, with_micro_batch_size
from runner.session.objects import Given, build_objects
from runner.stopping import StopRequests
from runner.training.agreement import Agreement
from runner.training.ema import Ema
from runner.training.evaluation import Evaluator
from runner.training.update import Updater
from runner.training.validation import Validation


class Parts:
    def __init__(
        self, config: Config, given: Given, world: World, claim: Claim, clock: Clock, stack: ExitStack
    ) -> None:
        self.world, self.folder, self.clock, self.checkpoint = world, claim.folder, clock, claim.checkpoint
        saved = claim.checkpoint["about"] if claim.checkpoint else {}
        objects = build_objects(config, given, world)
        self.config = config = with_micro_batch_size(config, objects, world, saved.get("micro_batch_size"))
        self.task, self.events, self.progress = objects.task, Events(), Progress()
        if claim.checkpoint:
            self.progress.load_state_dict(claim.checkpoint["state/progress"])

        self.feeds = Feeds(config, objects, world)
        self.feed = TrainingFeed(self.feeds.training(), config, clock)
        val_feeds, self.test_feeds = self.feeds.held_out("val"), self.feeds.held_out("test")
        self.total_steps = self.feed.total_steps(self.progress)
        optimizers = Optimizers(self.task, config, given.optimizer)
        modes = Modes(self.task)  # after the optimizers, which freeze what they leave out
        stack.callback(lambda: [parameter.requires_grad_(True) for parameter in optimizers.left_out])
        definition = define(config, given, optimizers, self.feed.order.length, self.feeds.batch_size)
        self.schedules = Schedules(optimizers, config, given.scheduler)
        stack.callback(self.schedules.close)
        position = self.progress.step, self.total_steps
        self.changes = accept_changes(saved, definition, config, self.schedules, *position) if saved else []

        self.backend = backend = make_backend(self.task, optimizers, config, world)
        stack.callback(backend.close)
        modes.train()
        self.ema = Ema(backend, config.train.ema_decay)
        self.skips = Skips(config, self.record)
        self.journal = Journal(backend, self.progress, self.events, self.skips)
        seconds_left = config.train.max_minutes and config.train.max_minutes * 60 - clock.seconds("startup")
        requests = StopRequests(self.folder if world.is_main else None, claim.tokens, seconds_left)
        self.agreement = Agreement(backend, self.progress, requests)
        self.updater = Updater(backend, config, self.progress, self.journal, self.ema)
        self.evaluator = Evaluator(backend, modes, self.agreement, clock)
        self.validation = Validation(
            config, val_feeds, self._measure_average, self.progress, self.journal, self.events, clock
        )
        self.state = RunState(backend, self.ema, claim.checkpoint)
        self.state.about = {
            "config": config.plain(),
            "definition": definition,
            "total_steps": self.total_steps,
            "micro_batch_size": config.data.micro_batch_size,
            "tied": tied_keys(self.task),
            "buffers": [plain_name(name) for name, _ in self.task.named_buffers()],
            "optimizers": {name: type(each).__name__ for name, each in optimizers.by_name.items()},
        }
        watched = (self.progress, self.validation, self.journal, self.agreement, self.events, clock)
        self.saver = Saver(self.state, backend, self.folder, *watched)
        stack.callback(self.saver.close)
        self.loop = Loop(
            self.feed,
            self.agreement,
            self.updater,
            self.schedules,
            self.validation,
            self.journal,
            self.saver,
            self.events,
            self.progress,
        )
        self._restore(claim.checkpoint)

    def record(self, event: str, **facts: Any) -> None:
        if self.world.is_main:
            self.folder.record(event, **facts)

    def _measure_average(self, split: str, feeds: dict[str, Any]) -> dict[str, float]:
        with self.ema.applied():
            return self.evaluator.measure(split, feeds)

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        state, progress = self.state, self.progress
        sharded = isinstance(self.feed.order, ShardedOrder)
        state.keep("progress", _GatheredProgress(progress, self.world.gather) if sharded else progress, restore=False)
        kept = {"events": self.events, "journal": self.journal, "skips": self.skips, "gates": self.updater}
        for name, part in (kept | {"validation": self.validation}).items():
            state.keep(name, part)  # type: ignore[arg-type]
        # The saved rates would undo a change that the user has allowed.
        retuned = any(compare.under(key, ("optimizer", "optimizers", "schedule")) for key in self.changes)
        state.keep("schedules", self.schedules, restore=not retuned)
        if retuned:
            self.schedules.catch_up(progress)
        if checkpoint:
            state.restore_tensors(checkpoint)
            self.saver.mark_saved()
        elif source := self.config.train.init_from:
            write_weights(self.backend, open_weights(Path(source)), Path(source))
            self.ema.restart()
        self.schedules.start(progress, self.total_steps)


class _GatheredProgress:
    """Each process knows the cursors of only its own shards."""

    def __init__(self, progress: Progress, gather: Callable[[Any], list[Any]]) -> None:
        self._progress, self._gather = progress, gather
        self.load_state_dict = progress.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        cursor = self._progress.cursor
        cursors = {shard: each for own in self._gather(cursor.state) for shard, each in (own or {}).items()}
        return self._progress.state_dict() | {"cursor": tuple(cursor._replace(state=cursors))}
