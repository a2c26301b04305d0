"""Text that a model generates in validation: to be scored against the data's answers, and to be read."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.config.values import as_list
from runner.hf.templates import special_tokens
from runner.runtime.errors import InputError, suggest
from runner.runtime.hub import library
from runner.tasks.task import IGNORED

Score = Callable[[str, str], float]  # of a generated text and its reference
_CORPUS_METRICS = {"bleu": "SacreBLEUScore", "chrf": "CHRFScore", "wer": "WordErrorRate"}  # in torchmetrics.text
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_BEAM_KEYS = ("early_stopping", "length_penalty")
_POSITIONS_IF_UNLIMITED = 8192  # of a model that has no limit, such as a recurrent one
# Where no limit is set, an answer that is only scored or shown is given up after twice its reference and this.
_SPARE_TOKENS = 256


class Question(NamedTuple):
    """The tokens that a model is given, and those that the data has as its answer."""

    prompt: list[int]
    answer: list[int]


def exact_match(generated: str, reference: str) -> float:
    """Return 1 if the generated text is the reference, and else 0."""
    return float(generated == reference)


class Generation:
    """Generates and scores a model's answers, as a task's `generate` setting says.

    Args:
        max_new_tokens: The most tokens in an answer. Default: as many as the model has positions for.
        metrics: Each is `exact_match`, `bleu`, `chrf`, `wer`, or a function of an answer and its reference.
        samples: How many prompts of the validation data are shown with their answers.
        prompts: More prompts to show.
        options: Keys of transformers' `GenerationConfig`.
    """

    def __init__(
        self,
        max_new_tokens: int | None = None,
        metrics: str | Sequence[str | Score] = (),
        samples: int = 4,
        prompts: str | Sequence[str] = (),
        **options: Any,
    ) -> None:
        known = vars(library("transformers").GenerationConfig())
        for key in options:
            if key not in known:
                choices = ["max_new_tokens", "metrics", "samples", "prompts", *known]
                raise InputError(f"task.generate has no key {key}. {suggest(key, choices)}")
        is_limit = max_new_tokens is None or (type(max_new_tokens) is int and max_new_tokens > 0)
        if not is_limit or type(samples) is not int or samples < 0:
            raise InputError("task.generate: give max_new_tokens a count from 1 up, and samples one from 0 up.")
        if options.get("num_return_sequences", 1) != 1:
            raise InputError("task.generate gives one answer for each prompt. Remove num_return_sequences.")
        if options.get("stop_strings"):
            raise InputError("task.generate: an export cannot stop at stop_strings. Give tokens as eos_token_id.")

        self.options = {"do_sample": False, "use_cache": True, **options}
        if max_new_tokens:
            self.options["max_new_tokens"] = max_new_tokens
        self.prompts = as_list(prompts)
        self._samples = samples
        self.shown: list[Question] = []  # the first questions of this process's validation data
        self.metrics: dict[str, Any] = {}  # torchmetrics, by name
        self._scores: dict[str, Score] = {}  # for those of them that are a mean of a function's scores
        for metric in as_list(metrics):
            self._add_metric(metric)

    def _add_metric(self, metric: str | Score) -> None:
        import torchmetrics.text

        if metric == "exact_match":
            metric = exact_match
        if callable(metric):
            function = metric.func if isinstance(metric, functools.partial) else metric
            name = getattr(function, "__name__", "score")
            self._scores[name] = metric
            self.metrics[name] = torchmetrics.MeanMetric()
        elif metric in _CORPUS_METRICS:
            metric_class = getattr(torchmetrics.text, _CORPUS_METRICS[metric])
            self.metrics[metric] = metric_class()
        else:
            choices = ["exact_match", *_CORPUS_METRICS]
            raise InputError(f"task.generate has no metric {metric}. {suggest(str(metric), choices)}")

    @property
    def wants_questions(self) -> bool:
        """Whether a micro-batch's questions are needed, for a metric or to be shown."""
        return bool(self.metrics) or len(self.shown) < self._samples

    def remember(self, questions: list[Question]) -> None:
        """Add questions to those that are shown, until there are enough."""
        for question in questions:
            if len(self.shown) < self._samples and question not in self.shown:
                self.shown.append(question)

    def answers(
        self, model: Any, questions: list[Question], ends: list[int], is_shown: bool = False, **options: Any
    ) -> list[list[int]]:
        """Return the tokens that the model generates for each question, up to and with the first of `ends`.

        Args:
            model: Generates.
            questions: The prompts, with their references if the answers are to be scored.
            ends: The tokens that end an answer, unless the settings name others.
            is_shown: Whether the answers are only to be read.
            options: More arguments of `generate`, which go before the settings.
        """
        is_decoder = not model.config.is_encoder_decoder
        options = {"eos_token_id": ends or None, "pad_token_id": ends[0] if ends else 0} | self.options | options
        options |= _unused_settings(model, options)
        if getattr(model.config, "output_router_logits", False):  # its loss would fail on a cache
            options["output_router_logits"] = False
        limits: list[int | None] = [None] * len(questions)
        if not options.keys() & {"max_new_tokens", "max_length"}:
            longest = max(len(question.prompt) for question in questions) if is_decoder else 1
            room = max(1, _positions(model) - longest)
            limits = [_limit_of(question, room, is_shown) for question in questions]
            options |= {"max_new_tokens": max(filter(None, limits)), "max_length": None}

        side = "left" if is_decoder else "right"
        prompts = [torch.tensor(question.prompt) for question in questions]
        masks = [torch.ones_like(prompt) for prompt in prompts]
        input_ids = pad_sequence(prompts, batch_first=True, padding_value=options["pad_token_id"], padding_side=side)
        attention_mask = pad_sequence(masks, batch_first=True, padding_side=side)
        inputs = {"input_ids": input_ids.to(model.device), "attention_mask": attention_mask.to(model.device)}
        output = model.generate(**inputs, **options)
        # A decoder's output starts with the prompt, and any other with the token that starts its decoder.
        rows = output[:, input_ids.shape[1] if is_decoder else 1 :].tolist()
        return [_up_to_first(row[:limit], self.stops(ends)) for row, limit in zip(rows, limits, strict=True)]

    def stops(self, ends: list[int]) -> list[int]:
        """Return the tokens that end an answer: those in the settings, or else `ends`."""
        return _listed(self.options.get("eos_token_id", ends))

    def make_default(self, model: Any) -> None:
        """Make these settings the model's own, with which a plain call of its `generate` answers."""
        config = model.generation_config
        options = {"max_length": _positions(model), "max_new_tokens": None} | self.options
        if options["max_new_tokens"]:
            options["max_length"] = None
        vars(config).update(options | _unused_settings(model, options))

    def metric_arguments(self, generated: list[str], references: list[str], device: torch.device) -> dict[str, Any]:
        """Return the arguments to update each metric with, by its name."""
        arguments: dict[str, Any] = {}
        for name in self.metrics:
            if name in self._scores:
                score = self._scores[name]
                scores = [score(text, reference) for text, reference in zip(generated, references, strict=True)]
                arguments[name] = (torch.tensor(scores, dtype=torch.float32, device=device),)
            elif name == "wer":
                arguments[name] = (generated, references)
            else:  # these take several references for each text
                arguments[name] = (generated, [[reference] for reference in references])
        return arguments


