"""`lockstep prepare`: builds a config's datasets, which fills their caches, and shows samples as the task gets them."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import Config
from runner.config.targets import build, in_project
from runner.data.contents import wrapped
from runner.datasets import Text
from runner.hf import Collator
from runner.hf.pairing import check_records, default_collate_for
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained
from runner.runtime.seeds import seed_everything
from runner.setup.objects import collate_node, named_nodes
from runner.tasks.task import IGNORED
from runner.tools.samples import source_of

_OPEN, _CLOSE = "[[", "]]"


def prepare(config: Config, show: int) -> None:
    """The task is not built."""
    nodes = {"data.train": config.data.train}
    for split in ("val", "test"):
        nodes |= {
            f"data.{split}.{name}".rstrip("."): node for name, node in named_nodes(getattr(config.data, split)).items()
        }
    if config.data.train is None:
        raise InputError("data.train is not set. A Lightning module's own data is prepared when its run starts.")
    nodes |= {"data.predict": config.data.predict} if config.data.predict else {}
    with in_project(config):
        sets = []
        collate = build(collate_node(config.data.collate))
        for name, node in nodes.items():
            seed_everything(config.seed)
            sets.append(data := build(node))
            if name != "data.predict":
                check_records(data, collate)
            is_sized = isinstance(data, Sized) and not isinstance(data, DataLoader)
            console.say(f"{name} is ready" + (f", with {len(data):,} samples." if is_sized else "."))
        if show:
            _show(sets[0], collate or default_collate_for(sets), show)


def _show(data: Any, collate: Any, count: int) -> None:
    data = data.dataset if isinstance(data, DataLoader) else data
    console.say(f"\nTokens that are predicted stand between {_OPEN} and {_CLOSE}.")
    for title, sample in _samples(data, count):
        if isinstance(collate, Collator):
            sample = {name: each[0] for name, each in collate([sample]).items()}
        console.say(f"\n{title}\n{_told(sample, _decoder(data, collate))}")


def _samples(data: Any, count: int) -> Iterator[tuple[str, Any]]:
    """Spread over a dataset, so that a mixture's sources are all seen."""
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        yield from ((f"Sample {number}", each) for number, each in enumerate(itertools.islice(data, count)))
        return
    if not len(data):
        raise InputError("data.train is empty. Check the paths and filters that it was built with.")
    for index in dict.fromkeys(number * len(data) // count for number in range(count)):
        yield f"Sample {index}, from {source_of(data, index)}".removesuffix(", from -"), data[index]


def _decoder(data: Any, collate: Any) -> Any:
    if isinstance(collate, Collator):
        return collate.tokenizer.decode
    if not (texts := [each for each in wrapped(data) if isinstance(each, Text)]):
        return None
    if texts[0].tokenizer:
        return pretrained("AutoTokenizer", texts[0].tokenizer).decode
    return lambda tokens: bytes(tokens).decode(errors="replace")


def _told(sample: Any, decode: Any) -> str:
    if not (decode and isinstance(sample, Mapping) and "input_ids" in sample):
        return repr(sample)
    tokens, labels = sample["input_ids"].tolist(), torch.as_tensor(sample.get("labels", sample["input_ids"]))
    if not labels.ndim:
        return f"{_printable(decode(tokens))}\n{_OPEN}{labels.item()}{_CLOSE}"
    if len(labels) != len(tokens) or any(
        label not in (IGNORED, token) for label, token in zip(labels.tolist(), tokens, strict=True)
    ):
        return _printable(f"{decode(tokens)}\n{_OPEN}{decode(labels[labels != IGNORED].tolist())}{_CLOSE}")
    runs = itertools.groupby(zip(tokens, (labels != IGNORED).tolist(), strict=True), key=lambda pair: pair[1])
    texts = ((decode([token for token, _ in run]), is_predicted) for is_predicted, run in runs)
    return _printable("".join(f"{_OPEN}{text}{_CLOSE}" if is_predicted else text for text, is_predicted in texts))


def _printable(text: str) -> str:
    """Data must not reach the terminal as commands."""
    return "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in text)
