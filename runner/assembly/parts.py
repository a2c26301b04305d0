"""Building a run's parts, and handing each the others that it needs."""

from contextlib import ExitStack, closing
from typing import Any

from runner.assembly.changes import accept_changes, define
from runner.assembly.claim import Claim
from runner.assembly.feeds import Feeds, with_micro_batch_size
from runner.assembly.objects import Given, build_objects
from runner.backends.choose import make_backend
from runner.backends.world import World
from runner.checkpoint.saver import Saver
from runner.checkpoint.state import RunState
from runner.checkpoint.weights import tied_keys
from runner.clock import Clock
from runner.config.schema import Config
from runner.data.feed import Feed
from runner.data.training_feed import TrainingFeed
from runner.events import Events
from runner.loop import Loop
from runner.metrics.journal import Journal
from runner.metrics.skips import Skips
from runner.optim.optimizers import Optimizers
from runner.optim.schedules import Schedules
from runner.progress import Progress
from runner.stopping import StopRequests
from runner.task import plain_name
from runner.training.agreement import Agreement
from runner.training.ema import Ema
from runner.training.evaluation import Evaluator
from runner.training.modes import Modes
from runner.training.update import Updater
from runner.training.validation import Validation


class Parts:
    """Each stage builds on those before it. `stack` undoes what they do to the user's objects."""

    def __init__(
        self, config: Config, given: Given, world: World, claim: Claim, clock: Clock, stack: ExitStack
    ) -> None:
        self.world, self.clock, self.folder, self.checkpoint = world, clock, claim.folder, claim.checkpoint
        self.events, self.progress = Events(), Progress()
        self._earlier = self.checkpoint["about"] if self.checkpoint else {}
        if self.checkpoint:
            self.progress.load_state_dict(self.checkpoint["state/progress"])
        self._build_data(config, given)
        self._build_optimizers(given, stack)
        self._build_training(claim, stack)
        self._build_loop(stack)

    def record(self, event: str, **facts: Any) -> None:
        if self.world.is_main:
            self.folder.record(event, **facts)

    def _build_data(self, config: Config, given: Given) -> None:
        objects = build_objects(config, given, self.world)
        self.task = objects.task
        self.config = with_micro_batch_size(config, objects, self.world, self._earlier.get("micro_batch_size"))
        self.micro_batch_size_is_default = config.data.micro_batch_size != self.config.data.micro_batch_size
        self.feeds = Feeds(self.config, objects, self.world)
        self.feed = TrainingFeed(self.feeds.training(), self.config, self.clock)
        self.val_feeds, self.test_feeds = self.feeds.held_out("val"), self.feeds.held_out("test")
        self.total_steps = self.feed.total_steps(self.progress)

    def _build_optimizers(self, given: Given, stack: ExitStack) -> None:
        """A change that is not allowed is refused here, before the task is sharded."""
        config, step = self.config, self.progress.step
        self.optimizers = stack.enter_context(closing(Optimizers(self.task, config, given.optimizer)))
        self._definition = define(config, given, self.optimizers, self.feed.order.length, self.feeds.batch_size)
        self.schedules = stack.enter_context(closing(Schedules(self.optimizers, config, given.scheduler)))
        self.changes: list[str] = []
        if self.checkpoint:
            self.changes = accept_changes(
                self._earlier, self._definition, config, self.schedules, step, self.total_steps
            )

    def _build_training(self, claim: Claim, stack: ExitStack) -> None:
        config, progress, clock = self.config, self.progress, self.clock
        modes = Modes(self.task)  # after the optimizers, which freeze what they leave out
        self.backend = stack.enter_context(closing(make_backend(self.task, self.optimizers, config, self.world)))
        modes.train()
        self.ema = Ema(self.backend, config.train.ema_decay)
        self.skips = Skips(config, self.record)
        self.journal = Journal(self.backend, progress, self.events, self.skips)
        self.updater = Updater(self.backend, config, progress, self.journal, self.ema)

        seconds_left = config.train.max_minutes and config.train.max_minutes * 60 - clock.seconds("startup")
        requests = StopRequests(self.folder if self.world.is_main else None, claim.tokens, seconds_left)
        self.agreement = Agreement(self.backend, progress, requests)
        self.evaluator = Evaluator(self.backend, modes, self.agreement, clock)
        self.validation = Validation(config, self.val_feeds, self._measure, progress, self.journal, self.events, clock)

    def _build_loop(self, stack: ExitStack) -> None:
        self.state = RunState(self.backend, self.ema, self._about(), self.checkpoint)
        shared: dict[str, Any] = {
            "progress": self.progress,
            "validation": self.validation,
            "journal": self.journal,
            "agreement": self.agreement,
            "events": self.events,
        }
        self.saver = stack.enter_context(
            closing(Saver(self.state, self.backend, self.folder, clock=self.clock, **shared))
        )
        self.loop = Loop(feed=self.feed, update=self.updater, schedules=self.schedules, saver=self.saver, **shared)

    def _about(self) -> dict[str, Any]:
        return {
            "config": self.config.plain(),
            "definition": self._definition,
            "total_steps": self.total_steps,
            "micro_batch_size": self.config.data.micro_batch_size,
            "tied": tied_keys(self.task),
            "buffers": [plain_name(name) for name, _ in self.task.named_buffers()],
            "optimizers": {name: type(each).__name__ for name, each in self.optimizers.by_name.items()},
        }

    def _measure(self, split: str, feeds: dict[str, Feed]) -> dict[str, float]:
        with self.ema.applied():
            return self.evaluator.measure(split, feeds)
