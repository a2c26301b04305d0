"""The parts of one launch: built from the config, and restored from the checkpoint that it goes on from."""

import time
import zlib
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from runner.callbacks.lightning.hooks import hooks_for
from runner.callbacks.trackers.tracker import Trackers
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Launch, launches_in
from runner.config import compare
from runner.config.schema import Config
from runner.data.batch import SyncedBatch
from runner.data.loader import TrainLoader
from runner.data.mixture import MixtureSampler
from runner.data.shards import ShardSampler
from runner.distributed.build import build_strategy
from runner.distributed.model import state_dict
from runner.distributed.strategy import ALL
from runner.distributed.world import World
from runner.hf.tasks import Pretrained
from runner.optim.extra_state import ExtraOptimizerState
from runner.optim.optimizers import Optimizers
from runner.optim.schedules import Schedules
from runner.optim.stepping import GradGuard
from runner.runtime.clock import Clock
from runner.runtime.events import Event, Events
from runner.runtime.progress import Progress
from runner.runtime.seeds import Purpose, derive, seed_host_and_device
from runner.runtime.stopping import StopRequests
from runner.runtime.torch_internals import plain_name
from runner.setup.changes import NO_CHANGES, accept_changes, check_length, define
from runner.setup.first_forward import LateBuffers, initialise_lazy, shape_like
from runner.setup.folder import LockedRunFolder
from runner.setup.frozen_base import base_samples, check_same_base
from runner.setup.held_out import check_test_sets
from runner.setup.init_from import UnfinishedRun, load_weights
from runner.setup.lightning import optimizers_of
from runner.setup.loaders import Loaders, micro_batch_size
from runner.setup.messages import warn_of_shared_memory
from runner.setup.objects import GivenObjects, build_objects
from runner.setup.provenance import launch_provenance, warn_of_changes
from runner.setup.ranks import align_optimizers, align_task, check_same_objects
from runner.tasks import Lightning, Supervised
from runner.tasks.lightning.names import spellings
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.ema import Ema, OptimizerModes
from runner.trainer.evaluator import Evaluator
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.skips import Skips
from runner.trainer.metrics.throughput import Throughput, TimeAccount
from runner.trainer.run import Run
from runner.trainer.stages import Stages
from runner.trainer.state import GatheredProgress, RunState, StrategyHistory, lacks_initial_weights
from runner.trainer.step import TrainStep
from runner.trainer.sync import StepSync
from runner.trainer.task_settings import EpochSettings, TrainEvalModes
from runner.trainer.validation import Validation

_CPU = torch.device("cpu")
Part = TypeVar("Part", bound=Any)


