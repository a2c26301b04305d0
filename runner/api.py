"""Lockstep from Python."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from runner.assembly.check import load_checked
from runner.assembly.objects import Given
from runner.assembly.trained import trained_task
from runner.checkpoint import store
from runner.config.load import ConfigSource, load_run_config
from runner.events import Handler
from runner.folder.files import RunFolder
from runner.result import Result
from runner.session.conduct import conduct


def fit(
    config: ConfigSource,
    *,
    task: nn.Module | None = None,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
    overrides: Sequence[str] = (),
    debug: bool = False,
) -> Result:
    """Train, or continue the run that the config's `run_dir` already holds.

    `config` is a file, a bundled name, a dict or a `Config`, and `overrides` are `key=value` texts as on the
    command line. The other arguments stand in for their config entries; `callbacks` are added to the config's.
    `optimizer` may be a list or a dict of optimizers, and `scheduler` a scheduler, a `Schedule` or a list of them.
    Under `accelerate launch` or torchrun, every process makes the same call.
    """
    given = Given(task, train, val, test, collate, optimizer, scheduler, callbacks)
    return conduct(load_checked(config, overrides, given), given, debug)


def load_task(run_dir: str | os.PathLike[str], checkpoint: str = "last", task: nn.Module | None = None) -> nn.Module:
    """A run's task on the CPU, in eval mode, with the weights of its `last` or `best` checkpoint, or a named one.

    The weights are the moving average if the run kept one. Pass `task` if the run's config does not name it.
    """
    folder = RunFolder.existing(Path(run_dir))
    return trained_task(load_run_config(folder.config), store.choose(folder, checkpoint), task)


def on(
    event: str,
    function: Callable[[Any], object],
    *,
    every: int | None = None,
    once: int | None = None,
    when: Callable[[Any, int], bool] | None = None,
) -> Handler:
    """A handler for `fit`'s `callbacks`, which calls `function(run)` until its `remove()` is called.

    The filters look at the event's own count, from 1: every n-th time, only the n-th, or `when(run, count)`.
    """
    return Handler(event, function, every, once, when)
