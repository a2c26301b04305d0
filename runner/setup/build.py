"""Building a `Trainer` from a config, and bringing it to where the run stands."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.callbacks.lightning.hooks import hooks_for
from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.distributed.build import build_engine
from runner.distributed.model.late_shapes import LateBuffers, shape_like
from runner.distributed.world import World
from runner.optim.intervals import RunSpan
from runner.optim.optimizers import Optimizers
from runner.optim.schedules import Schedules
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.events import Event, Events, Handler
from runner.runtime.progress import Progress
from runner.runtime.seeds import seed_handlers
from runner.runtime.stopping import StopRequests
from runner.setup.changes import NO_CHANGES, Changes, define
from runner.setup.folder import LockedRunFolder
from runner.setup.frozen_base import base_samples
from runner.setup.init_from import UnfinishedRun
from runner.setup.lazy_layers import initialise_lazy
from runner.setup.lightning.optimizers import optimizers_of
from runner.setup.lightning.reloads import Reloads, epochs_between_reloads
from runner.setup.lightning.training import prepare_training
from runner.setup.loaders import Loaders, RunData, build_data
from runner.setup.objects import GivenObjects
from runner.setup.provenance import launch_provenance
from runner.setup.ranks import align_optimizers, align_task, check_same_objects
from runner.setup.resume import Inputs, about_launch, check_resume, launches_until_now, resume, start_new_run
from runner.tasks import Lightning
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import spellings
from runner.tasks.scores import better_direction
from runner.trainer.checkpointer import Checkpointer
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.ema import Ema, OptimizerModes
from runner.trainer.evaluator import Evaluator
from runner.trainer.final_test import FinalTest
from runner.trainer.fingerprints import Fingerprints
from runner.trainer.going_back import GoingBack
from runner.trainer.length import RunLength
from runner.trainer.marks import Marks
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.skips import Skips
from runner.trainer.metrics.throughput import Throughput, TimeAccount
from runner.trainer.rescue import Rescue
from runner.trainer.stages import Stages
from runner.trainer.state import TrainState
from runner.trainer.step import TrainStep
from runner.trainer.sync import StepSync
from runner.trainer.task_hooks import TaskHooks
from runner.trainer.task_settings import TaskAttributes, TrainEvalModes, momentum_teachers
from runner.trainer.trainer import Trainer
from runner.trainer.validation import Validation

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BuiltRun:
    """A trainer that is ready but for its listeners, with what set-up knows of it and the loop does not."""

    trainer: Trainer
    data: RunData
    checkpoint: Checkpoint | None  # the one that it goes on from
    changes: Changes  # since that checkpoint


def build_run(
    config: Config,
    given: GivenObjects,
    world: World,
    locked: LockedRunFolder,
    clock: Clock,
    undo: ExitStack,
    found_size: int | None = None,
) -> BuiltRun:
    """Build every part of one launch, and load the checkpoint that it goes on from. It writes nothing. Collective.

    Args:
        config: With no `auto` left in its strategy and precision.
        given: The objects that were handed to `fit`.
        world: The processes.
        locked: The run folder, and the checkpoint to go on from.
        clock: It has been running since the process started.
        undo: Gets what must be closed, and what undoes the changes to the user's objects.
        found_size: The micro-batch size that a new run's `auto` stands for.
    """
    checkpoint = locked.checkpoint

    # The data and the task, and how far the run has come.
    data = build_data(config, given, world, checkpoint, clock, found_size)
    config = data.objects.config.replacing({"data.micro_batch_size": data.micro_batch_size})
    task = data.objects.task
    progress = Progress()
    unfinished = None  # another trainer's run, which this one takes over
    if checkpoint:
        progress.load_state_dict(checkpoint["state/progress"])
    elif config.train.init_from and config.train.init_progress:
        unfinished = UnfinishedRun.at(Path(config.train.init_from))
        unfinished.move(progress, data.train, data.loaders.batch_size)
    length = RunLength(data.train, progress, config.train.tokens)
    provenance = {}
    if world.is_main:
        provenance = launch_provenance(data.objects, given, config.train.init_from, world.device, undo)
    late_buffers = _prepare_task(config, data, world, checkpoint)

    # The optimizers. A change that a resume does not allow is refused here, before any sharding.
    if isinstance(task, Lightning):
        prepare_training(task.host, config, data.train, length, progress, undo)
        optimizer, scheduler = optimizers_of(task.host, config, given.optimizer, given.scheduler, checkpoint)
        given = replace(given, optimizer=optimizer, scheduler=scheduler)
    if given.optimizer is None:  # the config's is built, and so its name is written down
        config = config.with_origin(replace(config.origin, leaves_optimizer_open=False))
    optimizers = undo.enter_context(closing(Optimizers(task, config.optimizer, config.optimizers, given.optimizer)))
    config = _with_default_schedule(config, given, checkpoint)
    definition = define(config, given, optimizers, data.train.sampler.length, data.loaders.batch_size)
    check_same_objects(definition, world)
    align_optimizers(task, optimizers.by_name, world)
    direction = partial(_direction, config, task)
    schedules = undo.enter_context(closing(Schedules(optimizers, config.schedule, direction, given.scheduler)))
    span = RunSpan(length.total_steps, data.train.steps_per_epoch, config.train.epochs)
    schedules.settle_intervals(span, checkpoint["state/schedules"] if checkpoint else None)
    optimizer_state = unfinished.optimizer_state(task, optimizers.by_name) if unfinished else None
    inputs = Inputs(definition, provenance, base_samples(task) if world.is_main else {})
    changes = NO_CHANGES
    if checkpoint:
        changes = check_resume(checkpoint, config, inputs, data, schedules, length.total_steps, world)

    # The engine, which shards the task, and the state around it.
    # After the optimizers, which freeze what they leave out.
    teachers = (
        checkpoint["about"]["momentum_teachers"] if checkpoint else world.on_main(lambda: momentum_teachers(task))
    )
    modes = TrainEvalModes(task, teachers)
    stages = undo.enter_context(closing(Stages(task, config.train.freeze, _can_add_trainable(config))))
    engine = build_engine(task, optimizers.by_name, config.train, world, undo)
    events = Events(
        lambda event: seed_handlers(event, config.seed, progress.step, world.device), engine.sharding.around_handler
    )
    modes.train()
    if config.train.freeze:
        engine.model.freezing.staged = stages.released_later
        events.add(Handler(Event.BEFORE_STEP, lambda _: stages.apply(progress), is_builtin=True))
    ema = Ema(engine.sharding, config.train.ema_decay)
    engine.observers += [ema, modes]
    state = TrainState(
        world=world,
        progress=progress,
        length=length,
        loader=data.train,
        engine=engine,
        optimizers=optimizers,
        schedules=schedules,
        ema=ema,
        optimizer_modes=OptimizerModes(engine.sharding, optimizers.by_name.values()),
        modes=modes,
        attributes=TaskAttributes(task, world),
        late_buffers=late_buffers,
    )

    # The loop's parts.
    launches = launches_until_now(checkpoint, progress.step, changes, locked.is_branching)
    about = about_launch(config, task, inputs, launches)
    about |= {"size_is_default": data.micro_batch_size_is_default, "momentum_teachers": teachers}
    if isinstance(task, Lightning):
        _join_module(task.host, data, state)
    hooks = undo.enter_context(closing(hooks_for(task, engine, world)))
    trainer = _build_trainer(config, state, data, events, hooks, locked, clock, about, given.can_be_built_again())
    undo.callback(trainer.checkpointer.close)

    if checkpoint:
        resume(trainer, checkpoint, changes, launches)
        trainer.going_back.take_noted()
    else:
        start_new_run(trainer, optimizer_state)
    return BuiltRun(trainer, data, checkpoint, changes)


def _prepare_task(config: Config, data: RunData, world: World, checkpoint: Checkpoint | None) -> LateBuffers:
    """Give the task the same weights in the same order on every process, and room for the checkpoint's."""
    task = data.objects.task
    without_workers = config.data.model_copy(update={"workers": 0})
    align_task(task, world)
    initialise_lazy(
        task, lambda: Loaders(without_workers, config.seed, data.objects, World(_CPU)).training(), config.seed
    )
    late_buffers = LateBuffers(task)
    if checkpoint:
        shape_like(task, checkpoint, _CPU)
    return late_buffers


