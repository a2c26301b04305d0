"""Tasks around `transformers` models, with LoRA through `peft`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from runner.config.targets import check_arguments
from runner.hf import adapters, generation, parallel
from runner.hf.attention import BOUNDS, LONGEST_DENSE, document_bounds, masks_spared
from runner.hf.conversations import Conversation
from runner.hf.generation import Generation, Question
from runner.hf.lazy_logits import cross_entropy_of, lazy_logits, next_labels
from runner.hf.packing import is_packed
from runner.hf.routers import router_loss
from runner.hf.templates import Template
from runner.parallel import Mesh, joined, mean_over, piece_of, seed_piece
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import library, pretrained
from runner.tasks.ready_made import class_predictions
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
    """The base of the tasks here. It loads a model, adds LoRA to it, and exports it."""

    _auto_class: str  # the class of transformers that loads the model
    _peft_task: str  # peft's `task_type`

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
        self._tokenizer_name = tokenizer
        self._name = model if isinstance(model, str) else None
        self.data_notes = DataNotes()

        if isinstance(model, str):
            defaults = {
                # Else transformers keeps the type that the weights were stored in, and bf16 weights lose small updates.
                "dtype": torch.float32,
                # Else on a GPU it replaces layers with kernels from the Hub, which a node with no network cannot fetch.
                "use_kernels": False,
            }
            model = pretrained(self._auto_class, model, **(defaults | options))
        self.model: Any = model
        if lora is not None:
            self.model = self._with_lora(self.model, lora)
        self.save_frozen = not hasattr(self.model, "merge_and_unload")  # the base under adapters is loaded again
        self.train()  # pretrained models arrive in eval mode

    def _with_lora(self, model: Any, lora: Mapping[str, Any]) -> Any:
        """Return the model wrapped by peft, with adapters as `lora` describes them."""
        peft = library("peft")
        for _, message in check_arguments(peft.LoraConfig, lora, ("task", "lora")):
            raise InputError(f"task.lora: {message}")
        settings = {"task_type": self._peft_task, **lora}
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    def export(self, folder: Path, adapter: bool = False, dtype: torch.dtype | None = None) -> None:
        """Write the model and its tokenizer to `folder`, for `from_pretrained`, with weights of `dtype`.

        LoRA is merged into the weights. With `adapter`, it is written alone.
        """
        has_adapters = not self.save_frozen
        if adapter and not has_adapters:
            raise InputError("This run has no adapter, since it trained without task.lora. Leave out --adapter.")
        folder.mkdir(parents=True, exist_ok=True)
        model = self.model
        if has_adapters and not adapter:
            model = adapters.merged(model, folder)
        tokenizer = self._load_tokenizer()
        self._prepare_export(model, tokenizer)
        if dtype is not None:
            model = model.to(dtype)
        model.save_pretrained(folder)
        if tokenizer:
            tokenizer.save_pretrained(folder)
        else:
            console.warn("The task names no tokenizer, so the export has none. Set task.tokenizer.")

    def _load_tokenizer(self) -> Any:
        """Load the tokenizer that the task names, else the data's, else the model's. Return None if there is none."""
        name = self._tokenizer_name or self.data_notes.tokenizer or self._name
        if not name:
            return None
        tokenizer = pretrained("AutoTokenizer", name)
        tokenizer.chat_template = self.data_notes.template or tokenizer.chat_template
        return tokenizer

    def _prepare_export(self, model: Any, tokenizer: Any) -> None:
        """Add to the model and the tokenizer the settings that users of the export need. A subclass may have some."""


class Generating(Pretrained):
    """The base of the tasks that produce text. It generates text in validation and for predictions."""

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
        self.is_sharded = False  # whether the run shards the weights
        if self.generation and self.generation.metrics:
            self.metrics = self.generation.metrics

    @functools.cached_property
    def _text_tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer()
        if not tokenizer:
            raise InputError("task.generate needs a tokenizer, and the task names none. Set task.tokenizer.")
        return tokenizer

    @functools.cached_property
    def _turn_ends(self) -> set[int]:
        """The tokens that end an answer under the chat template, if the data is conversations."""
        if not self.data_notes.is_chat:
            return set()
        return Template(self._text_tokenizer, None).ends

    def _with_generations(self, loss: Tensor, batch: Inputs) -> Any:
        """Return the loss and, in validation, the arguments of the metrics that score generated text."""
        if self.training or not self.generation or not self.generation.wants_questions:
            return loss
        if self.model.config.is_encoder_decoder:
            questions = generation.questions_for_an_encoder(batch)
        else:
            questions = generation.questions_for_a_decoder(batch)
        self.generation.remember(questions)
        if not self.generation.metrics:
            return loss

        if "labels" not in batch:
            raise InputError(
                "task.generate.metrics need prompts with answers, and the data is plain text. Use runner.hf.Chat or "
                "a Collator with a target, or remove the metrics."
            )
        references = [generation.text_of(self._text_tokenizer, question.answer) for question in questions]
        generated = self._answers(questions)
        return {"loss": loss, **self.generation.metric_arguments(generated, references, loss.device)}

    def _answers(self, questions: list[Question]) -> list[str]:
        """Return the text that the model generates for each question. Collective if the weights are sharded."""
        generator = self.generation or Generation()
        # A process with nothing to ask still joins the others' gathers.
        asked = questions or [Question(prompt=[0], answer=[])]
        answers = generator.answers(self.model, self._text_tokenizer, asked, self._turn_ends, self.is_sharded)
        return answers[: len(questions)]

    def predict_batch(self, batch: Inputs) -> dict[str, list[str]]:
        """Return the text that the model generates for each row of `batch`. An answer in a row is left out first."""
        if is_packed(batch):
            raise InputError("A packed sample has several prompts, and would get one row. Predict without packing.")
        questions = [Question(prompt, answer=[]) for prompt in generation.unpadded_rows(batch)]
        if "labels" in batch and not self.model.config.is_encoder_decoder:
            for row in range(len(questions)):
                row_alone = {name: column[row : row + 1] for name, column in batch.items()}
                in_row = generation.questions_for_a_decoder(row_alone)
                if in_row and len(in_row[0].prompt) > 1:  # else all of the row has labels, as plain text does
                    questions[row] = in_row[0]
        return {"generated": self._answers(questions)}

    def after_eval(self, run: Any) -> None:
        """Log the model's answers to some prompts, as the text `samples` of the `run`."""
        if not self.generation:
            return
        tokenizer = self._text_tokenizer
        questions = [Question(self._encode_prompt(text), answer=[]) for text in self.generation.prompts]
        questions += self.generation.shown
        answers = run.infer(self._answers, questions)

        samples = []
        for question, generated in zip(questions, answers, strict=True):
            lines = [f"Prompt: {tokenizer.decode(question.prompt)}", f"Generated: {generated}"]
            if question.answer:
                lines.append(f"Reference: {generation.text_of(tokenizer, question.answer)}")
            samples.append("\n".join(lines))
        if samples:
            run.log_text("samples", "\n\n".join(samples))

    def _encode_prompt(self, text: str) -> list[int]:
        """Return a prompt's tokens. If the data is conversations, it is a user's message under the chat template."""
        tokenizer = self._text_tokenizer
        if not self.data_notes.is_chat:
            return list(tokenizer(text)["input_ids"])
        conversation = Conversation([{"role": "user", "content": text}], trained=[], tools=None)
        return Template(tokenizer, None).encode_prompt(conversation)


