"""Attaching everything that listens to a run: the built-in callbacks, the task, and the user's own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, cast

from torch import nn

from runner.callbacks.checks.audit import Audit
from runner.callbacks.checks.forward_effects import ForwardEffects
from runner.callbacks.checks.loss_check import LossCheck
from runner.callbacks.checks.loss_spikes import LossSpikes
from runner.callbacks.checks.packing import PackingCheck
from runner.callbacks.checks.self_check import SelfCheck
from runner.callbacks.checks.slow_ranks import SlowRanks
from runner.callbacks.checks.teams import PiecesStayInside, TeamsAgree, WholeWeightsAgree
from runner.callbacks.checks.watchdog import Watchdog
from runner.callbacks.completions import Completions
from runner.callbacks.console_output import ConsoleOutput
from runner.callbacks.handler_state import HandlerState
from runner.callbacks.histograms import Histograms
from runner.callbacks.history import History
from runner.callbacks.lightning.hooks import LightningHooks
from runner.callbacks.metrics_file import MetricsFile
from runner.callbacks.profiler import Profiler
from runner.callbacks.summary import Summary
from runner.callbacks.trackers.media import Media
from runner.callbacks.trackers.tensorboard import TensorBoard
from runner.callbacks.trackers.tracker import Tracker, Trackers
from runner.callbacks.trackers.wandb import Wandb
from runner.config.targets import build
from runner.hf.post_training import GRPO
from runner.hf.pretrained import Generating
from runner.hf.tasks import CausalLM
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.events import Callback, Event, Handler
from runner.setup.build import BuiltRun
from runner.setup.description import describe_launch, describe_mixture
from runner.setup.mistakes import likely_mistakes, refuse_ambiguous
from runner.setup.objects import GivenObjects
from runner.tasks.task import event_methods, members_of
from runner.trainer.run import Run
from runner.trainer.state import Stateful
from runner.trainer.trainer import Trainer


def attach_listeners(built: BuiltRun, given: GivenObjects, debug: bool, undo: ExitStack) -> None:
    """Attach the built-in callbacks, the task, the config's callbacks and the `given` ones. They run in that order."""
    trainer = built.trainer
    listeners, users_trackers = _users_listeners(trainer, given.callbacks)
    metrics_file = MetricsFile(trainer.folder, trainer.logger, trainer.state.progress, trainer.world.is_main)
    trainer.going_back.listeners.append(metrics_file.cut_back)
    summary = Summary(trainer)
    trackers = _trackers(trainer, users_trackers, metrics_file, summary)
    run = _show_run(trainer, trackers)
    undo.callback(trackers.finish, run)

    plan = describe_launch(built, debug)
    refuse_ambiguous(built, given)
    warnings = list(likely_mistakes(built))
    builtin = [
        metrics_file,
        History(trainer.folder, trainer.world),
        summary,
        ConsoleOutput(plan, warnings, trainer, debug),
        trackers,
        *_checks_and_probes(built, trackers),
    ]
    state_names = Counter[str]()
    for callback in builtin:
        if hasattr(callback, "close"):
            undo.enter_context(closing(callback))
        _attach(trainer, callback, state_names, is_builtin=True)
    _add_builtin_handlers(trainer)
    _attach_users(built, run, listeners, state_names, writes_files=not debug)
    members = members_of(trainer.state.task)
    knows_peak = all(trainer.world.gather(trainer.logger.throughput.peak))
    if knows_peak and not (members.update or members.optimizes_manually):
        _count_flops_once(trainer)  # after the user's handlers, which may change the batch


def attach_only_users(built: BuiltRun) -> Run:
    """Attach the task and the config's callbacks, less any trackers, and return the `Run` that they see."""
    listeners, _ = _users_listeners(built.trainer, ())
    run = _show_run(built.trainer, Trackers([]))
    _attach_users(built, run, listeners, Counter(), writes_files=False)
    return run


def _checks_and_probes(built: BuiltRun, trackers: Trackers) -> Iterator[Callback]:
    """Yield the callbacks that watch the run, as the config turns them on."""
    trainer = built.trainer
    train = trainer.config.train
    size_is_default = built.data.micro_batch_size_is_default
    log = trainer.config.log
    guard = trainer.config.guard
    engine = trainer.state.engine
    world = trainer.world
    yield SelfCheck(trainer.state)
    if size_is_default:
        yield LossCheck(engine, world, train.precision)
    yield ForwardEffects(engine, world, log.every_steps, size_is_default, train.allow_stateful_forward)
    if guard.hang_seconds or world.size > 1:
        yield Watchdog(guard, trainer.folder, world, trainer.clock, trainer.rescue)
    if guard.rollback:
        yield LossSpikes(guard.rollback, trainer.going_back, trainer.checkpointer)
    if guard.audit_steps:
        yield Audit(guard.audit_steps, trainer.checkpointer)
    if guard.slow_rank_steps and world.size > 1:
        yield SlowRanks(guard.slow_rank_steps, engine, world, trainer.clock, trainer.folder)
    if log.histograms_every_steps:
        yield Histograms(log.histograms_every_steps, engine, trackers)
    if log.profile.start:
        yield Profiler(log.profile.start, log.profile.steps)
    if world.data.stride > 1:
        yield TeamsAgree(trainer.batch, world)
    if engine.model.splits:
        yield PiecesStayInside(engine, world)
    if world.tensor.size > 1:
        yield WholeWeightsAgree(engine, world)
    if isinstance(trainer.state.task, CausalLM):
        yield PackingCheck(trainer.state.task, trainer.batch, trainer.evaluator, world)
    if isinstance(trainer.state.task, GRPO):
        yield Completions(engine)


