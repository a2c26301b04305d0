"""What a task, its data and its collator need to know of each other, so that a config says each thing once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, SequentialSampler, Subset

from runner.data.contents import wrapped
from runner.data.shards import Shards
from runner.datasets import Records, Text
from runner.datasets.digests import code_digest
from runner.hf.chat import Conversations, Pairs
from runner.hf.collate import Collator, PromptCollator
from runner.hf.post_training import DPO, GRPO, WithFrozenModel
from runner.hf.pretrained import DataNotes, Generating, Pretrained
from runner.hf.tasks import CausalLM, Classifier
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained

_CHECKING_MODULES = ("collate", "conversations", "encoding", "labels", "messages", "templates")
_CHECKING_CODE = [Path(__file__).with_name(f"{name}.py") for name in _CHECKING_MODULES]


def default_collate_for(sets: Sequence[Any], task: nn.Module | None = None) -> Collator | PromptCollator | None:
    """Return the collator that conversations or GRPO's prompts need. The first of the sets is the training data."""
    chats = _datasets_of_class(sets, Conversations)
    if sets and isinstance(sets[0], DataLoader):
        return None
    if isinstance(task, GRPO):
        return PromptCollator(pretrained("AutoTokenizer", chats[0].tokenizer) if chats else task.required_tokenizer())
    return Collator(chats[0].tokenizer) if chats else None


def pair(task: nn.Module, sets: Sequence[Any], collate: Any, is_sharded: bool) -> None:
    """Tell the collators what kind of task they feed, and the task how its data was made."""
    functions = [data.collate_fn for data in sets if isinstance(data, DataLoader)]
    functions.append(collate)
    collators = [function for function in functions if isinstance(function, Collator)]
    for collator in collators:
        if collator.join is None:
            collator.join = isinstance(task, CausalLM)

    if _datasets_of_class(sets, Pairs) and isinstance(task, Pretrained) and not _takes_pairs(task):
        raise InputError(f"{type(task).__name__} cannot learn from runner.hf.Pairs. Use runner.hf.DPO.")
    if isinstance(task, Classifier):
        _pair_classifier(task, collators)
    if isinstance(task, Pretrained):
        task.data_notes = _data_notes(sets, collators)
        if isinstance(collate, PromptCollator) and not _datasets_of_class(sets, Conversations):
            task.data_notes.is_chat = bool(collate.tokenizer.chat_template)
    if isinstance(task, WithFrozenModel):
        task.check_same_words()
    if isinstance(task, Generating):
        task.is_sharded = is_sharded
        task.add_generation_metrics()


def _takes_pairs(task: Pretrained) -> bool:
    """Return whether the task is DPO, or has a `forward` of the user's own."""
    return isinstance(task, DPO) or not type(task).forward.__module__.startswith("runner.")


def _pair_classifier(task: Classifier, collators: list[Collator]) -> None:
    """Refuse data with more classes than the model has, and tell the collators how many that is."""
    label_count = task.model.config.num_labels
    classes = _class_names(collators)
    if classes and label_count > 1 and len(classes) > label_count:
        raise InputError(f"The data has {len(classes)} classes, and the model {label_count}. Set task.num_labels.")
    if type(task).forward is Classifier.forward:  # a subclass may read its labels in another way
        for collator in collators:
            collator.outputs = label_count


def _data_notes(sets: Sequence[Any], collators: list[Collator]) -> DataNotes:
    chats = _datasets_of_class(sets, Conversations)
    tokenizers = [chat.tokenizer for chat in chats]
    tokenizers += [collator.tokenizer.name_or_path for collator in collators]
    tokenizers += [text.tokenizer for text in _datasets_of_class(sets, Text)]
    return DataNotes(
        tokenizer=next((name for name in tokenizers if name), None),
        template=(chats[0].template or None) if chats else None,
        classes=_class_names(collators),
        is_chat=any(chat.uses_template for chat in chats),
        is_packed=any(chat.pack for chat in chats),
    )


def _class_names(collators: list[Collator]) -> list[str] | None:
    """Return the classes of the first collator that names any."""
    for collator in collators:
        if collator.classes:
            return [str(name) for name in collator.classes]
    return None


def check_records(data: Any, collate: Any, indices: Sequence[int] | None = None) -> None:
    """Refuse, by file and line, any record in `data` that a `Collator` would stop at or misread in the run.

    What the user's own code picks or changes is passed over, since that may be what mends a record.

    Args:
        data: A dataset or a loader.
        collate: The function that collates its samples.
        indices: The samples to check. Default: all.
    """
    if isinstance(data, DataLoader):
        if data.batch_size and type(data.sampler) in (SequentialSampler, RandomSampler):
            check_records(data.dataset, data.collate_fn)
    elif _reads_as(data, Subset):
        if indices is None:
            indices = range(len(data))
        check_records(data.dataset, collate, [int(data.indices[index]) for index in indices])
    elif _reads_as(data, ConcatDataset):
        for part, end in zip(data.datasets, data.cumulative_sizes, strict=True):
            start = end - len(part)
            part_indices = None
            if indices is not None:
                part_indices = [index - start for index in indices if start <= index < end]
            check_records(part, collate, part_indices)
    elif _reads_as(data, Records) and type(collate) in (Collator, PromptCollator):
        data.check(collate.check, [collate.rules, code_digest(*_CHECKING_CODE)], indices)


def _reads_as(data: Any, dataset_class: Any) -> bool:
    """Return whether `data` is of that class, and has not overridden how it reads a sample."""
    return isinstance(data, dataset_class) and type(data).__getitem__ is dataset_class.__getitem__


def _datasets_of_class(sets: Sequence[Any], dataset_class: type) -> list[Any]:
    """Return the datasets of that class among the sets, and within `Shards` and torch's wrappers there."""
    found = []
    for data in sets:
        for dataset in wrapped(data):
            if isinstance(dataset, dataset_class):
                found.append(dataset)
            elif isinstance(dataset, Shards) and isinstance(dataset.streams, list):
                found += _datasets_of_class(dataset.streams, dataset_class)
    return found