class CausalLM(Generating):
    """Next-token prediction. Without `labels` in the batch, every token that is not padding is predicted.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class = "AutoModelForCausalLM"
    _peft_task = "CAUSAL_LM"
    _context: DeviceMesh | None = None  # the processes that each have a piece of the rows

    def forward(self, batch: Inputs) -> Any:
        """Return the mean loss of the tokens that are predicted in `batch`."""
        context = self._context
        inputs = batch
        if BOUNDS not in batch and (context is not None or batch["input_ids"].shape[-1] > LONGEST_DENSE):
            inputs = self._with_bounds(batch)
        base_model = self._base_model
        with lazy_logits(base_model), masks_spared(base_model, inputs, context) as inputs:
            if context is None:
                inputs["labels"] = self._labels(batch)
                loss = self.model(**inputs, use_cache=False).loss
            else:
                loss = self._loss_of_piece(inputs, batch, context)
        return self._with_generations(loss, batch)

    def _loss_of_piece(self, piece: Inputs, batch: Inputs, context: DeviceMesh) -> Tensor:
        """Return the loss of the whole `batch`, of whose rows this process runs a `piece`."""
        targets = next_labels(self._labels(batch))
        seed_piece(context, targets.device)
        output = self.model(**piece, use_cache=False)
        labels_per_piece = (targets != IGNORED).sum() / context.size()
        loss = cross_entropy_of(output.logits, piece_of(targets, context, IGNORED), labels_per_piece)
        loss = mean_over(loss, context)
        if getattr(output, "aux_loss", None) is not None:
            rows, length = targets.shape
            pieces = [logits.view(rows, -1, logits.shape[-1]) for logits in output.router_logits]
            whole = tuple(joined(logits, context)[:, :length].flatten(0, 1) for logits in pieces)
            loss = loss + router_loss(self._base_model, whole, batch.get("attention_mask"))
        return loss

    def parallelize(self, mesh: Mesh) -> None:
        """Split the model as `train.parallel` says, by transformers' own plans for it."""
        if mesh["context"].size() > 1:
            parallel.check_context(self._base_model, mesh)
            if self._learns_a_prompt:
                raise InputError("train.parallel.context cannot split a learned prompt. Use LoRA.")
            self._context = mesh["context"]
        if mesh["tensor"].size() > 1:
            parallel.split_tensors(self._base_model, mesh)
        if mesh["expert"].size() > 1:
            parallel.split_mixtures(self._base_model, mesh)

    @property
    def _base_model(self) -> Any:
        """The model of transformers, without peft's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def annotate_on_host(self, batch: Inputs) -> Inputs:
        """Add its documents' bounds to a training `batch`, so that `forward` need not wait for the device."""
        return self._with_bounds(batch) if type(self).forward is CausalLM.forward else batch

    def _with_bounds(self, batch: Inputs) -> Inputs:
        """Return the batch with its documents' bounds, where those can take the place of an attention mask."""
        is_causal = getattr(getattr(self.model, "config", None), "is_causal", True)
        if not is_causal or self._attention != "sdpa" or self._learns_a_prompt:
            return batch
        bounds = document_bounds(batch, self._labels(batch))
        if bounds is None:
            return batch
        return {**batch, BOUNDS: bounds}

    def weight(self, batch: Inputs) -> Tensor:
        """Return how many tokens are predicted in `batch`."""
        # Flash attention goes by the positions wherever the mask hides nothing.
        if "attention_mask" in batch and is_packed(batch) and "flash" not in self._attention:
            raise InputError(
                "A batch has packed documents and an attention_mask, with which transformers lets them see each "
                "other. Leave the mask out, as runner.hf.Collator does."
            )
        return (self._labels(batch)[:, 1:] != IGNORED).sum()  # nothing predicts the first token

    @staticmethod
    def _labels(batch: Inputs) -> Tensor:
        """Return a label for each token: the batch's own, or else the token itself wherever it is not padding."""
        labels = batch.get("labels", batch["input_ids"])
        if "labels" not in batch and "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        positions = batch.get("position_ids")
        if positions is not None and positions.shape == labels.shape:  # nothing predicts a document's first token
            labels = labels.masked_fill(positions == 0, IGNORED)
        return labels

    @property
    def _attention(self) -> str:
        """The name of the model's attention implementation, such as `sdpa`."""
        config = getattr(self.model, "config", None)
        return str(getattr(config, "_attn_implementation", ""))

    @property
    def _learns_a_prompt(self) -> bool:
        """Whether peft puts tokens of its own before those of the batch."""
        peft_config = getattr(self.model, "active_peft_config", None)
        return getattr(peft_config, "is_prompt_learning", False)


