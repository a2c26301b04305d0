"""From samples of text or tokens to a padded batch."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.config.values import as_list
from runner.datasets.formats import check_fields
from runner.hf.labels import label_of
from runner.runtime import console
from runner.runtime.errors import InputError, RunError, suggest
from runner.runtime.hub import pretrained
from runner.tasks.task import IGNORED

Sample = Mapping[str, Any]
_LABEL_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels", *_LABEL_MASKS)


class Collator:
    """Tokenises samples, and pads them to the longest in the micro-batch. Those with `input_ids` are only padded.

    Args:
        tokenizer: A name on the Hub, a folder or a tokenizer.
        text: The field with the text, or a pair of fields.
        label: The field with the class: one of `classes`, or a number. 1, 1.0 and true are the same.
        classes: The classes' names, in order.
        target: The field with the text to produce.
        max_length: Longer samples are cut to this many tokens. Default: the tokenizer's limit.
        join: Whether the target follows the text in one row, with labels on the target alone. Default: if the task is
            a `CausalLM` or, outside a run, if the tokenizer is that of such a model.
        keep: More fields to put in the batch.
        drop: Fields to leave out. Any other that is left out gets a warning.
    """

    def __init__(
        self,
        tokenizer: Any,
        text: str | Sequence[str] = "text",
        label: str | None = None,
        classes: Sequence[str] | None = None,
        target: str | None = None,
        max_length: int | None = None,
        join: bool | None = None,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
    ) -> None:
        if join and not target:
            raise InputError("Collator: join puts the target after the text. Name the target's field, or remove join.")
        if label and target:
            raise InputError("Collator: label and target would both make the labels. Remove one.")
        self.tokenizer = pretrained("AutoTokenizer", tokenizer) if isinstance(tokenizer, str) else tokenizer
        if self.tokenizer.pad_token is None:  # the attention mask tells padding from a real end of text
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self._texts, self._keep, self._drop = as_list(text), as_list(keep), as_list(drop)
        self._label, self.classes, self._target, self._max_length, self.join = label, classes, target, max_length, join
        self._told: set[str] = set()
        self._asks = False  # whether the targets are left for the model to produce
        self.outputs: int | None = None  # the model's number of classes, or 1 for a regression, once that is known

    def without_labels(self) -> "Collator":
        """A copy for predictions, which gives the texts alone."""
        other = copy.copy(self)
        vars(other).update(_label=None, _drop=[*self._drop, self._label, self._target], _asks=True)
        return other

    @property
    def rules(self) -> list[Any]:
        """The settings that decide which records `check` refuses."""
        return [self._texts, self._label, self.classes, self.outputs, self._target, self._asks, self._keep]

    def check(self, record: Any, has_cells: bool) -> None:
        """Raise if `record` cannot be collated, or lacks a value. `has_cells` is true for a row of a table."""
        texts = self._texts
        if isinstance(record, dict) and "input_ids" in record:
            texts = []
        targets = []
        if self._target and not self._asks:
            targets = [self._target]
        check_fields(record, [*texts[:1], *targets], has_cells)  # the second text of a pair may be blank
        for field in (*texts, *targets):
            _text(record, field)
        for field in self._keep:
            _field(record, field)
        if self._label:
            check_fields(record, [self._label], has_cells)
            self._class_of(record[self._label])

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        is_tokenised = "input_ids" in samples[0]
        self._warn_of_dropped(samples, _OF_TOKENS if is_tokenised else self._texts)
        if self._target and self.join is None:
            self.join = _is_of_a_decoder(self.tokenizer)
        if self._target and self.join:
            batch = self._padded([self._joined(sample, self._target) for sample in samples])
        else:
            batch = self._apart(samples, is_tokenised)
        return batch | {field: self._kept(samples, field) for field in self._keep}

    def _apart(self, samples: list[Sample], is_tokenised: bool) -> dict[str, Any]:
        options = {"truncation": True, "max_length": self._max_length, "padding": True}
        options |= {"padding_side": "right", "return_tensors": "pt"}  # type: ignore[dict-item]
        if is_tokenised:
            batch = self._padded([{key: each for key, each in one.items() if key not in self._drop} for one in samples])
        else:
            batch = dict(self.tokenizer(*([_text(one, field) for one in samples] for field in self._texts), **options))
        if self._target and not self._asks:
            targets = self.tokenizer(text_target=[_text(one, self._target) for one in samples], **options)
            batch["labels"] = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORED)
        elif self._label:
            batch["labels"] = torch.tensor([self._class_of(_field(one, self._label)) for one in samples])
        return batch

    def _joined(self, sample: Sample, target: str) -> Sample:
        """The prompt is tokenised alone, as it will be when the model is asked. The longer part is cut first."""
        tokenizer = self.tokenizer
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        if "input_ids" in sample:
            prompt = torch.as_tensor(sample["input_ids"]).tolist()
        else:
            prompt = tokenizer(*(_text(sample, field) for field in self._texts), verbose=False)["input_ids"]
        prompt = prompt[:-1] if len(prompt) > 1 and prompt[-1:] == end else prompt
        answer = []
        if not self._asks:
            answer = tokenizer(_text(sample, target), add_special_tokens=False, verbose=False)["input_ids"] + end
        room = self._max_length or tokenizer.model_max_length
        if len(prompt) + len(answer) > room:
            answer = answer[: max(room - len(prompt), room // 2)]
            first = prompt[:1] * (prompt[:1] == [tokenizer.bos_token_id])
            # The prompt's end is what is answered.
            prompt = first + prompt[len(first) + max(0, len(prompt) + len(answer) - room) :]
        return {"input_ids": prompt + answer} | ({"labels": [IGNORED] * len(prompt) + answer} if answer else {})

    def _padded(self, samples: list[Sample]) -> dict[str, Any]:
        present, tokens = {key for one in samples for key in one}, [_field(one, "input_ids") for one in samples]
        masks = [one.get("attention_mask", [1] * len(one["input_ids"])) for one in samples]
        batch = {"input_ids": self._pad(tokens, self.tokenizer.pad_token_id), "attention_mask": self._pad(masks, 0)}
        if "token_type_ids" in present:
            batch["token_type_ids"] = self._pad([_field(one, "token_type_ids") for one in samples], 0)
        if "labels" in samples[0] and not torch.as_tensor(samples[0]["labels"]).ndim:
            batch["labels"] = torch.tensor([_field(one, "labels") for one in samples])
        elif present & {"labels", *_LABEL_MASKS}:
            batch["labels"] = self._pad([_labels(one) for one in samples], IGNORED)
        return self._with_positions(batch, samples) if "position_ids" in present else batch

    def _with_positions(self, batch: dict[str, Tensor], samples: list[Sample]) -> dict[str, Tensor]:
        """Given a mask, transformers would not look for documents. So each row's padding becomes one of its own."""
        rows = [torch.as_tensor(one.get("position_ids", range(len(one["input_ids"])))) for one in samples]
        width = batch["input_ids"].shape[1]
        batch["position_ids"] = torch.stack([torch.cat([row, torch.arange(width)])[:width] for row in rows])
        if any((row[1:] == 0).any() for row in rows) and all(all(one.get("attention_mask", ())) for one in samples):
            labels = batch.get("labels", batch["input_ids"])
            batch["labels"] = labels.masked_fill(batch.pop("attention_mask") == 0, IGNORED)
        return batch

    def _pad(self, rows: list[Any], value: int) -> Tensor:
        tensors = [torch.as_tensor(row)[: self._max_length] for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value)

    def _kept(self, samples: list[Sample], field: str) -> Any:
        """Numbers are stacked, sequences of them are padded with zeros, and anything else stays a list."""
        values = [_field(one, field) for one in samples]
        try:
            tensors = [torch.as_tensor(value) for value in values]
        except (TypeError, ValueError, RuntimeError):
            return values
        are_by_token = all(
            each.shape[:1] == (len(one.get("input_ids", ())),) for each, one in zip(tensors, samples, strict=True)
        )
        if are_by_token:
            return self._pad(tensors, 0)
        return pad_sequence(tensors, batch_first=True) if tensors[0].ndim else torch.stack(tensors)

    def _warn_of_dropped(self, samples: list[Sample], used: Sequence[str]) -> None:
        known = {*used, self._label, self._target, *self._keep, *self._drop, *self._told}
        if dropped := sorted({key for sample in samples for key in sample} - known):
            self._told.update(dropped)
            console.warn(f"Collator leaves out the field {', '.join(dropped)}. List such fields in its keep or drop.")

    def _class_of(self, value: Any) -> Any:
        return label_of(value, self.classes or (), self.outputs)


def _field(sample: Sample, field: str) -> Any:
    if field not in sample:
        raise InputError(f"Collator: a sample has no field {field}. {suggest(field, sample)}")
    return sample[field]


def _text(sample: Sample, field: str) -> str:
    if not isinstance(value := _field(sample, field), str | int | float):
        raise InputError(
            f"Collator: a sample's {field} is a {type(value).__name__}, and not text. Name a field with text, or read "
            "conversations with runner.hf.Chat."
        )
    return str(value)


def _labels(sample: Sample) -> Tensor:
    """A sample without any, such as plain text in a mixture, has all its tokens predicted."""
    labels = torch.as_tensor(sample.get("labels", sample["input_ids"]))
    for name in (*_LABEL_MASKS, *["attention_mask"] * ("labels" not in sample)):
        if name in sample:
            labels = labels.masked_fill(torch.as_tensor(sample[name]) == 0, IGNORED)
    return labels


def _is_of_a_decoder(tokenizer: Any) -> bool:
    with suppress(RunError, ValueError):  # a tokenizer may come without a model
        names = pretrained("AutoConfig", tokenizer.name_or_path).architectures or ()
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return False