def _join_module(host: Host, data: RunData, state: TrainState) -> None:
    """Show a LightningModule its optimizers, and have its loaders made anew if they are to be."""
    host.trainer.show_optimizers(list(state.optimizers.by_name.values()))
    if epochs_between_reloads(host):
        reloads = Reloads(host, state, data.val, data.loaders.of_sets, data.objects.collate)
        data.train.loader_of_epoch = reloads
        state.keep("reloads", reloads)


def _with_default_schedule(config: Config, given: GivenObjects, checkpoint: Checkpoint | None) -> Config:
    """Return the config with no schedule, if it asks for none and the optimizer was handed in without a scheduler.

    A run that began under OneCycle keeps it.
    """
    if given.optimizer is None or given.scheduler is not None or not config.origin.leaves_schedule_open:
        return config
    if checkpoint and checkpoint["about"]["definition"].get("schedule.name") == config.schedule.name:
        return config
    return config.replacing({"schedule": {"name": "constant"}})


def _direction(config: Config, task: nn.Module, metric: str | None) -> str | None:
    """Return `min` or `max` for a metric, or None if that is not known. For `eval.monitor`, or None, it must be."""
    settings = config.eval
    if metric and metric != settings.monitor:
        return better_direction(metric, task)
    mode = better_direction(settings.monitor, task) if settings.mode == "auto" else settings.mode
    if mode is None:
        raise InputError(
            f"It is not known whether less or more {settings.monitor} is better. Set eval.mode=min or max."
        )
    return mode