class Seq2Seq(Generating):
    """Text to text with an encoder and a decoder, such as T5.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class = "AutoModelForSeq2SeqLM"
    _peft_task = "SEQ_2_SEQ_LM"

    def forward(self, batch: Inputs) -> Any:
        """Return the mean loss of the target tokens in `batch`."""
        loss = self.model(**batch, use_cache=False).loss
        return self._with_generations(loss, batch)

    def weight(self, batch: Inputs) -> Tensor:
        """Return how many target tokens `batch` has."""
        labels = _required_labels(batch, "target")
        return (labels != IGNORED).sum()


class Classifier(Pretrained):
    """Sequence classification, with its accuracy.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        options: Passed to `from_pretrained`. Give `num_labels` for a new head.
    """

    _auto_class = "AutoModelForSequenceClassification"
    _peft_task = "SEQ_CLS"

    def __init__(
        self,
        model: str | nn.Module,
        lora: Mapping[str, Any] | None = None,
        tokenizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, lora, tokenizer, **options)
        text_config = self.model.config.get_text_config()
        # A decoder classifies at the last token that is not padding, so it needs a token for that.
        if getattr(text_config, "pad_token_id", None) is None:
            end_token = getattr(text_config, "eos_token_id", None)
            if isinstance(end_token, list):
                end_token = end_token[0]
            text_config.pad_token_id = end_token or 0
            self.model.config.pad_token_id = text_config.pad_token_id
        self._padding_token = text_config.pad_token_id

    def _prepare_export(self, model: Any, tokenizer: Any) -> None:
        """Give the model its problem type and its classes' names, and the tokenizer the model's padding token."""
        config = model.config
        config.problem_type = config.problem_type or self.data_notes.problem_type
        classes = self.data_notes.classes
        if classes and len(classes) == config.num_labels:
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: number for number, name in enumerate(classes)}
        if tokenizer and tokenizer.pad_token_id != self._padding_token:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self._padding_token)

    def forward(self, batch: Inputs) -> dict[str, Tensor]:
        """Return the loss of `batch` and, where its labels are classes, the accuracy."""
        labels = _required_labels(batch, "label")
        output = self.model(**self._with_model_padding(batch))
        self.data_notes.problem_type = self.model.config.problem_type
        if labels.is_floating_point():  # regression, or several labels at once
            return {"loss": output.loss}
        is_right = output.logits.argmax(-1) == labels
        return {"loss": output.loss, "accuracy": is_right.float().mean()}

    def predict_batch(self, batch: Inputs) -> dict[str, Any]:
        """Return the class and the scores of each sample of `batch`.

        A regression has a prediction in their place, and several labels at once have only scores.
        """
        logits = self.model(**self._with_model_padding(batch)).logits
        config = self.model.config
        problem_type = config.problem_type or self.data_notes.problem_type
        if config.num_labels == 1 or problem_type == "regression":
            return {"prediction": logits.squeeze(1)}
        if problem_type == "multi_label_classification":
            return {"scores": logits.float().sigmoid()}
        classes = self.data_notes.classes or []
        if len(classes) != config.num_labels:
            classes = list(config.id2label.values())
        return class_predictions(logits, classes)

    def _with_model_padding(self, batch: Inputs) -> Inputs:
        """Return `batch` padded with the model's padding token, which the tokenizer's may differ from."""
        if "input_ids" not in batch or "attention_mask" not in batch or batch["attention_mask"].ndim != 2:
            return batch
        is_padding = batch["attention_mask"] == 0
        return {**batch, "input_ids": batch["input_ids"].masked_fill(is_padding, self._padding_token)}


def _required_labels(batch: Inputs, collator_argument: str) -> Tensor:
    """Return the batch's labels, or raise with the argument of the collator that would make them."""
    if "labels" not in batch:
        raise InputError(f"The batch has no labels. Name their field in data.collate.{collator_argument}.")
    return batch["labels"]
