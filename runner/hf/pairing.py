"""What a task, its data and its collator need to know of each other, so that a config says each thing once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, SequentialSampler, Subset

from runner.data.contents import wrapped
from runner.datasets import Records, Text
from runner.datasets.digests import code_digest
from runner.hf.chat import Chat
from runner.hf.collate import Collator
from runner.hf.tasks import CausalLM, Classifier, DataNotes, Generating, Pretrained
from runner.runtime.errors import InputError

_CHECKING_CODE = [Path(__file__).with_name(name) for name in ("collate.py", "labels.py")]


def default_collate_for(sets: Sequence[Any]) -> Collator | None:
    """The one that pads conversations, if any of the sets has some. The first set is the training data."""
    chats = _chats(sets)
    return Collator(chats[0].tokenizer) if chats and not isinstance(sets[0], DataLoader) else None


def pair(task: nn.Module, sets: Sequence[Any], collate: Any, is_sharded: bool) -> None:
    """Tell the collators what kind of task they feed, and the task how its data was made."""
    collates = [*(each.collate_fn for each in sets if isinstance(each, DataLoader)), collate]
    collators, chats = [each for each in collates if isinstance(each, Collator)], _chats(sets)
    for collator in collators:
        collator.join = isinstance(task, CausalLM) if collator.join is None else collator.join
    if isinstance(task, Generating):
        task.is_sharded = is_sharded
    if not isinstance(task, Pretrained):
        return
    names = [*(chat.tokenizer for chat in chats), *(each.tokenizer.name_or_path for each in collators)]
    names += [each.tokenizer for data in sets for each in wrapped(data) if isinstance(each, Text)]
    classes = next(([str(name) for name in each.classes] for each in collators if each.classes), None)
    if isinstance(task, Classifier) and classes and len(classes) > (count := task.model.config.num_labels) > 1:
        raise InputError(f"The data has {len(classes)} classes, and the model {count}. Set task.num_labels.")
    if isinstance(task, Classifier) and type(task).forward is Classifier.forward:
        for collator in collators:
            collator.outputs = task.model.config.num_labels
    template, is_packed = chats[0].template if chats else None, any(chat.pack for chat in chats)
    task.data_notes = DataNotes(next(filter(None, names), None), template, classes, bool(chats), is_packed)


def check_records(data: Any, collate: Any, indices: Sequence[int] | None = None) -> None:
    """Refuse, by file and line, any record in `data` that a `Collator` would stop at or misread in the run.

    What the user's own code picks or changes is passed over, since that may be what mends a record.
    """
    if isinstance(data, DataLoader):
        if data.batch_size and type(data.sampler) in (SequentialSampler, RandomSampler):
            check_records(data.dataset, data.collate_fn)
    elif _reads_as(data, Subset):
        chosen = range(len(data)) if indices is None else indices
        check_records(data.dataset, collate, [int(data.indices[index]) for index in chosen])
    elif _reads_as(data, ConcatDataset):
        for part, end in zip(data.datasets, data.cumulative_sizes, strict=True):
            start = end - len(part)
            within = indices and [index - start for index in indices if start <= index < end]
            check_records(part, collate, within)
    elif _reads_as(data, Records) and type(collate) is Collator:
        data.check(collate.check, [collate.rules, code_digest(*_CHECKING_CODE)], indices)


def _reads_as(data: Any, kind: Any) -> bool:
    return isinstance(data, kind) and type(data).__getitem__ is kind.__getitem__


def _chats(sets: Sequence[Any]) -> list[Chat]:
    return [each for data in sets for each in wrapped(data) if isinstance(each, Chat)]
