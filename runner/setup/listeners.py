"""Attaching everything that listens to a run: the built-in callbacks, the task, and the user's own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, cast

from runner.callbacks.checks.forward_effects import ForwardEffects
from runner.callbacks.checks.self_check import SelfCheck
from runner.callbacks.checks.slow_ranks import SlowRanks
from runner.callbacks.checks.watchdog import Watchdog
from runner.callbacks.console_output import ConsoleOutput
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
from runner.hf.packing import check_separation, is_packed
from runner.hf.tasks import CausalLM
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.events import Callback, Event, Handler
from runner.setup.messages import describe_mixture, describe_plan, likely_mistakes
from runner.tasks.task import event_methods, members_of
from runner.trainer.run import Run
from runner.trainer.state import Stateful

if TYPE_CHECKING:
    from runner.setup.parts import Parts


def attach_listeners(parts: "Parts", given: Sequence[Any], debug: bool, stack: ExitStack) -> Trackers:
    """Attach the built-in callbacks, the task, the config's callbacks and the `given` ones. They run in that order."""
    listeners, own_trackers = _users_own(parts, given)
    metrics_file = MetricsFile(parts.folder, parts.logger)
    summary = Summary(parts.folder, parts.validation, parts.skips, parts.time, parts.sync, parts.fingerprints)
    trackers = _trackers(parts, own_trackers, metrics_file, summary)
    stack.callback(trackers.finish, parts.run)

    kept = Counter[str]()
    for callback in _built_in(parts, metrics_file, summary, trackers, debug):
        if hasattr(callback, "close"):
            stack.enter_context(closing(callback))
        _attach(parts, callback, kept, draws=False)
    if (every := parts.config.guard.drift_steps) and parts.world.size > 1:
        parts.run.on("after_step", lambda _: parts.fingerprints.take(), every=every, draws=False)
    if isinstance(parts.task, CausalLM):
        _check_packing_once(parts, parts.task)
    if parts.config.train.tokens and not parts.progress.step:
        parts.run.on("after_step", lambda _: _tell_of_mixture(parts), once=1, draws=False)
    _attach_users(parts, listeners, kept)
    if parts.throughput.peak and not members_of(parts.task).update:
        _count_flops_once(parts)  # after the user's handlers, which may change the batch
    return trackers


def attach_users_own(parts: "Parts") -> None:
    """Attach only the task and the config's callbacks, less any trackers."""
    _attach_users(parts, _users_own(parts, ())[0], Counter())


def _users_own(parts: "Parts", given: Sequence[Any]) -> tuple[list[Any], list[Tracker]]:
    own = [*build(parts.config.callbacks), *given]
    listeners = [each for each in own if not isinstance(each, Tracker)]
    for listener in (parts.task, *listeners):
        parts.events.register(*getattr(type(listener), "events", ()))
    return listeners, [each for each in own if isinstance(each, Tracker)]


def _attach_users(parts: "Parts", listeners: Sequence[Any], kept: Counter[str]) -> None:
    if isinstance(parts.hooks, LightningHooks):
        parts.hooks.listen(parts)
    for event, method in event_methods(parts.task, Event).items():
        parts.events.add(Handler(event, method))
    for listener in listeners:
        if isinstance(listener, Handler):
            parts.events.add(listener)
        else:
            _attach(parts, listener, kept, draws=True)


def _trackers(parts: "Parts", trackers: list[Tracker], metrics_file: MetricsFile, summary: Summary) -> Trackers:
    log = parts.config.log
    trackers.append(Media(parts.folder))
    if log.wandb.mode != "disabled":
        trackers.append(Wandb(log.wandb, lambda: metrics_file.length, summary.of))
    if log.tensorboard:
        trackers.append(TensorBoard(parts.validation.best))
    return Trackers(trackers if parts.world.is_main else [])


def _built_in(
    parts: "Parts", metrics_file: MetricsFile, summary: Summary, trackers: Trackers, debug: bool
) -> Iterator[Callback]:
    log, guard, world, clock = parts.config.log, parts.config.guard, parts.world, parts.clock
    yield metrics_file
    yield History(parts.folder, world)
    yield summary
    plan, mistakes = describe_plan(parts, debug), list(likely_mistakes(parts))
    yield ConsoleOutput(plan, mistakes, parts.validation, parts.fingerprints, debug)
    yield trackers
    yield SelfCheck(parts.strategy, parts.state, world, lambda: parts.batch)
    yield ForwardEffects(parts.strategy, parts.train_step, world, log.every_steps)
    if guard.hang_seconds:
        yield Watchdog(guard, parts.folder, world, clock)
    if guard.slow_rank_steps and world.size > 1:
        yield SlowRanks(guard.slow_rank_steps, world, clock, parts.strategy.timer, parts.record)
    if log.histograms_every_steps:
        yield Histograms(log.histograms_every_steps, parts.strategy, parts.train_step, trackers)
    if log.profile.start:
        yield Profiler(log.profile.start, log.profile.steps)


def _tell_of_mixture(parts: "Parts") -> None:
    if text := describe_mixture(parts):
        console.say(text)


def _check_packing_once(parts: "Parts", task: CausalLM) -> None:
    def check(run: Run) -> None:
        handler.remove()
        own = parts.batch.local.micro_batches if parts.batch else []
        if task.data_notes.is_packed or parts.world.sum([any(is_packed(micro.data) for micro in own)])[0]:
            check_separation(task.model, parts.evaluator.infer, min(2, parts.config.data.micro_batch_size or 2))

    handler = parts.run.on("before_step", check, draws=False)


def _count_flops_once(parts: "Parts") -> None:
    def count(run: Run) -> None:
        if parts.batch and parts.batch.weight:
            handler.remove()
            parts.throughput.count_flops(parts.task, parts.strategy, parts.batch)

    handler = parts.events.add(Handler(Event.BEFORE_STEP, count))


def _attach(parts: "Parts", callback: Any, kept: Counter[str], draws: bool) -> None:
    if not isinstance(callback, Callback):
        raise InputError(
            f"callbacks: {callback!r} is not a runner.Callback or a runner.Tracker. "
            "For a plain function, use runner.on(event, function)."
        )
    # Also on a process that leaves the callback out, so that all give the later ones the same names.
    name = _state_name(type(callback).__name__, kept) if hasattr(callback, "state_dict") else None
    if parts.world.is_main or not callback.main_only:
        parts.events.attach(callback, draws)
        if name:
            parts.state.keep(name, cast(Stateful, callback))


def _state_name(class_name: str, kept: Counter[str]) -> str:
    """The class's name, with a number from the second callback of that name that has state."""
    name = f"callbacks/{class_name}"
    kept[name] += 1
    return name if kept[name] == 1 else f"{name}-{kept[name]}"
