"""`lockstep prepare`: builds a config's datasets, which fills their caches, and shows samples as the task gets them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import Config
from runner.config.targets import build, in_project
from runner.data.contents import wrapped
from runner.datasets import Text
from runner.hf.collate import SIDES, Collator
from runner.hf.pairing import check_records, default_collate_for
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained
from runner.runtime.seeds import seed_everything
from runner.setup.objects import collate_node, named_nodes
from runner.tasks.task import IGNORED
from runner.tools.samples import source_of

# The marks around the tokens that are predicted.
_OPEN = "[["
_CLOSE = "]]"

_Decode = Callable[[list[int]], str]


def prepare(config: Config, show: int) -> None:
    """Build and check each of the config's datasets, and print `show` training samples. The task is not built."""
    nodes = _dataset_nodes(config)
    with in_project(config):
        collate = build(collate_node(config.data.collate))
        datasets = []
        for key, node in nodes.items():
            seed_everything(config.seed)
            dataset = build(node)
            datasets.append(dataset)
            if key != "data.predict":
                check_records(dataset, collate)
            if isinstance(dataset, Sized) and not isinstance(dataset, DataLoader):
                console.say(f"{key} is ready, with {len(dataset):,} samples.")
            else:
                console.say(f"{key} is ready.")
        if show:
            _show_samples(datasets[0], collate or default_collate_for(datasets), show)


def _dataset_nodes(config: Config) -> dict[str, Any]:
    """Return the config's description of each dataset by its dotted key, with data.train first."""
    if config.data.train is None:
        raise InputError("data.train is not set. A Lightning module's own data is prepared when its run starts.")
    nodes = {"data.train": config.data.train}
    for split in ("val", "test"):
        for name, node in named_nodes(getattr(config.data, split)).items():
            key = f"data.{split}.{name}" if name else f"data.{split}"
            nodes[key] = node
    if config.data.predict:
        nodes["data.predict"] = config.data.predict
    return nodes


def _show_samples(dataset: Any, collate: Any, count: int) -> None:
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    console.say(f"\nTokens that are predicted stand between {_OPEN} and {_CLOSE}.")
    decode = _find_decoder(dataset, collate)
    for title, sample in _pick_samples(dataset, count):
        parts = {title: sample}
        if isinstance(sample, Mapping) and all(isinstance(sample.get(side), Mapping) for side in SIDES):
            parts = {f"{title}, {side}": sample[side] for side in SIDES}
        for heading, part in parts.items():
            if isinstance(collate, Collator):  # which is what makes the tokens and the labels
                part = {name: values[0] for name, values in collate([part]).items()}
            console.say(f"\n{heading}\n{_format_sample(part, decode)}")


def _pick_samples(dataset: Any, count: int) -> Iterator[tuple[str, Any]]:
    """Yield a title and a sample, for a stream's first samples or for evenly spaced ones of a dataset.

    Spacing them shows all of a mixture's sources.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        for number, sample in enumerate(itertools.islice(dataset, count)):
            yield f"Sample {number}", sample
        return

    if len(dataset) == 0:
        raise InputError("data.train is empty. Check the paths and filters that it was built with.")
    indices = {number * len(dataset) // count for number in range(count)}
    for index in sorted(indices):
        title = f"Sample {index}"
        source = source_of(dataset, index)
        if source != "-":
            title += f", from {source}"
        yield title, dataset[index]


def _find_decoder(dataset: Any, collate: Any) -> _Decode | None:
    """Return the function that turns the dataset's tokens back into text, if there is one."""
    if isinstance(collate, Collator):
        tokenizer = collate.tokenizer
    else:
        texts = [inner for inner in wrapped(dataset) if isinstance(inner, Text)]
        if not texts:
            return None
        if not texts[0].tokenizer:
            return _decode_bytes
        tokenizer = pretrained("AutoTokenizer", texts[0].tokenizer)
    decode: _Decode = tokenizer.decode
    return decode


def _decode_bytes(tokens: list[int]) -> str:
    return bytes(tokens).decode(errors="replace")


def _format_sample(sample: Any, decode: _Decode | None) -> str:
    """Return a sample of tokens as text in which the labels are marked, and any other sample as its repr."""
    if decode is None or not isinstance(sample, Mapping) or "input_ids" not in sample:
        return repr(sample)
    tokens = sample["input_ids"].tolist()
    label_tensor = torch.as_tensor(sample.get("labels", sample["input_ids"]))

    if label_tensor.ndim == 0:  # a class or a score
        text = f"{decode(tokens)}\n{_marked(str(label_tensor.item()))}"
    elif _are_input_tokens(label_tensor.tolist(), tokens):
        text = _mark_predicted_tokens(tokens, label_tensor.tolist(), decode)
    else:  # a text of their own, such as a translation
        target = label_tensor[label_tensor != IGNORED].tolist()
        text = f"{decode(tokens)}\n{_marked(decode(target))}"
    return _escape_control_characters(text)


def _are_input_tokens(labels: list[int], tokens: list[int]) -> bool:
    """Return whether the labels repeat the tokens, apart from those that are ignored."""
    if len(labels) != len(tokens):
        return False
    return all(label in (IGNORED, token) for label, token in zip(labels, tokens, strict=True))


def _mark_predicted_tokens(tokens: list[int], labels: list[int], decode: _Decode) -> str:
    pieces = []
    pairs = zip(tokens, labels, strict=True)
    for is_predicted, span in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORED):
        text = decode([token for token, _ in span])
        pieces.append(_marked(text) if is_predicted else text)
    return "".join(pieces)


def _marked(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


def _escape_control_characters(text: str) -> str:
    """Escape what a terminal would take as a command."""
    characters = []
    for character in text:
        if character.isprintable() or character in "\n\t":
            characters.append(character)
        else:
            characters.append(repr(character)[1:-1])
    return "".join(characters)
