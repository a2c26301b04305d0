"""Attaching everything that listens to a run: the built-in callbacks, the task, and the user's own."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, cast

from runner.assembly.objects import Given
from runner.assembly.parts import Parts
from runner.callbacks.console_output import ConsoleOutput
from runner.callbacks.histograms import Histograms
from runner.callbacks.history import History
from runner.callbacks.metrics_file import MetricsFile
from runner.callbacks.profiler import Profiler
from runner.callbacks.slow_ranks import SlowRanks
from runner.callbacks.summary import Summary
from runner.callbacks.throughput import Throughput
from runner.callbacks.time_account import TimeAccount
from runner.callbacks.watchdog import Watchdog
from runner.checkpoint.state import Stateful
from runner.config.targets import build
from runner.errors import InputError
from runner.events import Callback, Event, Handler
from runner.run import Run
from runner.seeds import Purpose, derive, mix, seed_pass
from runner.session.cautions import cautions
from runner.session.plan import describe_plan
from runner.trackers.base import Tracker, Trackers
from runner.trackers.tensorboard import TensorBoard
from runner.trackers.wandb import Wandb


def attach_listeners(parts: Parts, given: Given, debug: bool, stack: ExitStack) -> Run:
    """They are called in this order: the built-in callbacks, the task, and the user's own."""
    events, own = parts.events, [*build(parts.config.callbacks), *given.callbacks]
    trackers = _trackers(parts, [each for each in own if isinstance(each, Tracker)])
    listeners = [each for each in own if not isinstance(each, Tracker)]
    run = events.subject = Run(parts, trackers)
    stack.callback(trackers.finish, run)
    keys = {event: derive(parts.config.seed, Purpose.HANDLER, zlib.crc32(event.encode())) for event in Event}
    events.seed = lambda event: seed_pass(mix(keys[event], parts.progress.step), parts.world.device)
    for listener in (parts.task, *listeners):
        events.register(*getattr(type(listener), "events", ()))

    kept = Counter[str]()
    for callback in _built_in(parts, trackers, debug, stack):
        _attach(parts, callback, kept, draws=False)
    for event in Event:
        if callable(method := getattr(parts.task, event, None)):
            events.add(Handler(event, method))
    for listener in listeners:
        if isinstance(listener, Handler):
            events.add(listener)
        else:
            _attach(parts, listener, kept, draws=True)
    return run


def _attach(parts: Parts, callback: Any, kept: Counter[str], draws: bool) -> None:
    if not isinstance(callback, Callback):
        raise InputError(
            f"callbacks: {callback!r} is not a runner.Callback or a runner.Tracker. "
            "For a plain function, use runner.on(event, function)."
        )
    # Also on a process that leaves the callback out, so that all give the later ones the same names.
    name = _state_name(parts, type(callback).__name__, kept) if hasattr(callback, "state_dict") else None
    if parts.world.is_main or not callback.main_only:
        parts.events.attach(callback, draws)
        if name:
            parts.state.keep(name, cast(Stateful, callback))


def _state_name(parts: Parts, class_name: str, kept: Counter[str]) -> str:
    """The class's name, with a number from the second callback of that name that has state."""
    name, saved = f"callbacks/{class_name}", parts.checkpoint or ()
    kept[name] += 1
    # In some checkpoints a built-in namesake without state took the first number.
    number = kept[name] + (f"state/{name}-2" in saved and f"state/{name}" not in saved)
    return name if number == 1 else f"{name}-{number}"


def _trackers(parts: Parts, trackers: list[Tracker]) -> Trackers:
    if parts.config.log.wandb.mode != "disabled":
        trackers.append(Wandb())
    if parts.config.log.tensorboard:
        trackers.append(TensorBoard())
    return Trackers(trackers if parts.world.is_main else [])


def _built_in(parts: Parts, trackers: Trackers, debug: bool, stack: ExitStack) -> Iterator[Callback]:
    log, guard, folder, world, clock = parts.config.log, parts.config.guard, parts.folder, parts.world, parts.clock
    account = TimeAccount(clock, folder.read_summary())
    parts.state.keep("time", account)
    throughput = Throughput(parts.backend, parts.loop, account)
    parts.journal.extras = throughput.measure
    yield throughput
    yield stack.enter_context(closing(MetricsFile(folder)))
    yield History(folder, world)
    yield stack.enter_context(closing(Summary(folder, parts.validation, parts.skips, account, parts.agreement)))
    output = ConsoleOutput(describe_plan(parts, debug), list(cautions(parts)), parts.validation, debug)
    yield stack.enter_context(closing(output))
    yield trackers
    if guard.hang_seconds:
        yield stack.enter_context(closing(Watchdog(guard, folder, world, clock)))
    if guard.slow_rank_steps and world.size > 1:
        yield SlowRanks(guard.slow_rank_steps, world, clock, parts.updater.timer, parts.record)
    if log.histograms_every_steps:
        yield Histograms(log.histograms_every_steps, parts.backend, parts.updater, trackers)
    if log.profile.start:
        yield stack.enter_context(closing(Profiler(log.profile.start, log.profile.steps)))
