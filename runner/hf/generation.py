"""Text that a model generates in validation: to be scored against the data's answers, and to be read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.config.values import as_list
from runner.runtime.errors import InputError, suggest
from runner.runtime.hub import library
from runner.tasks.task import IGNORED

Score = Callable[[str, str], float]  # of a generated text and its reference
_CORPUS_METRICS = {"bleu": "SacreBLEUScore", "chrf": "CHRFScore", "wer": "WordErrorRate"}  # in torchmetrics.text


class Question(NamedTuple):
    """The tokens that a model is given, and those that the data has as its answer."""

    prompt: list[int]
    answer: list[int]


def exact_match(generated: str, reference: str) -> float:
    """Whether they are the same text."""
    return float(generated == reference)


class Generation:
    """A task's `generate`. Its other keys are those of transformers' `GenerationConfig`."""

    def __init__(
        self,
        max_new_tokens: int = 64,
        metrics: str | Sequence[str | Score] = (),
        samples: int = 4,
        prompts: str | Sequence[str] = (),
        **options: Any,
    ) -> None:
        known = vars(library("transformers").GenerationConfig())
        for key in options.keys() - known.keys():
            choices = ["max_new_tokens", "metrics", "samples", "prompts", *known]
            raise InputError(f"task.generate has no key {key}. {suggest(key, choices)}")
        if not (type(max_new_tokens) is int and max_new_tokens > 0 and type(samples) is int and samples >= 0):
            raise InputError("task.generate: give max_new_tokens a count from 1 up, and samples one from 0 up.")
        if options.get("num_return_sequences", 1) != 1:
            raise InputError("task.generate gives one answer for each prompt. Remove num_return_sequences.")
        self._options = {"max_new_tokens": max_new_tokens, "do_sample": False, "use_cache": True, **options}
        self.prompts, self._samples = as_list(prompts), samples
        self.shown: list[Question] = []  # the first of this process's validation data
        self.metrics: dict[str, Any] = {}
        self._scores: dict[str, Score] = {}
        for metric in as_list(metrics):
            self._add(exact_match if metric == "exact_match" else metric)

    def _add(self, metric: str | Score) -> None:
        import torchmetrics.text

        if callable(metric):
            name = getattr(metric.func if isinstance(metric, functools.partial) else metric, "__name__", "score")
            self._scores[name], self.metrics[name] = metric, torchmetrics.MeanMetric()
        elif metric in _CORPUS_METRICS:
            self.metrics[metric] = getattr(torchmetrics.text, _CORPUS_METRICS[metric])()
        else:
            choices = ["exact_match", *_CORPUS_METRICS]
            raise InputError(f"task.generate has no metric {metric}. {suggest(str(metric), choices)}")

    @property
    def wants_questions(self) -> bool:
        """Whether a micro-batch's prompts and answers are of any use."""
        return bool(self.metrics) or len(self.shown) < self._samples

    def remember(self, questions: list[Question]) -> None:
        """Keep the first to be shown."""
        for question in questions:
            if len(self.shown) < self._samples and question not in self.shown:
                self.shown.append(question)

    def answers(
        self, model: Any, tokenizer: Any, questions: list[Question], ends: set[int], is_sharded: bool
    ) -> list[str]:
        """What the model says to each, up to its end token or one of `ends`.

        If it `is_sharded`, the processes go on until all have ended. Collective.
        """
        own, is_decoder = model.generation_config, not model.config.is_encoder_decoder
        ends = {*ends, *_listed(own.eos_token_id), *_listed(tokenizer.eos_token_id)}
        prompts = [torch.tensor(question.prompt, device=model.device) for question in questions]
        padding = next(iter([*_listed(tokenizer.pad_token_id), *sorted(ends), 0]))
        padded = functools.partial(pad_sequence, batch_first=True, padding_side="left" if is_decoder else "right")
        inputs = {"input_ids": padded(prompts, padding_value=padding)}
        inputs["attention_mask"] = padded([torch.ones_like(each) for each in prompts])
        options = {"eos_token_id": sorted(ends) or None, "pad_token_id": padding, **self._options}
        output = model.generate(**inputs, **options, synced_gpus=is_sharded)
        new = output[:, inputs["input_ids"].shape[1] :] if is_decoder else output
        return [text_of(tokenizer, row) for row in new.tolist()]

    def arguments(self, generated: list[str], references: list[str], device: torch.device) -> dict[str, Any]:
        """What each metric is updated with."""
        found: dict[str, Any] = {
            name: (generated, references if name == "wer" else [[each] for each in references]) for name in self.metrics
        }
        for name, score in self._scores.items():
            found[name] = (torch.tensor(list(map(score, generated, references)), dtype=torch.float32, device=device),)
        return found


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    """An answer as it is compared: without special tokens, and without spaces around it."""
    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def questions_for_a_decoder(batch: Mapping[str, Tensor]) -> list[Question]:
    """Each document's last run of labels is the answer. Plain text is cut in the middle."""
    questions = []
    rows = {name: each.tolist() for name, each in batch.items() if isinstance(each, Tensor)}
    for row, tokens in enumerate(rows["input_ids"]):
        real = [
            each for each in range(len(tokens)) if "attention_mask" not in rows or rows["attention_mask"][row][each]
        ]
        starts = [
            n
            for n, each in enumerate(real)
            if not n or ("position_ids" in rows and not rows["position_ids"][row][each])
        ]
        for places in map(real.__getitem__, map(slice, starts, [*starts[1:], None])):
            if "labels" in rows:
                labelled = [n for n, each in enumerate(places) if n and rows["labels"][row][each] != IGNORED]
            else:
                labelled = list(range(max(1, len(places) // 2), len(places)))
            if labelled:
                first = next(each for n, each in enumerate(labelled) if labelled[-1] - each == len(labelled) - 1 - n)
                document = [tokens[each] for each in places]
                questions.append(Question(document[:first], document[first : labelled[-1] + 1]))
    return questions


def questions_for_an_encoder(batch: Mapping[str, Tensor]) -> list[Question]:
    """Each row's input and its labels."""
    masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    rows = zip(batch["input_ids"], masks, batch["labels"], strict=True)
    return [Question(tokens[mask != 0].tolist(), labels[labels != IGNORED].tolist()) for tokens, mask, labels in rows]


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else tokens
