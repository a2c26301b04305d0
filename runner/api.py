"""The functions that a Python program calls: `fit`, `predict`, `load_task` and `on`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from runner.checkpoint.restore import choose_or_fetch
from runner.config.load import ConfigSource, load_run_config
from runner.runtime.events import Handler
from runner.runtime.run_folder import RunFolder
from runner.runtime.stopping import catching_signals
from runner.setup.check import load_checked
from runner.setup.launch import launch
from runner.setup.objects import GivenObjects
from runner.tools import predict as prediction
from runner.tools.trained import trained_task
from runner.trainer.result import Result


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

    Under `accelerate launch` or torchrun, every process makes the same call. An object that is handed in takes the
    place of its entry in the config.

    Args:
        config: A YAML file, a bundled name such as `gpt`, a dict or a `Config`.
        task: The module to train, as `Task` describes it.
        train: The training data: a dataset, a stream, a DataLoader or ready-made batches.
        val: The validation data, or a dict of several sets by name.
        test: The data for a final test of the best checkpoint, or a dict of several sets by name.
        collate: Makes a micro-batch of a list of samples.
        optimizer: An optimizer, or a list or a dict of them.
        scheduler: A scheduler or a `Schedule`, or a list of them.
        callbacks: Callbacks, trackers and the handlers that `on` makes. They are added to the config's.
        overrides: `key=value` texts, as on the command line.
        debug: Make only a few steps, in this process, in a temporary folder.
    """
    given = GivenObjects(
        task=task,
        train=train,
        val=val,
        test=test,
        collate=collate,
        optimizer=optimizer,
        scheduler=scheduler,
        callbacks=callbacks,
    )
    checked_config = load_checked(config, overrides, given)
    return launch(checked_config, given, debug)


def predict(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    checkpoint: str = "best",
    data: Any = None,
    task: nn.Module | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Write a checkpoint's predictions, one row for each sample, and return the file's path.

    Under `accelerate launch` or torchrun, every process makes the same call. Ctrl-C keeps the rows so far and raises
    `KeyboardInterrupt`, and the same call then goes on.

    Args:
        run_dir: The run folder.
        output: A new `.jsonl`, `.csv` or `.parquet` file.
        checkpoint: `best`, `last`, a step, or a checkpoint's name or path.
        data: The samples. Default: the config's `data.predict`, or else its `data.test`.
        task: The module to load the weights into. Default: the one that the run's config names.
        collate: Makes a micro-batch of a list of samples. Default: the config's.
        overrides: `key=value` texts, as on the command line.
    """
    folder = RunFolder.existing(Path(run_dir))
    given = GivenObjects(task=task, test=data, collate=collate)
    with catching_signals():
        is_complete = prediction.predict(folder.config, checkpoint, Path(output), overrides, given)
        if not is_complete:
            raise KeyboardInterrupt
    return Path(output).absolute()


def load_task(run_dir: str | os.PathLike[str], checkpoint: str = "last", task: nn.Module | None = None) -> nn.Module:
    """Return a run's trained task, on the CPU and in eval mode. Its weights are the moving average, if one was kept.

    Args:
        run_dir: The run folder.
        checkpoint: `last`, `best`, a step, or a checkpoint's name or path.
        task: The module to load the weights into. Default: the one that the run's config names.
    """
    folder = RunFolder.existing(Path(run_dir))
    config = load_run_config(folder.config)
    checkpoint_folder = choose_or_fetch(folder, checkpoint)
    return trained_task(config, checkpoint_folder, task)


def on(
    event: str,
    function: Callable[[Any], object],
    *,
    every: int | None = None,
    once: int | None = None,
    when: Callable[[Any, int], bool] | None = None,
) -> Handler:
    """Return a handler for `fit`'s `callbacks`. It listens until its `remove()` is called.

    The filters look at the event's own count, from 1, over all of a run's launches.

    Args:
        event: An `Event`, its name, or the name of a custom event.
        function: Called with the `Run`.
        every: Call it only every this many times.
        once: Call it only at this count.
        when: Call it only if `when(run, count)` is true.
    """
    return Handler(event, function, every, once, when)