def _unused_settings(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return None for each setting that `options` leave without effect. transformers would warn, and not save it."""
    settings = vars(model.generation_config) | dict(options)
    keys = [
        *(() if settings["do_sample"] else _SAMPLING_KEYS),
        *(() if (settings["num_beams"] or 1) > 1 else _BEAM_KEYS),
    ]
    return {key: None for key in keys if settings.get(key) is not None}


@contextmanager
def without_own_settings(model: Any) -> Iterator[None]:
    """Have a model generate by the call's arguments alone, within a `with` block."""
    settings = vars(model.generation_config)
    own = dict(settings)
    settings.update(vars(type(model.generation_config)()))
    try:
        yield
    finally:
        settings.update(own)


def _positions(model: Any) -> int:
    """Return the most tokens that the model takes in a row."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else _POSITIONS_IF_UNLIMITED


def _limit_of(question: Question, room: int, is_shown: bool) -> int:
    if question.answer or is_shown:
        return min(room, 2 * len(question.answer) + _SPARE_TOKENS)
    return room


def _up_to_first(tokens: list[int], ends: list[int]) -> list[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in ends), None)]


def end_tokens(model: Any, tokenizer: Any, turn_ends: set[int]) -> list[int]:
    """Return the tokens that end an answer: a chat's turn, the tokenizer's text, and whatever else the model lists.

    A new model has its class's defaults there, which may be ordinary words of this tokenizer.
    """
    listed = [token for token in _listed(model.generation_config.eos_token_id) if token in special_tokens(tokenizer)]
    return list(dict.fromkeys([*sorted(turn_ends), *_listed(tokenizer.eos_token_id), *listed]))


def use_tokens(model: Any, tokenizer: Any, ends: list[int]) -> None:
    """Give a model's configs the tokens that its data has begun, ended and padded texts with."""
    special = special_tokens(tokenizer)
    for config in (model.config.get_text_config(), model.generation_config):
        for key in ("bos_token_id", "eos_token_id"):
            if not special.issuperset(_listed(getattr(config, key, None)) or [-1]):
                setattr(config, key, getattr(tokenizer, key))
    config = model.generation_config
    config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    if config.pad_token_id not in special:
        config.pad_token_id = next(iter([*_listed(tokenizer.pad_token_id), *ends]), None)


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    """Return an answer's text as it is compared: without special tokens, and without spaces around it."""
    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def questions_for_a_decoder(batch: Mapping[str, Tensor]) -> list[Question]:
    """Return a question for each document in `batch` that has something to predict.

    The answer is the document's last run of labels. Plain text, which has no labels, is cut in the middle.
    """
    columns = {name: value.tolist() for name, value in batch.items() if isinstance(value, Tensor)}
    questions = []
    for row, row_tokens in enumerate(columns["input_ids"]):
        for indices in _document_indices(columns, row):
            tokens = [row_tokens[index] for index in indices]
            if "labels" in columns:
                is_labelled = [columns["labels"][row][index] != IGNORED for index in indices]
                start, stop = _last_labelled_run(is_labelled)
            else:
                start = max(1, len(tokens) // 2)
                stop = len(tokens)
            if start < stop:
                questions.append(Question(tokens[:start], tokens[start:stop]))
    return questions


def _document_indices(columns: Mapping[str, list[Any]], row: int) -> list[list[int]]:
    """Return, for each document in a row of a batch, the indices of its tokens. Padding belongs to none."""
    documents: list[list[int]] = []
    for index in range(len(columns["input_ids"][row])):
        if "attention_mask" in columns and not columns["attention_mask"][row][index]:
            continue
        if not documents or ("position_ids" in columns and columns["position_ids"][row][index] == 0):
            documents.append([])
        documents[-1].append(index)
    return documents


def _last_labelled_run(is_labelled: list[bool]) -> tuple[int, int]:
    """Return the start and the stop of a document's last run of labels. Nothing predicts its first token."""
    stop = len(is_labelled)
    while stop > 1 and not is_labelled[stop - 1]:
        stop -= 1
    start = stop
    while start > 1 and is_labelled[start - 1]:
        start -= 1
    return start, stop


def questions_for_an_encoder(batch: Mapping[str, Tensor]) -> list[Question]:
    """Return a question for each row of `batch`: its input is the prompt, and its labels are the answer."""
    prompts = unpadded_rows(batch)
    answers = [labels[labels != IGNORED].tolist() for labels in batch["labels"]]
    return [Question(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]


def unpadded_rows(batch: Mapping[str, Tensor]) -> list[list[int]]:
    """Return the tokens in each row of `batch`, without those that its attention mask hides."""
    masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return [tokens[mask != 0].tolist() for tokens, mask in zip(batch["input_ids"], masks, strict=True)]


def _listed(tokens: int | list[int] | None) -> list[int]:
    if tokens is None:
        return []
    if isinstance(tokens, int):
        return [tokens]
    return tokens
