"""`lockstep predict`: a checkpoint's outputs for data without labels, as one row for each sample."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from torch import Tensor

from runner.data.batch import MicroBatch, SyncedBatch
from runner.data.loader import Loader, Plan
from runner.datasets.rows import Row, RowWriter, check_output
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.setup.objects import GivenObjects
from runner.tasks.task import members_of
from runner.tools.prediction_inputs import PredictionInputs, digest_of_objects, sources_of
from runner.tools.trained import TrainedRun
from runner.trainer.sync import Interrupted

_COMMIT_SECONDS = 5.0  # between two commits of the rows, which is the work that a kill can lose
_ADVICE = "It must return a dict of tensors or lists, each with a row for each sample."


def predict(config_file: Path, which: str, output: Path, overrides: Sequence[str], given: GivenObjects) -> bool:
    """Write the predictions of the checkpoint `which`. Return False if it was asked to stop first. Collective."""
    output = output.absolute()
    given_task = digest_of_objects(given.task)  # before a strategy changes it
    with ExitStack() as stack:
        run = TrainedRun(config_file, which, overrides, given, stack, for_prediction=True)
        run.world.on_main(lambda: check_output(output))
        if not members_of(run.task).predict_batch:
            raise InputError(
                f"The task {type(run.task).__name__} cannot predict. Give it a method predict_batch(batch). {_ADVICE}"
            )
        loader = run.loaders.for_prediction()
        writer: RowWriter | None = None  # only rank zero gets one

        def open_writer() -> tuple[int, bool]:
            nonlocal writer
            inputs = PredictionInputs(run, loader.sampler.length, given_task)
            writer = RowWriter(output, inputs.noted, inputs.accepts, sources_of(run))
            stack.callback(writer.close)
            if writer.rows:
                console.say(f"Going on after the {writer.rows:,} rows that an earlier prediction made.")
            return writer.place, writer.is_published

        def commit() -> None:
            assert writer is not None
            writer.commit()

        def finish() -> None:
            assert writer is not None
            writer.finish()

        place, is_published = run.world.on_main(open_writer)
        try:
            if not is_published:
                _predict_from(place, run, loader, writer)
        except Interrupted:
            run.world.on_main(commit)
            console.say("The prediction was interrupted. Run it again to go on.")
            return False
        run.world.on_main(finish)
        if writer is not None:
            console.say(f"Wrote {writer.rows:,} rows of {run.checkpoint.folder.name} to {output}.")
    return True


def _predict_from(place: int, run: TrainedRun, loader: Loader, writer: RowWriter | None) -> None:
    """Predict from a place in the data to its end, and give the rows to rank zero's writer. Collective."""
    predict_batch = members_of(run.task).predict_batch
    assert predict_batch
    committed_at = monotonic()
    batches = loader.read(Plan(loader.sampler, Cursor(0, place), once=True))
    with (
        run.evaluator.stage("predict"),
        closing(batches),
        console.progress("Predicting", loader.sampler.length) as show_progress,
    ):
        for batch in run.evaluator.synced(batches):
            rows = _rows_of_batch(run, batch, predict_batch)
            if writer is None:
                continue
            writer.add(rows, batch.local.cursor.offset)
            show_progress(writer.place)
            if monotonic() >= committed_at + _COMMIT_SECONDS:
                writer.commit()
                committed_at = monotonic()


def _rows_of_batch(run: TrainedRun, batch: SyncedBatch, predict_batch: Callable[[Any], Any]) -> list[Row]:
    """Predict a batch. On rank zero, return the rows of all processes, in the order of the data. Collective."""
    local = []
    for micro, outputs in run.evaluator.run(batch, predict_batch):
        if run.world.leads_team:
            local.append((micro.index, _rows_of_micro_batch(micro, outputs)))
    indexed = []
    for of_rank in run.world.collect(local):
        indexed.extend(of_rank)
    rows = []
    for _, micro_rows in sorted(indexed, key=lambda pair: pair[0]):
        rows.extend(micro_rows)
    return rows


def _rows_of_micro_batch(micro: MicroBatch, outputs: Any) -> list[Row]:
    """Return a row for each sample, from the columns that `predict_batch` returned."""
    columns = {}
    if isinstance(outputs, Mapping):
        columns = _as_json(outputs)
    if not columns:
        raise InputError(f"predict_batch returned a {type(outputs).__name__} with no named values. {_ADVICE}")
    for name, values in columns.items():
        if isinstance(values, list) and len(values) == micro.weight:
            continue
        found = f"{len(values)} values" if isinstance(values, list) else "one value"
        raise InputError(f"predict_batch returned {found} as {name}, for {micro.weight:g} samples. {_ADVICE}")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _as_json(value: Any) -> Any:
    """Return a value as dicts, lists, numbers and texts. Unlike `map_leaves`, this keeps no container's own type."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return str(value)