class Parts:
    """All that the loop drives. Each stage of building needs those before it. Every process has its own.

    Args:
        config: With no `auto` left in its strategy and precision.
        given: The objects that were handed to `fit`.
        world: The processes.
        locked: The run folder, and the checkpoint to go on from.
        clock: It has been running since the process started.
        stack: Gets what must be closed, and what undoes the changes to the user's objects.
    """

    trackers: Trackers  # once the listeners are attached

    def __init__(
        self, config: Config, given: GivenObjects, world: World, locked: LockedRunFolder, clock: Clock, stack: ExitStack
    ) -> None:
        self.world, self.clock, self.folder, self.checkpoint = world, clock, locked.folder, locked.checkpoint
        self._given, self._locked, self._stack = given, locked, stack
        self.status = "running"
        self.exception: BaseException | None = None
        self.batch: SyncedBatch | None = None  # of the current step
        self.run, self.progress = Run(self), Progress()
        self.events = Events(self.run, self._seed_handlers)
        self._earlier = self.checkpoint["about"] if self.checkpoint else {}
        if self.checkpoint:
            self.progress.load_state_dict(self.checkpoint["state/progress"])
        self._build_data(config)
        self._prepare_task()
        self._build_optimizers()
        self._build_step()
        self._build_validation()
        self._build_checkpointer()
        self._restore()

    def _build_data(self, config: Config) -> None:
        objects = self._objects = build_objects(config, self._given, self.world)
        size = micro_batch_size(config.data, objects.train, self.world, self._earlier.get("micro_batch_size"))
        self.micro_batch_size_is_default = size != config.data.micro_batch_size
        self.task, self.config = objects.task, config.replacing({"data.micro_batch_size": size})
        self.loaders = Loaders(self.config.data, config.seed, objects, self.world, self._earlier)
        self.train_loader = TrainLoader(self.loaders.training(), config.train, self.clock)
        self._val_loaders, self._test_loaders = self.loaders.held_out("val"), self.loaders.held_out("test")
        self.has_held_out_data = bool(self._val_loaders or self._test_loaders)
        self._unfinished = None
        if config.train.init_from and config.train.init_progress and not self.checkpoint:
            self._unfinished = UnfinishedRun.at(Path(config.train.init_from))
            self._unfinished.move(self.progress, self.train_loader, self.loaders.batch_size)
        self.total_steps = self.train_loader.total_steps(self.progress)
        self._provenance: dict[str, Any] = {}
        if self.world.is_main:
            self._provenance = launch_provenance(
                objects, self._given, config.train.init_from, self.world.device, self._stack
            )

    def _prepare_task(self) -> None:
        """Give the task the same weights in the same order on every process, and room for the checkpoint's."""
        data, seed = self.config.data.model_copy(update={"workers": 0}), self.config.seed
        align_task(self.task, self.world)
        initialise_lazy(self.task, lambda: Loaders(data, seed, self._objects, World(_CPU)).training(), seed)
        self._late_buffers = LateBuffers(self.task)
        if self.checkpoint:
            shape_like(self.task, self.checkpoint, _CPU)

    def _build_optimizers(self) -> None:
        """Build the optimizers and schedules. A change that a resume does not allow is refused before any sharding."""
        config, given = self.config, self._given
        if isinstance(self.task, Lightning):
            self.task.host.run = self.run
            optimizer, scheduler = optimizers_of(self.task.host, config, given.optimizer, given.scheduler)
            given = replace(given, optimizer=optimizer, scheduler=scheduler)
        self.optimizers = self._closing(Optimizers(self.task, config.optimizer, config.optimizers, given.optimizer))
        length = self.train_loader.sampler.length
        self._definition = define(config, given, self.optimizers, length, self.loaders.batch_size)
        check_same_objects(self._definition, self.world)
        align_optimizers(self.task, self.optimizers.by_name, self.world)
        self.schedules = self._closing(Schedules(self.optimizers, config.schedule, config.eval, given.scheduler))
        self._first_state = self._unfinished and self._unfinished.optimizer_state(self.task, self.optimizers.by_name)
        self._base = base_samples(self.task) if self.world.is_main else {}
        self._changes = NO_CHANGES
        if self.checkpoint:
            self._accept_changes(self.checkpoint)

    def _accept_changes(self, checkpoint: Checkpoint) -> None:
        step = self.progress.step
        can_stretch = self.schedules.can_stretch(step, self._earlier["total_steps"], self.total_steps)
        self._changes = self.world.on_main(
            lambda: accept_changes(checkpoint, self._definition, self._provenance, self.config, can_stretch)
        )
        is_mixture = isinstance(self.train_loader.sampler, MixtureSampler)
        check_length(self.config, self._changes, step, self.total_steps, is_mixture)
        self.world.on_main(lambda: check_same_base(self.task, checkpoint))
        if self.world.is_main:
            warn_of_changes(self._earlier["provenance"], self._provenance)

    def _launches(self) -> list[Launch]:
        """Those that led to the checkpoint, and this one."""
        step = self.progress.step
        launches = launches_in(self._earlier)
        earlier = [launch for launch in launches if launch.step < step]
        idle = launches[len(earlier) :]  # which saved the checkpoint again, and made no step
        changed = [key for launch in idle for key in launch.changed] + self._changes.allowed
        is_branch = self._locked.is_branching or any(launch.is_branch for launch in idle)
        return [*earlier, Launch(time.time(), step, list(dict.fromkeys(changed)), is_branch)]

    def _build_step(self) -> None:
        config, world, progress = self.config, self.world, self.progress
        self._modes = TrainEvalModes(self.task)  # after the optimizers, which freeze what they leave out
        can_join = config.train.exact or not config.train.strategy.startswith("zero")
        stages = self._closing(Stages(self.task, config.train.freeze, can_join))
        warn_of_shared_memory(self.task)
        self.strategy = self._closing(build_strategy(self.task, self.optimizers.by_name, config.train, world))
        self._modes.train()
        if config.train.freeze:
            self.strategy.freezing.staged = stages.released_later
            self.run.on("before_step", lambda _: stages.apply(progress), draws=False)
        self._settings = EpochSettings(self.task, world)
        self.ema = Ema(self.strategy, config.train.ema_decay)
        self._optimizer_modes = OptimizerModes(self.strategy, self.optimizers.by_name.values())
        self.eval_weights = self.ema if self.ema.enabled else self._optimizer_modes
        self.strategy.register_unfreeze_hook(self.ema.extend)
        self.strategy.register_unfreeze_hook(self._modes.release_unfrozen)
        self.fingerprints = Fingerprints(self.strategy, world, progress, self.folder, self._given.can_be_built_again())
        self.skips = Skips(config.guard.max_skipped, config.train.precision == "fp16", self.record)
        self.time = TimeAccount(self.clock, self.folder.read_summary())
        self.throughput = Throughput(config.log.peak_tflops, config.train.precision, world, progress, self.time)
        self.logger = MetricsLogger(
            config.log.every_steps,
            world,
            self.optimizers.by_name,
            progress,
            self.events,
            self.skips,
            self.throughput.measure,
            self.fingerprints.take if config.train.exact else None,
        )
        guards = {name: GradGuard(config.train, config.guard, world.device) for name in (ALL, *self.optimizers.by_name)}
        self.train_step = TrainStep(
            self.task,
            self.strategy,
            self.optimizers,
            guards,
            config,
            world,
            progress,
            self.logger,
            self.ema,
        )

    def _build_validation(self) -> None:
        config, world, clock = self.config, self.world, self.clock
        seconds_left = (
            config.train.max_minutes and config.train.max_minutes * 60 - clock.seconds("startup") - clock.before
        )
        requests = StopRequests(self.folder if world.is_main else None, self._locked.tokens, seconds_left)
        self.sync = StepSync(world, requests)
        self.hooks = self._closing(hooks_for(self.task, self.strategy, world))
        self.evaluator = Evaluator(
            self.task, self.strategy, self._modes, self.sync, world, clock, config.seed, self.hooks
        )
        self.validation = Validation(
            config,
            self._validate if self._val_loaders else None,
            self.progress,
            self.logger,
            self.events,
            clock,
            spellings if isinstance(self.task, Lightning) else None,
        )

    def _build_checkpointer(self) -> None:
        self._lineage = self._launches()
        about = self._about = {
            "config": self.config.recorded(),
            "definition": self._definition,
            "total_steps": self.total_steps,
            "micro_batch_size": self.config.data.micro_batch_size,
            "reading": self.loaders.reading,
            "provenance": self._provenance,
            "launches": [asdict(launch) for launch in self._lineage],
            "base": self._base,
            "tied": state_dict.tied_keys(self.task),
            "buffers": [plain_name(name) for name, _ in self.task.named_buffers()],
            "optimizers": {name: type(each).__name__ for name, each in self.optimizers.by_name.items()},
        }
        about |= {"data_notes": vars(self.task.data_notes)} if isinstance(self.task, Pretrained | Supervised) else {}
        self.state = RunState(
            self.strategy, self.ema, self._optimizer_modes, about, self._late_buffers.names, self.checkpoint
        )
        parts = self.progress, self.validation, self.logger, self.sync, self.events, self.clock, self.fingerprints
        self.checkpointer = self._closing(
            Checkpointer(self.config.checkpoint, self.state, self.folder, self.world, *parts, self._locked.mirror)
        )

    def _restore(self) -> None:
        """Name what checkpoints keep, and load it. The names are part of the checkpoint format."""
        state, progress = self.state, self.progress
        is_sharded = isinstance(self.train_loader.sampler, ShardSampler)
        # Progress was loaded first, since the other parts are built from it.
        state.keep("progress", GatheredProgress(progress, self.world) if is_sharded else progress, restore=False)
        self.train_loader.set_epoch(progress.epoch)
        state.keep("data", self.train_loader.changes)
        state.keep("modes", self._modes)
        state.keep("settings", self._settings)
        state.keep("events", self.events)
        state.keep("journal", self.logger)
        state.keep("skips", self.skips)
        state.keep("gates", self.train_step)
        state.keep("strategy", StrategyHistory(self.strategy))
        state.keep("validation", self.validation)
        if self._changes.has_other_validation:
            self.validation.start_afresh()
        if self._changes.keys and (branches := [launch.step for launch in self._lineage if launch.is_branch]):
            self.validation.forget_up_to(branches[-1])  # it is no longer the model that its parent would have become
        state.keep("time", self.time)
        state.keep("optimizers", ExtraOptimizerState(self.optimizers.by_name))
        # The saved rates would undo a change that the user has allowed.
        retuned = any(compare.under(key, ("optimizer", "optimizers", "schedule")) for key in self._changes.keys)
        state.keep("schedules", self.schedules, restore=not retuned)
        if retuned and self.checkpoint:
            self.schedules.catch_up(progress, self.checkpoint["state/schedules"])

        source = self.config.train.init_from
        if source and (not self.checkpoint or lacks_initial_weights(self.checkpoint, self.task, Path(source))):
            load_weights(self.task, self.strategy, self.config.train, self.world)
            self.ema.restart()
        if self._first_state is not None:
            self.strategy.load_optimizer_state(self._first_state, self.optimizers.by_name)
            self.schedules.catch_up(progress, {"groups": {}})
            self._unfinished = self._first_state = None
        if self.checkpoint:
            state.restore_tensors(self.checkpoint)
            self.checkpointer.mark_saved()
            self.fingerprints.latest, self.fingerprints.step = self._earlier["fingerprint"], progress.step
        self.schedules.start(progress, self.total_steps or self.config.train.tokens)

    # What the parts call

    def record(self, event: str, **facts: Any) -> None:
        """Add a line to the run's history, on rank zero."""
        if self.world.is_main:
            self.folder.record(event, **facts)

    def check_test_sets(self) -> None:
        """Raise if one cannot give a loss. Collective."""
        check_test_sets(self._objects.test, self._objects.train, self.loaders.alone, self.evaluator)

    def _follow_token_budget(self, coming: float) -> None:
        """Stretch the schedule, so that the share of it that has passed is the share of the tokens that is spent."""
        if tokens := self.config.train.tokens:
            progress = self.progress
            self.total_steps = self._about["total_steps"] = self.train_loader.total_steps(progress, coming)
            length = progress.step * tokens / progress.weight if progress.weight else self.total_steps or tokens
            self.schedules.start(progress, min(length, self.train_loader.most_steps(progress) or length))

    def _validate(self) -> dict[str, float]:
        with self.eval_weights.applied():
            return self.evaluator.measure("val", self._val_loaders)

    def _seed_handlers(self, event: Event) -> None:
        seed = derive(self.config.seed, Purpose.HANDLER, zlib.crc32(event.encode()), self.progress.step)
        seed_host_and_device(seed, self.world.device)

    def _closing(self, part: Part) -> Part:
        return self._stack.enter_context(closing(part))
