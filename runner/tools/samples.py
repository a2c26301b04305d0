"""The samples of one step, found without reading any of them. The task is built only if it brings the data."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config
from runner.config.targets import build, in_project
from runner.data.batch import Batch, BatchSplitter
from runner.data.shards import ShardSampler
from runner.data.sources import Source, SourceBuilder, batch_size_of
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder
from runner.runtime.seeds import seed_everything
from runner.setup.check import is_lightning
from runner.setup.objects import GivenObjects, build_objects
from runner.tools.replay.record import Record


def list_samples(run_dir: Path, step: int, overrides: Sequence[str]) -> str:
    """A table with a row for each sample. A stream's have positions in place of indices, and it has to be read."""
    record = Record(RunFolder.existing(run_dir), step)
    config, progress, path = record.config(overrides, None), Progress(), record.checkpoint()
    if (total := record.folder.read_summary().get("total_steps")) and step > total:
        raise InputError(f"{record.folder.path} has {total} steps. Give a --step up to that.")
    if path:
        progress.load_state_dict(Checkpoint(path)["state/progress"])
    with in_project(config):
        data = _training_data(config)
        splitter = BatchSplitter(config.data.micro_batch_size or 2**31)
        builder = SourceBuilder("data.train", config.data, config.seed, splitter)
        source = builder.build(data, batch_size_of(data, config.data), None)
        batch = next(itertools.islice(source.sampler.batches(progress.cursor), step - progress.step - 1, None))
        kind = "BATCH" if source.sampler.yields == "batches" else "POSITION" if source.dataset is None else "INDEX"
        rows = [["MICRO-BATCH", kind, "SOURCE"], *_rows(batch, source)]
    return f"Step {step}, in pass {batch.data_epoch + 1} over the data:\n{console.table(rows)}"


def _training_data(config: Config) -> Any:
    if config.data.train is not None:
        seed_everything(config.seed)
        return build(config.data.train)
    if not is_lightning(config, given := GivenObjects(val={}, test={})):
        raise InputError(
            f"The data of {config.run_dir} was handed to runner.fit. Name it, as in data.train._target_=..."
        )
    return build_objects(config, given, World(torch.device("cpu"))).train


def _rows(batch: Batch, source: Source) -> Iterator[list[str]]:
    sampler = source.sampler
    for micro in batch.micro_batches:
        if source.dataset is not None:
            places = [(index, source_of(source.dataset, index)) for index in micro.data]
        else:
            count = 1 if sampler.yields == "batches" else len(micro.data)
            places = [(position, "-") for position in range(micro.position, micro.position + count)]
        if isinstance(sampler, ShardSampler):
            share = sampler.batch_size // sampler.lanes
            word = "lane" if sampler.shards.lanes else "shard"
            places = [(position, f"{word} {position % sampler.batch_size // share}") for position, _ in places]
        yield from ([str(micro.index), str(index), where] for index, where in places)


def source_of(dataset: Any, index: Any) -> str:
    """Where a sample comes from, or a dash."""
    if isinstance(dataset, Subset):
        return source_of(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return source_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if hasattr(dataset, "source_of"):
        return str(dataset.source_of(int(index)))
    is_image_folder = hasattr(dataset, "samples") and hasattr(dataset, "class_to_idx")
    return str(dataset.samples[index][0]) if is_image_folder else "-"
