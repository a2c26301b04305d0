"""`lockstep predict`: a checkpoint's outputs for data without labels, as one row for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from torch import Tensor

from runner.data.batch import MicroBatch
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

_COMMIT_SECONDS = 5.0  # which is what a kill can lose
_ADVICE = "It must return a dict of tensors or lists, each with a row for each sample."


def predict(config_file: Path, which: str, output: Path, overrides: Sequence[str], given: GivenObjects) -> bool:
    """Write the predictions of the checkpoint `which`. Returns False if it was asked to stop first. Collective."""
    output = output.absolute()
    given_task = digest_of_objects(given.task)  # before a strategy changes it
    with ExitStack() as stack:
        run = TrainedRun(config_file, which, overrides, given, stack, for_prediction=True)
        run.world.on_main(lambda: check_output(output))
        if not members_of(run.task).predict_batch:
            raise InputError(
                f"The task {type(run.task).__name__} cannot predict. Give it a method predict_batch(batch). {_ADVICE}"
            )
        loader, writers = run.loaders.for_prediction(), list[RowWriter]()

        def start() -> tuple[int, bool]:
            inputs = PredictionInputs(run, loader.sampler.length, given_task)
            writer = stack.enter_context(closing(RowWriter(output, inputs.noted, inputs.accepts, sources_of(run))))
            writers.append(writer)
            if writer.rows:
                console.say(f"Going on after the {writer.rows:,} rows that an earlier prediction made.")
            return writer.place, writer.is_published

        place, is_published = run.world.on_main(start)
        try:
            if not is_published:
                _write(run, loader, place, writers[0] if writers else None)
        except Interrupted:
            run.world.on_main(lambda: writers[0].commit())
            console.say("The prediction was interrupted. Run it again to go on.")
            return False
        run.world.on_main(lambda: writers[0].finish())
        if writers:
            console.say(f"Wrote {writers[0].rows:,} rows of {run.checkpoint.folder.name} to {output}.")
    return True


def _write(run: TrainedRun, loader: Loader, place: int, writer: RowWriter | None) -> None:
    function, committed = members_of(run.task).predict_batch, monotonic()
    assert function
    batches = loader.read(Plan(loader.sampler, Cursor(0, place), once=True))
    with (
        run.evaluator.stage("predict"),
        closing(batches),
        console.progress("Predicting", loader.sampler.length) as show,
    ):
        for batch in run.evaluator.synced(batches):
            own = [(micro.index, list(_rows(micro, outputs))) for micro, outputs in run.evaluator.run(batch, function)]
            gathered = sorted((each for theirs in run.world.collect(own) for each in theirs), key=lambda each: each[0])
            if writer:
                writer.add((row for _, rows in gathered for row in rows), batch.local.cursor.offset)
                show(writer.place)
                if monotonic() >= committed + _COMMIT_SECONDS:
                    writer.commit()
                    committed = monotonic()


def _rows(micro: MicroBatch, outputs: Any) -> Iterator[Row]:
    columns = {str(name): _plain(each) for name, each in outputs.items()} if isinstance(outputs, Mapping) else {}
    if not columns:
        raise InputError(f"predict_batch returned a {type(outputs).__name__} with no named values. {_ADVICE}")
    for name, values in columns.items():
        if not isinstance(values, list) or len(values) != micro.weight:
            found = f"{len(values)} values" if isinstance(values, list) else "one value"
            raise InputError(f"predict_batch returned {found} as {name}, for {micro.weight:g} samples. {_ADVICE}")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, str | int | float | None) else str(value)
