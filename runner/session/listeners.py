"""Attaching everything that listens to a run: the built-in callbacks, the task, and the user's own."""

import zlib
from collections import Counter
from contextlib import ExitStack
from typing import Any

from runner.callbacks.console_output import ConsoleOutput
from runner.callbacks.histograms import Histograms
from runner.callbacks.history import History
from runner.callbacks.metrics_file import MetricsFile
from runner.callbacks.profiler import Profiler
from runner.callbacks.slow_ranks import SlowRanks
from runner.callbacks.summary import Summary
from runner.callbacks.throughput import Throughput, TimeAccount
from runner.callbacks.watchdog import Watchdog
from runner.config.targets import build
from runner.errors import InputError
from runner.events import Callback, Event, Handler
from runner.seeds import Purpose, derive, mix, seed_pass
from runner.session.objects import Given
from runner.session.parts import Parts
from runner.session.plan import describe_plan
from runner.session.run import Run
from runner.trackers.base import Tracker, Trackers
from runner.trackers.tensorboard import TensorBoard
from runner.trackers.wandb import Wandb


def attach_listeners(parts: Parts, given: Given, debug: bool, stack: ExitStack) -> Run:
    config, events = parts.config, parts.events
    own = [*build(config.callbacks), *given.callbacks]
    trackers = [each for each in own if isinstance(each, Tracker)]
    trackers += [Wandb()] * (config.log.wandb.mode != "disabled") + [TensorBoard()] * config.log.tensorboard
    tracking = Trackers(trackers if parts.world.is_main else [])
    run = events.subject = Run(parts, tracking)
    stack.callback(tracking.finish, run)
    keys = {event: derive(config.seed, Purpose.HANDLER, zlib.crc32(event.encode())) for event in Event}
    events.seed = lambda event: seed_pass(mix(keys[event], parts.progress.step), parts.world.device)

    built_in = _built_in(parts, tracking, debug)
    for callback in built_in:
        stack.callback(getattr(callback, "close", lambda: None))
    others = [each for each in own if not isinstance(each, Tracker)]
    for listener in (parts.task, *others):
        events.register(*getattr(type(listener), "events", ()))
    seen = Counter[str]()
    for listener in (*built_in, parts.task, *others):
        if listener is parts.task:
            for event in Event:
                if callable(method := getattr(listener, event, None)):
                    events.add(Handler(event, method))
        elif isinstance(listener, Handler):
            events.add(listener)
        else:
            name = type(listener).__name__
            seen[name] += 1
            _attach(
                parts,
                listener,
                f"callbacks/{name}" + f"-{seen[name]}" * (seen[name] > 1),
                draws=listener not in built_in,
            )
    return run


def _attach(parts: Parts, callback: Any, name: str, draws: bool) -> None:
    if not isinstance(callback, Callback):
        raise InputError(
            f"callbacks: {callback!r} is not a runner.Callback or a runner.Tracker. "
            "For a plain function, use runner.on(event, function)."
        )
    if parts.world.is_main or not callback.main_only:
        parts.events.attach(callback, draws)
        if hasattr(callback, "state_dict"):
            parts.state.keep(name, callback)  # type: ignore[arg-type]


def _built_in(parts: Parts, tracking: Trackers, debug: bool) -> list[Callback]:
    config, folder, world, clock = parts.config, parts.folder, parts.world, parts.clock
    account = TimeAccount(clock, folder.read_summary())
    parts.state.keep("time", account)
    throughput = Throughput(parts.backend, parts.loop, account)
    parts.journal.extras = throughput.measure
    callbacks = [
        throughput,
        MetricsFile(folder),
        History(folder, world),
        Summary(folder, parts.validation, parts.skips, account, parts.agreement),
        ConsoleOutput(describe_plan(parts, debug), plain=debug),
        tracking,
    ]
    if config.guard.hang_seconds:
        callbacks.append(Watchdog(config.guard, folder, world, clock))
    if config.guard.slow_rank_steps and world.size > 1:
        callbacks.append(SlowRanks(config.guard.slow_rank_steps, world, clock, parts.updater.timer, parts.record))
    if config.log.histograms_every_steps:
        callbacks.append(Histograms(config.log.histograms_every_steps, parts.backend, parts.updater, tracking))
    if config.log.profile.start:
        callbacks.append(Profiler(config.log.profile.start, config.log.profile.steps))
    return callbacks
