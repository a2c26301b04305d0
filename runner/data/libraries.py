"""Settings of well-known libraries that split a stream by rank or shuffle it without a seed, and what mends each."""

from types import FunctionType
from typing import Any

from runner.data.contents import contents, library_of, members
from runner.data.generators import is_unseeded


def splits_by_rank(stream: Any) -> str | None:
    """What to change, if the stream or sampler would keep only a part for each process."""
    for path, value, _ in contents(stream, ""):
        library = library_of(value)
        if library == "webdataset" and isinstance(value, FunctionType) and ".pipeline[" in path:
            if value.__name__ in ("split_by_node", "single_node_only"):
                return f"Give WebDataset nodesplitter=None, or take {value.__name__} out of its pipeline."
        elif library in ("lhotse", "datasets") and (members(value).get("world_size") or 1) > 1:
            if library == "lhotse":
                return f"Give {type(value).__name__} world_size=1, rank=0."
            return "Remove split_dataset_by_node."
    return None


def shuffles_without_seed(stream: Any) -> str | None:
    """What to change, if the stream has another order in every process and launch."""
    for path, value, _ in contents(stream, ""):
        if "ex_iterable" in path and is_unseeded(value):
            return "Give its shuffle or interleave_datasets a seed, as in .shuffle(seed=0)."
        if library_of(value) == "webdataset":
            own = members(value)
            options = own.get("kw") or {}
            if getattr(own.get("f"), "__name__", "") == "_shuffle" and options.get("seed", options.get("rng")) is None:
                return "In place of WebDataset's .shuffle(n), write .compose(webdataset.detshuffle(n))."
            if type(value).__name__ in ("ResampledShards", "ResampledShardList") and not own.get("deterministic"):
                return "In place of resampled=True, give WebDataset shardshuffle=100, detshuffle=True, seed=0."
    return None
