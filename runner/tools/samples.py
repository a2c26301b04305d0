"""Lists the samples of one step, without reading any of them. The task is built only if it brings the data."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config
from runner.config.targets import build, in_project
from runner.data.batch import Batch, BatchSplitter, MicroBatch
from runner.data.forecast import Forecast
from runner.data.samplers import Sampler
from runner.data.shards import ShardSampler
from runner.data.sources import Source, SourceBuilder, batch_size_of
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, read_lines
from runner.runtime.seeds import seed_everything
from runner.setup.check import is_lightning
from runner.setup.lightning.reloads import epochs_between_reloads
from runner.setup.objects import GivenObjects, build_objects
from runner.tasks import Lightning
from runner.tools.replay.record import RecordedStep

_NO_LIMIT = 2**31  # a micro-batch size that splits no batch


def list_samples(run_dir: Path, step: int, overrides: Sequence[str]) -> str:
    """Return a table with a row for each sample of a step.

    A stream's samples have positions in place of indices, and the stream has to be read up to them.
    """
    record = RecordedStep(RunFolder.existing(run_dir), step)
    config = record.config(overrides, None)
    checkpoint_path = record.checkpoint()
    total_steps = record.folder.read_summary().get("total_steps")
    if total_steps and step > total_steps:
        raise InputError(f"{record.folder.path} has {total_steps} steps. Give a --step up to that.")
    progress = Progress()
    if checkpoint_path:
        progress.load_state_dict(Checkpoint(checkpoint_path)["state/progress"])

    with in_project(config):
        source = _training_source(config)
        batch = _batch_of(step, source.sampler, progress, _size_by_step(record.folder, config, source.sampler))
        rows = [["MICRO-BATCH", _index_heading(source), "SOURCE"], *_rows(batch, source)]
    return f"Step {step}, in pass {batch.data_epoch + 1} over the data:\n{console.table(rows)}"


def _size_by_step(folder: RunFolder, config: Config, sampler: Sampler) -> Callable[[int], int]:
    """Return a function that gives the batch size after some steps. Where tokens decide, only the history knows it."""
    stages = config.data.batch_schedule
    if not any(stage.until_tokens for stage in stages):
        return partial(Forecast(sampler, stages, config.train).batch_size, weight=0)
    lines = [line for line in read_lines(folder.history) if line.get("event") == "batch"]
    return lambda done: next((line["size"] for line in reversed(lines) if line["step"] <= done), stages[0].batch_size)


def _batch_of(step: int, sampler: Sampler, progress: Progress, size_after: Callable[[int], int]) -> Batch:
    """Return a step's batch, going on from `progress`."""
    cursor = progress.cursor
    for size, steps in itertools.groupby(range(progress.step, step), size_after):
        sampler.batch_size = size
        batch = next(itertools.islice(sampler.batches(cursor), len(list(steps)) - 1, None))
        cursor = batch.cursor
    return batch


def _training_source(config: Config) -> Source:
    data = _training_data(config)
    splitter = BatchSplitter(config.data.fixed_micro_batch_size or _NO_LIMIT)
    builder = SourceBuilder("data.train", config.data, config.seed, splitter)
    return builder.build(data, batch_size_of(data, config.data), None)


def _training_data(config: Config) -> Any:
    if config.data.train is not None:
        seed_everything(config.seed)
        return build(config.data.train)
    given = GivenObjects(val={}, test={})
    if not is_lightning(config, given):
        raise InputError(
            f"The data of {config.run_dir} was handed to runner.fit. Name it, as in data.train._target_=..."
        )
    objects = build_objects(config, given, World(torch.device("cpu")))
    if isinstance(objects.task, Lightning) and epochs_between_reloads(objects.task.host):
        raise InputError("The module makes its loader anew as it trains, so only a replay shows a step's samples.")
    return objects.train


def _index_heading(source: Source) -> str:
    """Return the heading of the column that tells which sample a row is."""
    if source.sampler.yields == "batches":
        return "BATCH"
    if source.dataset is None:
        return "POSITION"
    return "INDEX"


def _rows(batch: Batch, source: Source) -> Iterator[list[str]]:
    for micro in batch.micro_batches:
        for index in _indices(micro, source):
            yield [str(micro.index), str(index), _origin(index, source)]


def _indices(micro: MicroBatch, source: Source) -> Iterable[Any]:
    """Return the indices of a micro-batch's samples in the dataset, or their positions in a stream."""
    if source.dataset is not None:
        return list(micro.data)
    count = 1 if source.sampler.yields == "batches" else len(micro.data)
    return range(micro.position, micro.position + count)


def _origin(index: Any, source: Source) -> str:
    """Return where the sample with this index or position comes from, or a dash."""
    sampler = source.sampler
    if isinstance(sampler, ShardSampler):
        samples_per_lane = sampler.batch_size // sampler.lanes
        lane = index % sampler.batch_size // samples_per_lane
        word = "lane" if sampler.shards.lanes else "shard"
        return f"{word} {lane}"
    if source.dataset is None:
        return "-"
    return source_of(source.dataset, index)


def source_of(dataset: Any, index: Any) -> str:
    """Return where a dataset's sample comes from, such as a file and a line, or a dash if that is not known."""
    if isinstance(dataset, Subset):
        return source_of(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        starts = [0, *dataset.cumulative_sizes]
        return source_of(dataset.datasets[part], index - starts[part])
    if hasattr(dataset, "source_of"):
        return str(dataset.source_of(int(index)))
    is_image_folder = hasattr(dataset, "samples") and hasattr(dataset, "class_to_idx")
    if is_image_folder:
        return str(dataset.samples[index][0])
    return "-"
