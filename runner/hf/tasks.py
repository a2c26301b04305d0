"""Tasks around `transformers` models, with LoRA through `peft`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.targets import check_arguments
from runner.hf import adapters, generation
from runner.hf.attention import BOUNDS, document_bounds, masks_spared
from runner.hf.conversations import Conversation
from runner.hf.generation import Generation, Question
from runner.hf.lazy_logits import lazy_logits
from runner.hf.packing import is_packed
from runner.hf.templates import Template
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import library, pretrained
from runner.tasks.ready_made import classified
from runner.tasks.task import IGNORED, Task

Inputs = Mapping[str, Tensor]


@dataclass
class DataNotes:
    """What a task is told of its data. Checkpoints keep it, under these names, for the export."""

    tokenizer: str | None = None
    template: str | None = None  # the chat template, if it is not the tokenizer's own
    classes: list[str] | None = None
    is_chat: bool = False
    is_packed: bool = False
    problem_type: str | None = None  # which transformers works out from the first labels


class Pretrained(Task):
    """What the tasks share: loading a model, LoRA and the export."""

    _auto_class: str
    _peft_task: str

    def __init__(
        self,
        model: str | nn.Module,
        lora: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if options and not isinstance(model, str):
            raise InputError(
                f"{type(self).__name__}: {', '.join(options)} cannot apply to a model that is already built."
            )
        self._tokenizer_name, self._name = tokenizer, model if isinstance(model, str) else None
        self.data_notes = DataNotes()
        # Else transformers keeps the type that the weights were stored in, and bf16 weights lose small updates.
        # And on a GPU it would replace layers with kernels from the Hub, which a node without a network cannot fetch.
        options = {"dtype": torch.float32, "use_kernels": False, **options}
        self.model: Any = pretrained(self._auto_class, model, **options) if isinstance(model, str) else model
        if lora is not None:
            peft = library("peft")
            for _, message in check_arguments(peft.LoraConfig, lora, ("task", "lora")):
                raise InputError(f"task.lora: {message}")
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(**{"task_type": self._peft_task, **lora}))
        self.save_frozen = not hasattr(self.model, "merge_and_unload")
        self.train()  # pretrained models arrive in eval mode

    def export(self, folder: Path, adapter: bool = False, dtype: torch.dtype | None = None) -> None:
        """Write the model and its tokenizer to `folder`, for `from_pretrained`, with weights of `dtype`.

        LoRA is merged into the weights. With `adapter`, it is written alone.
        """
        if adapter and self.save_frozen:
            raise InputError("This run has no adapter, since it trained without task.lora. Leave out --adapter.")
        folder.mkdir(parents=True, exist_ok=True)
        model = self.model if adapter or self.save_frozen else adapters.merged(self.model, folder)
        tokenizer = self._load_tokenizer()
        self._describe(model, tokenizer)
        (model.to(dtype) if dtype else model).save_pretrained(folder)
        if tokenizer:
            tokenizer.save_pretrained(folder)
        else:
            console.warn("The task names no tokenizer, so the export has none. Set task.tokenizer.")

    def _load_tokenizer(self) -> Any:
        """The one that the task names, else the data's, else the model's."""
        if not (name := self._tokenizer_name or self.data_notes.tokenizer or self._name):
            return None
        tokenizer = pretrained("AutoTokenizer", name)
        tokenizer.chat_template = self.data_notes.template or tokenizer.chat_template
        return tokenizer

    def _describe(self, model: Any, tokenizer: Any) -> None:
        """Put in the two what users of the export need to know."""


class Generating(Pretrained):
    """What the tasks that produce text share: generating it in validation."""

    def __init__(
        self,
        model: str | nn.Module,
        lora: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
        *,
        generate: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(generate, Mapping | None):
            raise InputError("task.generate holds settings, as in generate: {max_new_tokens: 64}.")
        self.generation = None if generate is None else Generation(**generate)
        super().__init__(model, lora, tokenizer, **options)
        self.is_sharded = False
        if self.generation and self.generation.metrics:
            self.metrics = self.generation.metrics

    @functools.cached_property
    def _text_tokenizer(self) -> Any:
        if not (tokenizer := self._load_tokenizer()):
            raise InputError("task.generate needs a tokenizer, and the task names none. Set task.tokenizer.")
        return tokenizer

    @functools.cached_property
    def _ends(self) -> set[int]:
        return Template(self._text_tokenizer, None).ends if self.data_notes.is_chat else set()

    def _with_generations(self, loss: Tensor, batch: Inputs) -> Any:
        if self.training or not (self.generation and self.generation.wants_questions):
            return loss
        is_decoder = not self.model.config.is_encoder_decoder
        questions = (generation.questions_for_a_decoder if is_decoder else generation.questions_for_an_encoder)(batch)
        self.generation.remember(questions)
        if not self.generation.metrics:
            return loss
        if "labels" not in batch:
            raise InputError(
                "task.generate.metrics need prompts with answers, and the data is plain text. Use runner.hf.Chat or "
                "a Collator with a target, or remove the metrics."
            )
        references = [generation.text_of(self._text_tokenizer, each.answer) for each in questions]
        return {"loss": loss, **self.generation.arguments(self._answers(questions), references, loss.device)}

    def _answers(self, questions: list[Question]) -> list[str]:
        """A process with nothing to ask still joins the others' gathers."""
        asked = questions or [Question([0], [])]
        return (self.generation or Generation()).answers(
            self.model, self._text_tokenizer, asked, self._ends, self.is_sharded
        )[: len(questions)]

    def predict_batch(self, batch: Inputs) -> dict[str, list[str]]:
        """The text that the model generates for each row of `batch`. Where that has an answer, it is left out."""
        if is_packed(batch):
            raise InputError("A packed sample has several prompts, and would get one row. Predict without packing.")
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
        questions = [Question(row[real != 0].tolist(), []) for row, real in zip(batch["input_ids"], mask, strict=True)]
        if "labels" in batch and not self.model.config.is_encoder_decoder:
            for row in range(len(questions)):
                own = generation.questions_for_a_decoder({name: each[row : row + 1] for name, each in batch.items()})
                if own and len(own[0].prompt) > 1:  # else all of it has labels, as plain text does
                    questions[row] = own[0]
        return {"generated": self._answers(questions)}

    def after_eval(self, run: Any) -> None:
        """Log what the model says to some prompts, as the text `samples` of the `run`."""
        if not self.generation:
            return
        tokenizer = self._text_tokenizer
        questions = [*(Question(self._prompt(each), []) for each in self.generation.prompts), *self.generation.shown]
        texts = []
        for (prompt, answer), generated in zip(questions, run.infer(self._answers, questions), strict=True):
            parts = {"Prompt": tokenizer.decode(prompt), "Generated": generated}
            parts |= {"Reference": generation.text_of(tokenizer, answer)} if answer else {}
            texts.append("\n".join(f"{name}: {text}" for name, text in parts.items()))
        if texts:
            run.log_text("samples", "\n\n".join(texts))

    def _prompt(self, text: str) -> list[int]:
        tokenizer = self._text_tokenizer
        if not self.data_notes.is_chat:
            return list(tokenizer(text)["input_ids"])
        return Template(tokenizer, None).encode_prompt(Conversation([{"role": "user", "content": text}], [], None))


