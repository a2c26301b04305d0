"""What a task, its data and its collator need to know of each other, so that a config says each thing once."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from runner.data.contents import wrapped
from runner.datasets import Text
from runner.hf.chat import Chat
from runner.hf.collate import Collator
from runner.hf.tasks import CausalLM, Classifier, DataNotes, Generating, Pretrained
from runner.runtime.errors import InputError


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
    template, is_packed = chats[0].template if chats else None, any(chat.pack for chat in chats)
    task.data_notes = DataNotes(next(filter(None, names), None), template, classes, bool(chats), is_packed)


def _chats(sets: Sequence[Any]) -> list[Chat]:
    return [each for data in sets for each in wrapped(data) if isinstance(each, Chat)]
