"""From samples of text to a padded batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.hf.hub import pretrained
from runner.runtime.errors import InputError, suggest
from runner.tasks.task import IGNORED


class Collator:
    """Tokenises samples, and pads them to the longest in the micro-batch. Those with `input_ids` are only padded.

    Args:
        tokenizer: A name on the Hub, a folder or a tokenizer.
        text: The field with the text, or a pair of fields.
        label: The field with the class: a number, or one of `classes`.
        classes: The classes' names, in order.
        target: The field with the text to produce, for sequence to sequence.
        max_length: Longer samples are cut to this many tokens. Default: the tokenizer's limit.
    """

    def __init__(
        self,
        tokenizer: Any,
        text: str | Sequence[str] = "text",
        label: str | None = None,
        classes: Sequence[str] | None = None,
        target: str | None = None,
        max_length: int | None = None,
    ) -> None:
        self._tokenizer = pretrained("AutoTokenizer", tokenizer) if isinstance(tokenizer, str) else tokenizer
        if self._tokenizer.pad_token is None:  # the attention mask tells padding from a real end of text
            self._tokenizer.pad_token = self._tokenizer.eos_token
        self._texts = [text] if isinstance(text, str) else list(text)
        self._label, self._classes, self._target = label, classes, target
        self._options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        self._max_length = max_length

    def __call__(self, samples: list[Mapping[str, Any]]) -> dict[str, Tensor]:
        cut = {"truncation": True, "max_length": self._max_length, **self._options}
        if "input_ids" in samples[0]:
            batch = self._padded(samples)
        else:
            batch = dict(self._tokenizer(*(_column(samples, field) for field in self._texts), **cut))
        if self._target:
            targets = self._tokenizer(text_target=_column(samples, self._target), **cut)
            batch["labels"] = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORED)
        elif self._label:
            batch["labels"] = torch.tensor([self._class_of(value) for value in _column(samples, self._label)])
        return batch

    def _padded(self, samples: list[Mapping[str, Any]]) -> dict[str, Tensor]:
        def pad(rows: list[Any], value: int) -> Tensor:
            tensors = [torch.as_tensor(row)[: self._max_length] for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

        tokens = _column(samples, "input_ids")
        masks = [sample.get("attention_mask", [1] * len(sample["input_ids"])) for sample in samples]
        batch = {"input_ids": pad(tokens, self._tokenizer.pad_token_id), "attention_mask": pad(masks, 0)}
        if "token_type_ids" in samples[0]:
            batch["token_type_ids"] = pad(_column(samples, "token_type_ids"), 0)
        if "labels" in samples[0]:
            labels = _column(samples, "labels")
            batch["labels"] = pad(labels, IGNORED) if torch.as_tensor(labels[0]).ndim else torch.tensor(labels)
        return batch

    def _class_of(self, value: Any) -> Any:
        if self._classes and value in self._classes:
            return self._classes.index(value)
        if isinstance(value, str):
            raise InputError(
                f"Collator: {value} is not a number or one of `classes`. {suggest(value, self._classes or ())}"
            )
        return value


def _column(samples: list[Mapping[str, Any]], field: str) -> list[Any]:
    for sample in samples:
        if field not in sample:
            raise InputError(f"Collator: a sample has no field {field}. {suggest(field, sample)}")
    return [sample[field] for sample in samples]