class CausalLM(Generating):
    """Next-token prediction. Without `labels` in the batch, every token that is not padding is predicted.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class, _peft_task = "AutoModelForCausalLM", "CAUSAL_LM"

    def forward(self, batch: Inputs) -> Any:
        """The mean loss of the tokens that are predicted in `batch`."""
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        with lazy_logits(base), masks_spared(base, batch) as inputs:
            loss = self.model(**inputs | {"labels": self._labels(batch)}, use_cache=False).loss
        return self._with_generations(loss, batch)

    def annotate_on_host(self, batch: Inputs) -> Inputs:
        """Add its documents' bounds to a training `batch`, where those can take the place of an attention mask."""
        config = getattr(self.model, "config", None)
        is_plain = type(self).forward is CausalLM.forward and getattr(config, "is_causal", True)
        if not is_plain or self._attention != "sdpa" or self._learns_a_prompt:
            return batch
        bounds = document_bounds(batch, self._labels(batch))
        return batch if bounds is None else {**batch, BOUNDS: bounds}

    def weight(self, batch: Inputs) -> Tensor:
        """How many tokens are predicted in `batch`."""
        # Flash attention goes by the positions wherever the mask hides nothing.
        if "attention_mask" in batch and is_packed(batch) and "flash" not in self._attention:
            raise InputError(
                "A batch has packed documents and an attention_mask, with which transformers lets them see each "
                "other. Leave the mask out, as runner.hf.Collator does."
            )
        return (self._labels(batch)[:, 1:] != IGNORED).sum()  # nothing predicts the first token

    @staticmethod
    def _labels(batch: Inputs) -> Tensor:
        labels, positions = batch.get("labels", batch["input_ids"]), batch.get("position_ids")
        if "labels" not in batch and "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        if positions is not None and positions.shape == labels.shape:  # nothing predicts a document's first token
            labels = labels.masked_fill(positions == 0, IGNORED)
        return labels

    @property
    def _attention(self) -> str:
        return str(getattr(getattr(self.model, "config", None), "_attn_implementation", ""))

    @property
    def _learns_a_prompt(self) -> bool:
        """Whether peft puts tokens of its own before those of the batch."""
        return getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)


