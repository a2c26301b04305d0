"""Signs that data is split by rank or shuffled without a seed, with advice for well-known libraries."""

from types import FunctionType
from typing import Any

from runner.data.contents import contents, library_of, members
from runner.data.generators import is_unseeded
from runner.runtime.attributes import attributes_of

_NAMES_OF_THE_RANK = frozenset(("rank", "local_rank", "global_rank", "get_rank", "process_index", "environ", "getenv"))


def may_look_at_rank(dataset: Any) -> bool:
    """Return whether a dataset, or a function that it uses, names something that tells the processes apart."""
    for _, value, _ in contents(dataset, ""):
        names = value.__code__.co_names if type(value) is FunctionType else attributes_of(value)
        if not _NAMES_OF_THE_RANK.isdisjoint(names):
            return True
    return False


def advice_on_rank_split(stream: Any) -> str | None:
    """Return what to change if a stream or sampler would keep only a part for each process, and else None."""
    for path, value, _ in contents(stream, ""):
        library = library_of(value)
        if library == "webdataset" and _is_node_splitter(value) and ".pipeline[" in path:
            return f"Give WebDataset nodesplitter=None, or take {value.__name__} out of its pipeline."
        if library == "lhotse" and _world_size_of(value) > 1:
            return f"Give {type(value).__name__} world_size=1, rank=0."
        if library == "datasets" and _world_size_of(value) > 1:
            return "Remove split_dataset_by_node."
    return None


def advice_on_unseeded_shuffle(stream: Any) -> str | None:
    """Return what to change if a stream has another order in every process and launch, and else None."""
    for path, value, _ in contents(stream, ""):
        if "ex_iterable" in path and is_unseeded(value):
            return "Give its shuffle or interleave_datasets a seed, as in .shuffle(seed=0)."
        if library_of(value) != "webdataset":
            continue
        if _is_unseeded_shuffle_stage(value):
            return "In place of WebDataset's .shuffle(n), write .compose(webdataset.detshuffle(n))."
        if _resamples_at_random(value):
            return "In place of resampled=True, give WebDataset shardshuffle=100, detshuffle=True, seed=0."
    return None


def _world_size_of(value: Any) -> int:
    return members(value).get("world_size") or 1


def _is_node_splitter(stage: Any) -> bool:
    return isinstance(stage, FunctionType) and stage.__name__ in ("split_by_node", "single_node_only")


def _is_unseeded_shuffle_stage(stage: Any) -> bool:
    # A stage of WebDataset's pipeline keeps its function in `f`, and that function's keyword arguments in `kw`.
    attributes = members(stage)
    if getattr(attributes.get("f"), "__name__", "") != "_shuffle":
        return False
    options = attributes.get("kw") or {}
    return options.get("seed", options.get("rng")) is None


def _resamples_at_random(stage: Any) -> bool:
    resamples = type(stage).__name__ in ("ResampledShards", "ResampledShardList")
    return resamples and not members(stage).get("deterministic")
