"""What all tasks around `transformers` models share: loading, LoRA, generating text, and the export."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.values import matches
from runner.datasets.text import DocumentMarks
from runner.hf import adapters, generation
from runner.hf.conversations import Conversation
from runner.hf.generation import Generation, Question
from runner.hf.packing import is_packed
from runner.hf.templates import Template
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained
from runner.tasks.outputs import read_output
from runner.tasks.task import Task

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


def load_model(auto_class: str, name: str, options: Mapping[str, Any]) -> Any:
    """Load a model with one of transformers' auto classes. A saved adapter comes on its base, ready to train on."""
    defaults = {
        # Else transformers keeps the type that the weights were stored in, and bf16 weights lose small updates.
        "dtype": torch.float32,
        # Else on a GPU it replaces layers with kernels from the Hub, which a node with no network cannot fetch.
        "use_kernels": False,
    }
    base_name = adapters.base_of_saved(name)
    model = pretrained(auto_class, base_name or name, **(defaults | dict(options)))
    return adapters.loaded(model, name) if base_name else model


def tokenizer_beside(model: str) -> Any:
    """Load the tokenizer that comes with the model of this name, or return None if it has none."""
    try:
        tokenizer = pretrained("AutoTokenizer", adapters.tokenizer_of(model))
    except (InputError, ValueError):
        return None
    # With no files to read, some classes make a tokenizer of their special tokens.
    return tokenizer if tokenizer.vocab_size > len(tokenizer.all_special_ids) else None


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

        self.model: Any = load_model(self._auto_class, model, options) if isinstance(model, str) else model
        self._has_new_adapters = lora is not None and not adapters.has_adapters(self.model)
        if lora is not None:
            self.model = adapters.with_lora(self.model, {"task_type": self._peft_task, **lora})
        self._taken_from_base = adapters.taken_from_base(self.model) if self._has_new_adapters else {}
        if adapters.has_adapters(self.model):
            self._leave_frozen_out()
        self.train()  # pretrained models arrive in eval mode

    def _leave_frozen_out(self) -> None:
        """Keep out of checkpoints what is loaded again anyway, unless a subclass has set `save_frozen`."""
        classes = type(self).__mro__
        if not any("save_frozen" in vars(kind) for kind in classes[: classes.index(Task)]):
            self.save_frozen = False

    def check_init_from(self, skip: Sequence[str]) -> None:
        """Raise if the task cannot start from other weights, of which the patterns in `skip` stay as it built them."""
        if not self._has_new_adapters or not (self._taken_from_base or self.model.active_peft_config.use_dora):
            return
        if any(matches(name, pattern) for name, _ in self.named_parameters() if "lora_" in name for pattern in skip):
            raise InputError(
                "These adapters are computed from task.model as it is built, and train.init_from loads other weights. "
                "Export those, and name them as task.model."
            )

    def export(self, folder: Path, adapter: bool = False, dtype: torch.dtype | None = None) -> None:
        """Write the model and its tokenizer to `folder`, for `from_pretrained`, with weights of `dtype`.

        LoRA is merged into the weights. With `adapter`, it is written alone.
        """
        model = self.model
        if adapter and not adapters.has_adapters(model):
            raise InputError("This run has no adapter, since it trained without task.lora. Leave out --adapter.")
        folder.mkdir(parents=True, exist_ok=True)
        if adapters.has_adapters(model) and not adapter:
            model = adapters.merged(model, folder)
        tokenizer = self._load_tokenizer()
        self._prepare_export(model, tokenizer)
        if dtype is not None:
            model = model.to(dtype)
        if adapter:
            adapters.save(model, folder, self._taken_from_base)
        else:
            model.save_pretrained(folder)
        if tokenizer:
            tokenizer.save_pretrained(folder)
        else:
            console.warn("The task names no tokenizer, so the export has none. Set task.tokenizer.")

    def _load_tokenizer(self) -> Any:
        """Load the tokenizer that the task names, else the data's, else the model's. Return None if there is none."""
        tokenizer = None
        if name := self._tokenizer_name or self.data_notes.tokenizer:
            tokenizer = pretrained("AutoTokenizer", name)
        elif self._name:
            tokenizer = tokenizer_beside(self._name)
        if tokenizer:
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

    def add_generation_metrics(self) -> None:
        """Put the metrics of generated text among the task's `metrics`, beside any that a subclass has set."""
        if not self.generation or not self.generation.metrics:
            return
        metrics = getattr(self, "metrics", {})
        if isinstance(metrics, nn.ModuleDict):
            metrics.update(self.generation.metrics)
        else:
            self.metrics = {**metrics, **self.generation.metrics}

    def required_tokenizer(self) -> Any:
        """Return the tokenizer that turns what the model generates into text."""
        tokenizer = self._load_tokenizer()
        if not tokenizer:
            raise InputError("Generating text needs a tokenizer, and the task names none. Set task.tokenizer.")
        return tokenizer

    @functools.cached_property
    def _text_tokenizer(self) -> Any:
        return self.required_tokenizer()

    @functools.cached_property
    def _end_tokens(self) -> list[int]:
        """The tokens at which generation stops, in validation and in the export."""
        turn_ends = Template(self._text_tokenizer, None).ends if self.data_notes.is_chat else set()
        return generation.end_tokens(self.model, self._text_tokenizer, turn_ends)

    def _prepare_export(self, model: Any, tokenizer: Any) -> None:
        """Give the model the tokens that begin and end its texts, and the settings with which it has generated."""
        if tokenizer:
            generation.use_tokens(model, tokenizer, self._end_tokens)
        if self.generation:
            self.generation.make_default(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`. In validation, add the arguments of the metrics that score generated text.

        That is not done in `forward`, so that a subclass with its own keeps it.
        """
        output = super().__call__(*args, **kwargs)
        if self.training or not self.generation or not self.generation.wants_questions:
            return output
        batch = self._with_prompts(args[0] if args else kwargs["batch"])
        is_encoder = self.model.config.is_encoder_decoder
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise InputError("task.generate finds its prompts in a batch's input_ids, which this lacks. Remove it.")
        questions = generation.questions_for_an_encoder(batch) if is_encoder else self._questions_in(batch)
        self.generation.remember(questions)
        if not self.generation.metrics:
            return output

        if "labels" not in batch:
            raise InputError(
                "task.generate.metrics need prompts with answers, and the data is plain text. Use runner.hf.Chat or "
                "a Collator with a target, or remove the metrics."
            )
        references = [generation.text_of(self._text_tokenizer, question.answer) for question in questions]
        generated = self._texts(self._generate(questions))
        return read_output(output) | self.generation.metric_arguments(generated, references, self.model.device)

    def _with_prompts(self, batch: Any) -> Any:
        """Return the part of a micro-batch that has the prompts, and any answers to compare with."""
        return batch

    def _questions_in(self, batch: Inputs) -> list[Question]:
        return generation.questions_for_a_decoder(batch)

    def _generate(self, questions: list[Question], is_shown: bool = False) -> list[list[int]]:
        """Return the tokens that the model generates for each question. Collective if the weights are sharded."""
        generator = self.generation or Generation()
        # A process with nothing to ask still joins the others' gathers.
        asked = questions or [Question(prompt=[0], answer=[0])]
        answers = generator.answers(self.model, asked, self._end_tokens, is_shown, synced_gpus=self.is_sharded)
        return answers[: len(questions)]

    def _texts(self, answers: list[list[int]]) -> list[str]:
        return [generation.text_of(self._text_tokenizer, answer) for answer in answers]

    def predict_batch(self, batch: Inputs) -> dict[str, list[str]]:
        """Return the text that the model generates for each row of `batch`. An answer in a row is left out first."""
        batch = self._with_prompts(batch)
        if is_packed(batch):
            raise InputError("A packed sample has several prompts, and would get one row. Predict without packing.")
        questions = [Question(prompt, answer=[]) for prompt in generation.unpadded_rows(batch)]
        if "labels" in batch and not self.model.config.is_encoder_decoder:
            for row in range(len(questions)):
                row_alone = {name: column[row : row + 1] for name, column in batch.items()}
                in_row = generation.questions_for_a_decoder(row_alone)
                if in_row and len(in_row[0].prompt) > 1:  # else all of the row has labels, as plain text does
                    questions[row] = Question(in_row[0].prompt, answer=[])
        return {"generated": self._texts(self._generate(questions))}

    def show_samples(self, run: Any) -> None:
        """Log the model's answers to some prompts, as the text `samples` of the `run`. It follows each validation."""
        if not self.generation:
            return
        tokenizer = self._text_tokenizer
        questions = [Question(self._encode_prompt(text), answer=[]) for text in self.generation.prompts]
        questions += self.generation.shown
        answers = run.infer(functools.partial(self._generate, is_shown=True), questions)

        samples = []
        for question, answer in zip(questions, answers, strict=True):
            ending = "" if set(answer[-1:]) & set(self.generation.stops(self._end_tokens)) else " [...]"
            generated = generation.text_of(tokenizer, answer)
            lines = [f"Prompt: {tokenizer.decode(question.prompt)}", f"Generated: {generated}{ending}"]
            if question.answer:
                lines.append(f"Reference: {generation.text_of(tokenizer, question.answer)}")
            samples.append("\n".join(lines))
        if samples:
            run.log_text("samples", "\n\n".join(samples))

    def _encode_prompt(self, text: str) -> list[int]:
        """Return a prompt's tokens. If the data is conversations, it is a user's message under the chat template."""
        tokenizer = self._text_tokenizer
        if self.data_notes.is_chat:
            conversation = Conversation([{"role": "user", "content": text}], trained=[], variables={})
            return Template(tokenizer, None).encode_prompt(conversation)
        if self.model.config.is_encoder_decoder:
            return list(tokenizer(text)["input_ids"])
        return DocumentMarks.of(tokenizer).begun(tokenizer(text, add_special_tokens=False)["input_ids"])
