"""One launch of a run: its parts are built and restored, and the loop runs until the run ends or is asked to stop."""

import zlib
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import open_weights, weights_in
from runner.config import compare
from runner.config.external.accelerate import check_process_count
from runner.config.external.reconcile import reconcile
from runner.config.load import for_debugging, run_dir_of
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.data.batch import SyncedBatch
from runner.data.loader import TrainLoader
from runner.data.streams import ShardSampler
from runner.distributed import state_dict
from runner.distributed.build import build_strategy
from runner.distributed.numerics import numerics
from runner.distributed.strategy import ALL
from runner.distributed.world import World, process_count
from runner.optim.extra_state import ExtraOptimizerState
from runner.optim.optimizers import Optimizers
from runner.optim.schedules import Schedules
from runner.optim.stepping import GradGuard
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.progress import Progress
from runner.runtime.seeds import Purpose, derive, generators_restored, seed_host_and_device
from runner.runtime.stopping import StopRequests, catching_signals
from runner.runtime.torch_internals import plain_name
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.ema import Ema, OptimizerModes
from runner.trainer.evaluator import Evaluator
from runner.trainer.events import Event, Events
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.skips import Skips
from runner.trainer.metrics.throughput import Throughput, TimeAccount
from runner.trainer.result import Result
from runner.trainer.run import Run
from runner.trainer.setup.changes import accept_changes, define, keep_earlier_best
from runner.trainer.setup.first_forward import LateBuffers, initialise_lazy, shape_like
from runner.trainer.setup.folder import LockedRunFolder
from runner.trainer.setup.listeners import attach_listeners
from runner.trainer.setup.loaders import Loaders, micro_batch_size
from runner.trainer.setup.messages import add_hint
from runner.trainer.setup.objects import GivenObjects, build_objects
from runner.trainer.setup.provenance import provenance_of, warn_of_changes
from runner.trainer.setup.ranks import align_optimizers, align_task, check_same_config, check_same_objects
from runner.trainer.state import GatheredProgress, RunState, StrategyHistory, lacks_initial_weights
from runner.trainer.step import TrainStep
from runner.trainer.sync import AgreedError, Interrupted, Request, StepSync
from runner.trainer.task_settings import EpochSettings, TrainEvalModes
from runner.trainer.validation import Validation

_CPU = torch.device("cpu")
Part = TypeVar("Part", bound=Any)


def train(config: Config, given: GivenObjects, debug: bool, started_ago: float = 0.0) -> Result:
    """Join the other processes, lock the run folder, and run a `Trainer`.

    Args:
        config: Already checked.
        given: The objects that were handed to `fit`.
        debug: Whether to make a few steps in this process alone, in a temporary folder.
        started_ago: The seconds that the process has spent on starting, which count against `train.max_minutes`.
    """
    clock = Clock(started_ago)
    with ExitStack() as stack:
        stack.enter_context(in_project(config))
        stack.enter_context(generators_restored())
        if not debug:
            check_process_count()
            stack.enter_context(catching_signals())
        config = reconcile(config, 1 if debug else process_count())
        config = for_debugging(config) if debug else config
        world = World.join(config.train, config.guard, alone=debug)
        check_same_config(config, world)
        stack.enter_context(numerics(config.train))
        locked = stack.enter_context(LockedRunFolder(run_dir_of(config), config.train.resume, world))
        try:
            result = Trainer(config, given, world, locked, clock, stack).fit(debug)
        except Exception as error:
            add_hint(error, config.train.strategy)
            raise
    world.barrier()  # nobody goes on before rank zero has written all and let go of the folder
    return result


