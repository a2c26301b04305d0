"""From samples of text or tokens to a padded batch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.config.values import as_list
from runner.datasets.digests import tokenizer_digest
from runner.datasets.formats import check_fields
from runner.datasets.text import DocumentMarks
from runner.hf.conversations import Reader
from runner.hf.encoding import RECORD, Encoder, check_length
from runner.hf.labels import label_of
from runner.runtime import console
from runner.runtime.errors import InputError, RunError, suggest
from runner.runtime.hub import pretrained
from runner.tasks.task import IGNORED

Sample = Mapping[str, Any]
_LABEL_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them
_TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels", RECORD, *_LABEL_MASKS)
SIDES = ("chosen", "rejected")
_MOST_ADDED_TOKENS = 8  # that a tokenizer puts around a sample's texts


class Collator:
    """Tokenises samples, and pads them to the longest in the micro-batch. Those with `input_ids` are only padded.

    Args:
        tokenizer: A name on the Hub, a folder or a tokenizer.
        text: The field with the text, or a pair of fields.
        label: The field with the class: one of `classes`, or a number. 1, 1.0 and true are the same.
        classes: The classes' names, in order.
        target: The field with the text to produce.
        max_length: Longer samples are cut to this many tokens. Default: none is cut.
        join: Whether the target follows the text in one row, with labels on the target alone. Default: if the task is
            a `CausalLM` or, outside a run, if the tokenizer is that of such a model. For that, a text without a target
            is a whole document, and gets the end token.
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
        if isinstance(tokenizer, str):
            tokenizer = pretrained("AutoTokenizer", tokenizer)
        if tokenizer.pad_token is None:  # the attention mask tells padding from a real end of text
            tokenizer.pad_token = tokenizer.eos_token

        # A resume compares the attributes that are named after an argument.
        self.tokenizer = tokenizer
        self._texts = as_list(text)
        self._keep = as_list(keep)
        self._drop = as_list(drop)
        self._label = label
        self.classes = classes
        self._target = target
        self._max_length = max_length
        self.join = join
        self._warned_fields: set[str] = set()
        self._is_for_prediction = False  # whether the targets are left for the model to produce
        self.outputs: int | None = None  # the model's number of classes, or 1 for a regression, once that is known

    def without_labels(self) -> "Collator":
        """Return a copy for predictions, which collates the texts alone."""
        other = copy.copy(self)
        vars(other).update(
            _label=None,
            _drop=[*self._drop, self._label, self._target],
            _is_for_prediction=True,
        )
        return other

    @property
    def rules(self) -> list[Any]:
        """The settings that decide which records `check` refuses."""
        fields = [self._texts, self._label, self._target, self._keep]
        limit = self._max_length or [tokenizer_digest(self.tokenizer), self.tokenizer.model_max_length, self.join]
        return [fields, self.classes, self.outputs, self._is_for_prediction, limit]

    def check(self, record: Any, has_cells: bool) -> None:
        """Raise if `record` cannot be collated, or lacks a value. `has_cells` is true for a row of a table."""
        texts = self._texts
        if isinstance(record, dict) and "input_ids" in record:
            texts = []
        targets = []
        if self._target and not self._is_for_prediction:
            targets = [self._target]
        check_fields(record, [*texts[:1], *targets], has_cells)  # the second text of a pair may be blank
        size = sum(len(_text(record, field).encode(errors="replace")) for field in (*texts, *targets))
        for field in targets:
            _target(record, field)
        if not self._max_length and size + _MOST_ADDED_TOKENS > self.tokenizer.model_max_length:
            self._collate([record])  # which counts its tokens. None has less than a byte
        for field in self._keep:
            _field(record, field)
        if self._label:
            check_fields(record, [self._label], has_cells)
            self._class_of(record[self._label])

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        if all(isinstance(samples[0].get(side), Mapping) for side in SIDES):  # both are padded to one length
            batch = self._pad_samples([sample[side] for side in SIDES for sample in samples])
            halves = {name: column.chunk(2) for name, column in batch.items()}
            return {side: {name: halves[name][index] for name in batch} for index, side in enumerate(SIDES)}

        self._warn_of_dropped(samples, _TOKEN_FIELDS if "input_ids" in samples[0] else self._texts)
        batch = self._collate(samples)
        for field in self._keep:
            batch[field] = self._collate_kept(samples, field)
        return batch

    def _collate(self, samples: list[Sample]) -> dict[str, Any]:
        is_tokenised = "input_ids" in samples[0]
        is_document = not (is_tokenised or self._target or self._label or self._is_for_prediction)
        if self.join is None and (self._target or is_document):
            self.join = _is_decoder_tokenizer(self.tokenizer)
        if self._target and self.join:
            return self._pad_samples([self._join_target(sample, self._target) for sample in samples])
        if is_document and self.join:
            return self._pad_samples(self._documents(samples))
        return self._collate_apart(samples, is_tokenised)

    def _documents(self, samples: list[Sample]) -> list[Sample]:
        """Return each sample's text as a document, from which a model learns where a text ends."""
        columns = [_texts(samples, field) for field in self._texts]
        rows = self.tokenizer(*columns, add_special_tokens=False, verbose=False)["input_ids"]
        marks = DocumentMarks.of(self.tokenizer)
        documents = [marks.whole(row) for row in rows]
        self._check_length(max(map(len, documents)))
        return [{"input_ids": tokens} for tokens in documents]

    def _check_length(self, length: int) -> None:
        check_length(length, self.tokenizer, self._max_length, "a sample for the collator")

    def _collate_apart(self, samples: list[Sample], is_tokenised: bool) -> dict[str, Any]:
        """Return a batch whose labels, if it has any, are not joined to its inputs."""
        if is_tokenised:
            batch = self._pad_samples([self._without_dropped(sample) for sample in samples])
        else:
            columns = [_texts(samples, field) for field in self._texts]
            batch = dict(self._tokenise(*columns))

        if self._target and not self._is_for_prediction:
            targets = self._tokenise(text_target=[_target(sample, self._target) for sample in samples])
            batch["labels"] = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORED)
        elif self._label:
            batch["labels"] = torch.tensor([self._class_of(_field(sample, self._label)) for sample in samples])
        return batch

    def _without_dropped(self, sample: Sample) -> Sample:
        return {field: value for field, value in sample.items() if field not in self._drop}

    def _tokenise(self, *texts: list[str], **named_texts: list[str]) -> Any:
        """Return the tokenizer's tensors for a micro-batch's texts, cut and padded on the right."""
        tensors = self.tokenizer(
            *texts,
            **named_texts,
            truncation=bool(self._max_length),
            verbose=False,
            max_length=self._max_length,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        self._check_length(tensors["input_ids"].shape[1])
        return tensors

    def _join_target(self, sample: Sample, target: str) -> Sample:
        """Return a sample's text and its target as one row of tokens, with labels on the target alone.

        The prompt is tokenised alone, as it will be when the model is asked.
        """
        tokenizer = self.tokenizer
        end_token = tokenizer.eos_token_id
        if "input_ids" in sample:
            prompt = torch.as_tensor(sample["input_ids"]).tolist()
        else:
            texts = [_text(sample, field) for field in self._texts]
            prompt = tokenizer(*texts, verbose=False)["input_ids"]
            if prompt[:2] == [tokenizer.bos_token_id] * 2:  # the text had it already
                prompt = prompt[1:]
        if len(prompt) > 1 and prompt[-1] == end_token:
            prompt = prompt[:-1]

        answer = []
        if not self._is_for_prediction:
            answer += tokenizer(_target(sample, target), add_special_tokens=False, verbose=False)["input_ids"]
            if end_token is not None and answer[-1:] != [end_token]:
                answer.append(end_token)

        prompt, answer = self._cut_to_fit(prompt, answer)
        row = {"input_ids": prompt + answer}
        if answer:
            row["labels"] = [IGNORED] * len(prompt) + answer
        return row

    def _cut_to_fit(self, prompt: list[int], answer: list[int]) -> tuple[list[int], list[int]]:
        """Shorten a prompt and its answer until they fit in one row. The longer of the two is cut first."""
        self._check_length(len(prompt) + len(answer))
        room = self._max_length
        if not room or len(prompt) + len(answer) <= room:
            return prompt, answer
        answer = answer[: max(room - len(prompt), room // 2)]
        excess = max(0, len(prompt) + len(answer) - room)
        # The prompt's end is what is answered, so it loses its start, but for the token that begins a text.
        if prompt and prompt[0] == self.tokenizer.bos_token_id:
            return prompt[:1] + prompt[1 + excess :], answer
        return prompt[excess:], answer

    def _pad_samples(self, samples: list[Sample]) -> dict[str, Any]:
        """Return the batch for samples that are tokenised."""
        fields = {field for sample in samples for field in sample}
        tokens = _column(samples, "input_ids")
        masks = [sample.get("attention_mask", [1] * len(sample["input_ids"])) for sample in samples]
        batch = {
            "input_ids": self._pad(tokens, self.tokenizer.pad_token_id),
            "attention_mask": self._pad(masks, 0),
        }
        if "token_type_ids" in fields:
            batch["token_type_ids"] = self._pad(_column(samples, "token_type_ids"), 0)

        has_one_label = "labels" in samples[0] and torch.as_tensor(samples[0]["labels"]).ndim == 0
        if has_one_label:
            batch["labels"] = torch.tensor(_column(samples, "labels"))
        elif fields & {"labels", *_LABEL_MASKS}:
            batch["labels"] = self._pad([_token_labels(sample) for sample in samples], IGNORED)

        if "position_ids" in fields:
            _add_positions(batch, samples)
        return batch

    def _pad(self, rows: list[Any], value: int) -> Tensor:
        tensors = [torch.as_tensor(row)[: self._max_length] for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value)

    def _collate_kept(self, samples: list[Sample], field: str) -> Any:
        """Collate a field of `keep`. Numbers are stacked, sequences of them are padded with 0, and others listed."""
        values = _column(samples, field)
        try:
            tensors = [torch.as_tensor(value) for value in values]
        except (TypeError, ValueError, RuntimeError):
            return values
        if tensors[0].ndim == 0:
            return torch.stack(tensors)
        token_counts = [len(sample.get("input_ids", ())) for sample in samples]
        is_by_token = all(tensor.shape[:1] == (count,) for tensor, count in zip(tensors, token_counts, strict=True))
        if is_by_token:  # it is then cut as the tokens are
            return self._pad(tensors, 0)
        return pad_sequence(tensors, batch_first=True)

    def _warn_of_dropped(self, samples: list[Sample], used: Sequence[str]) -> None:
        """Warn, once for each field, of those that the batch leaves out though `drop` does not list them."""
        fields = {field for sample in samples for field in sample}
        known = {*used, self._label, self._target, *self._keep, *self._drop, *self._warned_fields}
        dropped = sorted(fields - known)
        if dropped:
            self._warned_fields.update(dropped)
            console.warn(f"Collator leaves out the field {', '.join(dropped)}. List such fields in its keep or drop.")

    def _class_of(self, value: Any) -> Any:
        return label_of(value, self.classes or (), self.outputs)


class PromptCollator:
    """Pads the prompts of `GRPO`, and lists their records. A sample is a record, or a prompt of `runner.hf.Chat`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer, None, Reader(), max_length=None)

    @property
    def rules(self) -> list[Any]:
        """The settings that decide which records `check` refuses."""
        return ["prompts", tokenizer_digest(self.tokenizer), self.tokenizer.chat_template]

    def check(self, record: Any, has_cells: bool) -> None:
        """Raise if `record` has no prompt. `has_cells` is true for a row of a table."""
        self._tokens_of(record, has_cells)

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        rows = [torch.as_tensor(self._tokens_of(sample, has_cells=False)) for sample in samples]
        return {
            "input_ids": pad_sequence(rows, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            RECORD: [sample.get(RECORD, sample) if isinstance(sample, Mapping) else sample for sample in samples],
        }

    def _tokens_of(self, sample: Any, has_cells: bool) -> Any:
        if not isinstance(sample, Mapping) or "input_ids" not in sample:
            try:
                (prompt,) = self._encoder.prompt({"prompt": sample} if isinstance(sample, str) else sample, has_cells)
            except InputError as error:
                if "the dataset's" not in str(error):
                    raise
                raise InputError(f"{error} That needs runner.hf.Chat as the dataset, with prompts: true.") from None
            return prompt.tokens
        if "labels" in sample:
            raise InputError("GRPO takes prompts, and a sample has labels. Give runner.hf.Chat prompts: true.")
        return sample["input_ids"]


def _field(sample: Sample, field: str) -> Any:
    if field not in sample:
        raise InputError(f"Collator: a sample has no field {field}. {suggest(field, sample)}")
    return sample[field]


def _column(samples: list[Sample], field: str) -> list[Any]:
    return [_field(sample, field) for sample in samples]


def _text(sample: Sample, field: str) -> str:
    value = _field(sample, field)
    if not isinstance(value, str | int | float):
        raise InputError(
            f"Collator: a sample's {field} is a {type(value).__name__}, and not text. Name a field with text, or read "
            "conversations with runner.hf.Chat."
        )
    return str(value)


def _target(sample: Sample, field: str) -> str:
    check_fields(dict(sample), [field], has_cells=isinstance(_field(sample, field), str))
    return _text(sample, field)


def _texts(samples: list[Sample], field: str) -> list[str]:
    return [_text(sample, field) for sample in samples]


def _token_labels(sample: Sample) -> Tensor:
    """Return a label for each token. A sample without any, such as plain text in a mixture, has all predicted."""
    mask_fields = list(_LABEL_MASKS)
    if "labels" in sample:
        labels = torch.as_tensor(sample["labels"])
    else:
        labels = torch.as_tensor(sample["input_ids"])
        mask_fields.append("attention_mask")
    for field in mask_fields:
        if field in sample:
            labels = labels.masked_fill(torch.as_tensor(sample[field]) == 0, IGNORED)
    return labels


def _add_positions(batch: dict[str, Tensor], samples: list[Sample]) -> None:
    """Add `position_ids` to a padded batch, and take its attention mask away if it has packed documents.

    Given a mask, transformers would not look for documents. So each row's padding becomes a document of its own.
    """
    rows = [torch.as_tensor(sample.get("position_ids", range(len(sample["input_ids"])))) for sample in samples]
    width = batch["input_ids"].shape[1]
    padding = torch.arange(width)
    batch["position_ids"] = torch.stack([torch.cat([row, padding])[:width] for row in rows])

    is_packed = any((row[1:] == 0).any() for row in rows)
    if is_packed and not any(_masks_tokens(sample) for sample in samples):
        is_padding = batch.pop("attention_mask") == 0
        labels = batch.get("labels", batch["input_ids"])
        batch["labels"] = labels.masked_fill(is_padding, IGNORED)


def _masks_tokens(sample: Sample) -> bool:
    """Return whether a sample comes with an attention mask that hides some of its tokens."""
    return not all(sample.get("attention_mask", ()))


def _is_decoder_tokenizer(tokenizer: Any) -> bool:
    """Return whether the tokenizer is that of a causal language model."""
    try:
        architectures = pretrained("AutoConfig", tokenizer.name_or_path).architectures or ()
    except (RunError, ValueError):  # a tokenizer may come without a model
        return False
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