class Seq2Seq(Generating):
    """Text to text with an encoder and a decoder, such as T5.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class, _peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"

    def forward(self, batch: Inputs) -> Any:
        """The mean loss of the target tokens in `batch`."""
        return self._with_generations(self.model(**batch, use_cache=False).loss, batch)

    def weight(self, batch: Inputs) -> Tensor:
        """How many target tokens `batch` has."""
        return (_labels(batch, "target") != IGNORED).sum()


class Classifier(Pretrained):
    """Sequence classification, with its accuracy.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        options: Passed to `from_pretrained`. Give `num_labels` for a new head.
    """

    _auto_class, _peft_task = "AutoModelForSequenceClassification", "SEQ_CLS"

    def __init__(
        self,
        model: str | nn.Module,
        lora: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, lora, tokenizer, **options)
        config = self.model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # a decoder classifies at the last token that is not this
            ends = getattr(config, "eos_token_id", None)
            config.pad_token_id = self.model.config.pad_token_id = ends[0] if isinstance(ends, list) else ends or 0
        self._padding = config.pad_token_id

    def _describe(self, model: Any, tokenizer: Any) -> None:
        model.config.problem_type = model.config.problem_type or self.data_notes.problem_type
        if (classes := self.data_notes.classes) and len(classes) == model.config.num_labels:
            model.config.id2label = dict(enumerate(classes))
            model.config.label2id = {name: number for number, name in enumerate(classes)}
        if tokenizer and tokenizer.pad_token_id != self._padding:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self._padding)

    def forward(self, batch: Inputs) -> dict[str, Tensor]:
        """The loss of `batch` and, where its labels are classes, the accuracy."""
        labels, output = _labels(batch, "label"), self.model(**self._with_own_padding(batch))
        self.data_notes.problem_type = self.model.config.problem_type
        if labels.is_floating_point():  # regression, or several labels at once
            return {"loss": output.loss}
        return {"loss": output.loss, "accuracy": (output.logits.argmax(-1) == labels).float().mean()}

    def predict_batch(self, batch: Inputs) -> dict[str, Any]:
        """Each sample of `batch` with its class and scores or, for regression and several labels, its prediction."""
        logits, config = self.model(**self._with_own_padding(batch)).logits, self.model.config
        problem = config.problem_type or self.data_notes.problem_type
        if config.num_labels == 1 or problem == "regression":
            return {"prediction": logits.squeeze(1)}
        if problem == "multi_label_classification":
            return {"scores": logits.float().sigmoid()}
        classes = self.data_notes.classes or ()
        return classified(logits, classes if len(classes) == config.num_labels else list(config.id2label.values()))

    def _with_own_padding(self, batch: Inputs) -> Inputs:
        if "input_ids" in batch and "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            return {**batch, "input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, self._padding)}
        return batch


def _labels(batch: Inputs, argument: str) -> Tensor:
    if "labels" not in batch:
        raise InputError(f"The batch has no labels. Name their field in data.collate.{argument}.")
    return batch["labels"]