def _trackers(trainer: Trainer, users: list[Tracker], metrics_file: MetricsFile, summary: Summary) -> Trackers:
    log = trainer.config.log
    trackers = [*users, Media(trainer.folder)]
    if log.wandb.mode != "disabled":
        trackers.append(Wandb(log.wandb, lambda: metrics_file.length, summary.of))
    if log.tensorboard:
        trackers.append(TensorBoard(trainer.validation.best))
    return Trackers(trackers if trainer.world.is_main else [])


def _add_builtin_handlers(trainer: Trainer) -> None:
    def compare_replicas(run: Run) -> None:
        trainer.checkpointer.fingerprints.take()

    def tell_of_mixture(run: Run) -> None:
        text = describe_mixture(trainer)
        if text:
            console.say(text)

    size = None

    def note_batch_size(run: Run) -> None:
        nonlocal size
        if size != trainer.loader.sampler.batch_size:
            size = trainer.loader.sampler.batch_size
            console.say(f"From step {run.step + 1}, a batch has {size} samples.")
            if run.is_main:
                trainer.folder.record("batch", step=run.step, size=size)

    if trainer.config.data.batch_schedule:
        trainer.events.add(Handler(Event.BEFORE_STEP, note_batch_size, is_builtin=True))
    drift_steps = trainer.config.guard.drift_steps
    if drift_steps and trainer.world.size > 1:
        trainer.events.add(Handler(Event.AFTER_STEP, compare_replicas, every=drift_steps, is_builtin=True))
    if trainer.config.train.tokens and not trainer.state.progress.step:
        trainer.events.add(Handler(Event.AFTER_STEP, tell_of_mixture, once=1, is_builtin=True))


def _count_flops_once(trainer: Trainer) -> None:
    def count(run: Run) -> None:
        batch = trainer.batch.synced
        if batch.weight:
            handler.remove()
            trainer.logger.throughput.count_flops(trainer.state.engine, batch)

    handler = trainer.events.add(Handler(Event.BEFORE_STEP, count))


def _show_run(trainer: Trainer, trackers: Trackers) -> Run:
    run = Run(trainer, trackers)
    trainer.events.run = run
    return run


def _users_listeners(trainer: Trainer, given: Sequence[Any]) -> tuple[list[Any], list[Tracker]]:
    """Return the user's callbacks and handlers, and apart from them the trackers. It declares their custom events."""
    listeners = []
    trackers = []
    for listener in (*build(trainer.config.callbacks), *given):
        if isinstance(listener, Tracker):
            trackers.append(listener)
        else:
            listeners.append(listener)
    for listener in (trainer.state.task, *listeners):
        trainer.events.register(*getattr(type(listener), "events", ()))
    return listeners, trackers


def _attach_users(
    built: BuiltRun, run: Run, listeners: Sequence[Any], state_names: Counter[str], writes_files: bool
) -> None:
    trainer = built.trainer
    if isinstance(trainer.hooks, LightningHooks):
        trainer.hooks.listen(run, trainer.state, trainer.logger, writes_files)
    for handler in handlers_of_task(trainer.state.task):
        trainer.events.add(handler)
    _keep_handlers_state(built, listeners)
    for listener in listeners:
        if isinstance(listener, Handler):
            trainer.events.add(listener)
        else:
            _attach(trainer, listener, state_names, is_builtin=False)


def handlers_of_task(task: nn.Module) -> list[Handler]:
    """Return a handler for each of the task's methods that listens to an event."""
    handlers = [Handler(event, method) for event, method in event_methods(task, Event).items()]
    if isinstance(task, Generating):  # it is not named after the event, which leaves that to a subclass
        handlers.insert(0, Handler(Event.AFTER_EVAL, task.show_samples))
    return handlers


def _keep_handlers_state(built: BuiltRun, listeners: Sequence[Any]) -> None:
    state = built.trainer.state
    saved_elsewhere = [
        *state.task.modules(),
        *state.optimizers.by_name.values(),
        *state.schedules.schedulers(),
        built.data.objects.train,
        *listeners,
    ]
    may_go_back = bool(built.trainer.checkpointer.may_go_back_to)
    state.keep("handlers", HandlerState(listeners, saved_elsewhere, state.parts, saves_all=may_go_back))


def _attach(trainer: Trainer, callback: Any, state_names: Counter[str], is_builtin: bool) -> None:
    if not isinstance(callback, Callback):
        raise InputError(
            f"callbacks: {callback!r} is not a runner.Callback or a runner.Tracker. "
            "For a plain function, use runner.on(event, function)."
        )
    name = None
    if hasattr(callback, "state_dict"):  # also on a process that leaves it out, so that all number the later ones alike
        name = state_name(type(callback).__name__, state_names)
    if trainer.world.is_main or not callback.main_only:
        trainer.events.attach(callback, is_builtin)
        if name:
            trainer.state.keep(name, cast(Stateful, callback))


def state_name(class_name: str, state_names: Counter[str]) -> str:
    """Return the name of a callback's state: its class's, with a number from the second callback of that class on."""
    name = f"callbacks/{class_name}"
    state_names[name] += 1
    number = state_names[name]
    return name if number == 1 else f"{name}-{number}"