class Trainer:
    """Builds a run's parts, restores them from its checkpoint, and runs the loop. Every process has one.

    Args:
        config: With no `auto` left in its strategy and precision.
        given: The objects that were handed to `fit`.
        world: The processes.
        locked: The run folder, and the checkpoint to go on from.
        clock: It has been running since the process started.
        stack: Gets what must be closed, and what undoes the changes to the user's objects.
    """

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

    def fit(self, debug: bool) -> Result:
        """Train to the end, or until the processes agree to stop."""
        if summary := self.world.on_main(self._summary_if_finished):
            console.say(
                f"{self.folder.path} finished at step {self.progress.step}. There is nothing to do. "
                "For a new run, give another name."
            )
            self.checkpointer.check_best_is_kept()
            self._settings.start()
            return self._result("finished", summary["metrics"])
        self.trackers = attach_listeners(self, self._given.callbacks, debug, self._stack)
        self.world.on_main(self._commit)
        self.checkpointer.check_best_is_kept()
        try:
            self.events.fire(Event.BEFORE_RUN)
            for switches in (self.strategy.freezing, self._modes, self._settings):
                switches.start()
            self.status = self._train_and_test()
            self.events.fire(Event.AFTER_RUN)
            self.logger.flush()
        except BaseException as error:
            self.status, self.exception = "failed", error
            with suppress(Exception):  # the first error is the one to show
                self.events.fire(Event.ON_EXCEPTION)
            raise
        return self._result(self.status, self.logger.latest)

    # The loop

    def _loop(self) -> None:
        self._after_step()  # the last launch may have been stopped in the middle of a validation
        with closing(self.train_loader.starting_at(self.progress)) as batches:
            while not self.train_loader.exhausted(self.progress) and not self.progress.stopped_early:
                begins_epoch = self.progress.between_epochs
                if begins_epoch:  # its handlers may change the data, so they come before the batch is read
                    self.sync.sync()
                    if self._is_asked_to_stop():
                        break
                    self._begin_epoch()
                self.batch = self.sync.sync_batch(next(batches))  # the step's one collective on the host
                if not begins_epoch and self._is_asked_to_stop():
                    break
                self._step(self.batch)
                self._after_step()

    def _is_asked_to_stop(self) -> bool:
        """Whether the last sync ends the run as finished. It raises `Interrupted` if it ends only the launch."""
        self.progress.stopped_early |= self.sync.consume(Request.FINISH)
        self.sync.raise_if_interrupted()
        return self.progress.stopped_early

    def _begin_epoch(self) -> None:
        self.progress.begin_epoch()
        self.train_loader.set_epoch(self.progress.epoch)
        self._fire_between_epochs(Event.BEFORE_EPOCH)

    def _fire_between_epochs(self, event: Event) -> None:
        """A resume does not fire it again, so what its handlers change is noted."""
        with self.train_loader.watching(), self._settings.watching():
            self.events.fire(event)

    def _step(self, batch: SyncedBatch) -> None:
        progress, own = self.progress, batch.local
        self.events.fire(Event.BEFORE_STEP)
        self.train_step(batch)
        progress.advance(own.samples, batch.weight, own.cursor, self.train_loader.ends_epoch(own, progress))
        self.logger.after_step(is_last=self.train_loader.exhausted(progress))
        self.events.fire(Event.AFTER_STEP)

    def _after_step(self) -> None:
        if self.progress.settled:
            return
        self._validate_if_due(is_last=self.train_loader.exhausted(self.progress))
        self.progress.stopped_early |= self.sync.consume(Request.FINISH)  # which validation's syncs may have brought
        self.schedules.advance(self.progress, self.validation.monitored)
        if self.progress.epoch_done:
            self._fire_between_epochs(Event.AFTER_EPOCH)
        self.progress.settled = True
        self.logger.flush()
        self.checkpointer.save_if_due()

    def _validate_if_due(self, is_last: bool) -> None:
        if not self.validation.is_due(is_last):
            return
        if self._val_loaders:
            self.checkpointer.save_before_first_validation()
        with self._modes.validating():
            self.validation.run()

    # How a launch ends

    def _train_and_test(self) -> str:
        try:
            with self.clock.during("steps"):
                self._loop()
            self._finish()
        except Interrupted:
            self.checkpointer.save_now()
            return "interrupted"
        except Exception as error:
            if isinstance(error, AgreedError) or (self.world.size == 1 and self.validation.is_under_way):
                with suppress(Exception):  # the first error is the one to show
                    self.checkpointer.save_now()
            raise
        return "finished"

    def _finish(self) -> None:
        # After an early stop, the last training line and the last validation are still to do.
        self.logger.log_training()
        self._validate_if_due(is_last=True)
        self.checkpointer.save_now()
        self.checkpointer.save_final_weights()
        if self._test_loaders:
            self._test_best()
        self.logger.flush()

    def _test_best(self) -> None:
        last, ranked = self.folder.checkpoint(self.progress.step), self.validation.ranked_steps()
        best = self.world.on_main(lambda: store.best_whole(self.folder, ranked, last))
        console.say(f"Testing {best.name}.")
        shape_like(self.task, Checkpoint(best), self.world.device)
        self.strategy.load_state_dict(weights_in(Checkpoint(best)), best)
        try:
            with self._settings.as_in(Checkpoint(best)):
                self.logger.log(self.evaluator.measure("test", self._test_loaders))
        finally:
            shape_like(self.task, Checkpoint(last), self.world.device)
            self.strategy.load_state_dict(within(Checkpoint(last), "model/"), last)

    def _commit(self) -> None:
        self._locked.commit(self.config, self.progress)
        if self.checkpoint and (self.validation.started_afresh or "data.val" in self._changed_data):
            keep_earlier_best(
                self.checkpoint, self.folder, self.config.checkpoint.keep_best, self.validation.started_afresh
            )

    def _summary_if_finished(self) -> dict[str, Any] | None:
        summary, progress = self.folder.read_summary(), self.progress
        at_end = progress.stopped_early or self.train_loader.exhausted(progress)
        finished = summary.get("status") == "finished" and summary.get("step") == progress.step
        return summary if self.checkpoint and at_end and finished else None

    def _result(self, status: str, metrics: dict[str, float]) -> Result:
        if status == "finished":
            self._optimizer_modes.eval()  # so that the task is left with the weights to use
        loss = self.validation.record.loss
        return Result(
            status=status,
            step=self.progress.step,
            run_dir=self.folder.path,
            metrics=dict(metrics),
            best=self.validation.best(),
            last_loss=loss.get("last"),
            best_loss=loss.get("best"),
            best_epoch=loss.get("best_epoch"),
            task=self.task,
        )

    # Building the parts. Each stage needs those before it.

    def _build_data(self, config: Config) -> None:
        objects = self._objects = build_objects(config, self._given, self.world)
        size = micro_batch_size(config.data, objects.train, self.world, self._earlier.get("micro_batch_size"))
        self.micro_batch_size_is_default = size != config.data.micro_batch_size
        self.task, self.config = objects.task, config.replacing({"data.micro_batch_size": size})
        self.loaders = Loaders(self.config.data, config.seed, objects, self.world, self._earlier)
        self.train_loader = TrainLoader(self.loaders.training(), config.train, self.clock)
        self._val_loaders, self._test_loaders = self.loaders.held_out("val"), self.loaders.held_out("test")
        self.total_steps = self.train_loader.total_steps(self.progress)
        self._provenance = provenance_of(objects, self.world.device) if self.world.is_main else {}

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
        config, given, step = self.config, self._given, self.progress.step
        self.optimizers = self._closing(Optimizers(self.task, config.optimizer, config.optimizers, given.optimizer))
        length = self.train_loader.sampler.length
        self._definition = define(config, given, self.optimizers, length, self.loaders.batch_size)
        check_same_objects(self._definition, self.world)
        align_optimizers(self.task, self.optimizers.by_name, self.world)
        self.schedules = self._closing(Schedules(self.optimizers, config.schedule, config.eval, given.scheduler))
        self._changes: list[str] = []
        if self.checkpoint:
            self._changes = accept_changes(
                self._earlier, self._definition, config, self.schedules, step, self.total_steps
            )
        self._changed_data = warn_of_changes(self._earlier.get("provenance", {}), self._provenance)

    def _build_step(self) -> None:
        config, world, progress = self.config, self.world, self.progress
        self._modes = TrainEvalModes(self.task)  # after the optimizers, which freeze what they leave out
        self.strategy = self._closing(build_strategy(self.task, self.optimizers.by_name, config.train, world))
        self._modes.train()
        self._settings = EpochSettings(self.task, world)
        self.ema = Ema(self.strategy, config.train.ema_decay)
        self._optimizer_modes = OptimizerModes(self.strategy, self.optimizers.by_name.values())
        self.eval_weights = self.ema if self.ema.enabled else self._optimizer_modes
        self.strategy.register_unfreeze_hook(self.ema.extend)
        self.strategy.register_unfreeze_hook(self._modes.release_unfrozen)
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
        )
        guards = {name: GradGuard(config.train, config.guard, world.device) for name in (ALL, *self.optimizers.by_name)}
        self.train_step = TrainStep(
            self.task,
            self.strategy,
            self.optimizers,
            guards,
            config.seed,
            world.device,
            progress,
            self.logger,
            self.ema,
        )

    def _build_validation(self) -> None:
        config, world, clock = self.config, self.world, self.clock
        seconds_left = config.train.max_minutes and config.train.max_minutes * 60 - clock.seconds("startup")
        requests = StopRequests(self.folder if world.is_main else None, self._locked.tokens, seconds_left)
        self.sync = StepSync(world, requests)
        self.evaluator = Evaluator(self.task, self.strategy, self._modes, self.sync, world, clock, config.seed)
        self.validation = Validation(
            config.eval,
            config.checkpoint.keep_best,
            [config.data.val, config.data.limit_val],
            self._validate if self._val_loaders else None,
            self.progress,
            self.logger,
            self.events,
            clock,
        )

    def _build_checkpointer(self) -> None:
        about = {
            "config": self.config.plain(),
            "definition": self._definition,
            "total_steps": self.total_steps,
            "micro_batch_size": self.config.data.micro_batch_size,
            "reading": self.loaders.reading,
            "provenance": self._provenance,
            "tied": state_dict.tied_keys(self.task),
            "buffers": [plain_name(name) for name, _ in self.task.named_buffers()],
            "optimizers": {name: type(each).__name__ for name, each in self.optimizers.by_name.items()},
        }
        self.state = RunState(
            self.strategy, self.ema, self._optimizer_modes, about, self._late_buffers.names, self.checkpoint
        )
        parts = self.progress, self.validation, self.logger, self.sync, self.events, self.clock
        self.checkpointer = self._closing(
            Checkpointer(self.config.checkpoint, self.state, self.folder, self.world, *parts)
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
        state.keep("time", self.time)
        state.keep("optimizers", ExtraOptimizerState(self.optimizers.by_name))
        # The saved rates would undo a change that the user has allowed.
        retuned = any(compare.under(key, ("optimizer", "optimizers", "schedule")) for key in self._changes)
        state.keep("schedules", self.schedules, restore=not retuned)
        if retuned and self.checkpoint:
            self.schedules.catch_up(progress, self.checkpoint["state/schedules"])

        source = self.config.train.init_from
        if source and (not self.checkpoint or lacks_initial_weights(self.checkpoint, self.task, Path(source))):
            self.strategy.load_state_dict(open_weights(Path(source)), Path(source))
            self.ema.restart()
        if self.checkpoint:
            state.restore_tensors(self.checkpoint)
            self.checkpointer.mark_saved()
        self.schedules.start(progress, self.total_steps)

    # What the parts call

    def record(self, event: str, **facts: Any) -> None:
        """Add a line to the run's history, on rank zero."""
        if self.world.is_main:
            self.folder.record(event, **facts)

    def _validate(self) -> dict[str, float]:
        with self.eval_weights.applied():
            return self.evaluator.measure("val", self._val_loaders)

    def _seed_handlers(self, event: Event) -> None:
        seed = derive(self.config.seed, Purpose.HANDLER, zlib.crc32(event.encode()), self.progress.step)
        seed_host_and_device(seed, self.world.device)

    def _closing(self, part: Part) -> Part:
        return self._stack.enter_context(closing(part))