def _monitors_mode(config: Config, state: TrainState) -> str:
    """Return `min` or `max` for `eval.monitor`. A run that validates only once has nothing to compare."""
    first_validation = config.eval.every_steps or state.loader.steps_per_epoch or 0
    validates_once = not state.length.is_estimated and (state.length.total_steps or math.inf) <= first_validation
    if validates_once and config.eval.mode == "auto":
        return better_direction(config.eval.monitor, state.task) or "min"
    return str(_direction(config, state.task, None))


def _build_trainer(
    config: Config,
    state: TrainState,
    data: RunData,
    events: Events,
    hooks: TaskHooks,
    locked: LockedRunFolder,
    clock: Clock,
    about: dict[str, Any],
    can_be_built_again: bool,
) -> Trainer:
    """Build the parts that the loop calls, and name those whose state checkpoints keep."""
    world = state.world
    progress = state.progress
    folder = locked.folder

    fingerprints = Fingerprints(state.engine.sharding, world, progress, folder, can_be_built_again)
    skips = Skips(config.guard, config.train.precision == "fp16", folder if world.is_main else None)
    time_account = TimeAccount(clock, folder.read_summary())
    logger = MetricsLogger(
        every=config.log.every_steps,
        world=world,
        optimizers=state.optimizers.by_name,
        progress=progress,
        events=events,
        skips=skips,
        throughput=Throughput(config.log.peak_tflops, config.train.precision, world, progress, time_account),
        fingerprint=fingerprints.take if config.train.exact else None,
    )
    train_step = TrainStep(state, config, logger, hooks.stepper)

    seconds_left = None
    if config.train.max_minutes:
        seconds_left = config.train.max_minutes * 60 - clock.seconds("startup") - clock.before
    sync = StepSync(world, StopRequests(folder if world.is_main else None, locked.tokens, seconds_left))
    evaluator = Evaluator(state.engine, state.modes, sync, world, clock, config.seed, hooks)

    def validate() -> dict[str, float]:
        with state.eval_weights():
            return evaluator.measure("val", data.val)

    validation = Validation(
        config=config,
        mode=_monitors_mode(config, state),
        measure=validate if data.val else None,
        progress=progress,
        logger=logger,
        events=events,
        clock=clock,
        spellings=spellings if isinstance(state.task, Lightning) else None,
        own_rule=hooks.is_validation_due,
    )
    checkpointer = Checkpointer(
        settings=config.checkpoint,
        state=state,
        about=about,
        folder=folder,
        validation=validation,
        logger=logger,
        sync=sync,
        events=events,
        clock=clock,
        fingerprints=fingerprints,
        mirror=locked.mirror,
    )

    # These names are part of the checkpoint format. "journal" has the logger's means, and "gates" the `GradGuard`s.
    state.keep("events", events)
    state.keep("journal", logger)
    state.keep("skips", skips)
    state.keep("gates", train_step)
    state.keep("validation", validation)
    state.keep("time", time_account)

    batch = CurrentBatch(state.engine, data.train, sync, events)
    marks = Marks(state, batch, sync, events, clock)
    going_back = GoingBack(checkpointer, marks, train_step, can_be_built_again)
    state.keep("rolled_back", going_back)
    rescue = Rescue(marks, checkpointer, config.guard.grace_seconds)
    going_back.listeners.append(lambda step: rescue.note_about())
    if marks.is_enabled and world.size > 1:
        state.engine.observers.append(logger.spare_terms)
    state.engine.observers.append(marks)

    return Trainer(
        config=config,
        world=world,
        folder=folder,
        clock=clock,
        events=events,
        state=state,
        loader=data.train,
        sync=sync,
        batch=batch,
        train_step=train_step,
        hooks=hooks,
        logger=logger,
        evaluator=evaluator,
        validation=validation,
        final_test=FinalTest(
            state, evaluator, folder, data.test, data.objects.test, data.objects.train, data.loaders.alone
        ),
        checkpointer=checkpointer,
        marks=marks,
        going_back=going_back,
        rescue=rescue,
    )


def _can_add_trainable(config: Config) -> bool:
    """Return whether frozen parameters may stay out of the engine at first. DeepSpeed takes them only at its start."""
    return config.train.exact or not traits_of(config.train.strategy).uses_deepspeed
