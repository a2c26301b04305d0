"""Tasks around `transformers` models, with LoRA through `peft`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.targets import check_arguments
from runner.hf.hub import library, pretrained
from runner.hf.lazy_logits import lazy_logits
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.tasks.task import IGNORED, Task

Inputs = Mapping[str, Tensor]


class _Pretrained(Task):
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
        self._tokenizer = tokenizer or (model if isinstance(model, str) else None)
        # Else transformers keeps the type that the weights were stored in, and bf16 weights lose small updates.
        options = {"dtype": torch.float32, **options}
        self.model: Any = pretrained(self._auto_class, model, **options) if isinstance(model, str) else model
        if lora is not None:
            peft = library("peft")
            for _, message in check_arguments(peft.LoraConfig, lora, ("task", "lora")):
                raise InputError(f"task.lora: {message}")
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(**{"task_type": self._peft_task, **lora}))
        self.save_frozen = not hasattr(self.model, "merge_and_unload")
        self.train()  # pretrained models arrive in eval mode

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer to `folder`, for `from_pretrained`. LoRA is merged into the weights."""
        (self.model if self.save_frozen else self.model.merge_and_unload()).save_pretrained(folder)
        if self._tokenizer:
            pretrained("AutoTokenizer", self._tokenizer).save_pretrained(folder)
        else:
            console.warn("The task names no tokenizer, so the export has none. Set task.tokenizer.")


class CausalLM(_Pretrained):
    """Next-token prediction. Without `labels` in the batch, every token that is not padding is predicted.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the model's.
        options: Passed to `from_pretrained`.
    """

    _auto_class, _peft_task = "AutoModelForCausalLM", "CAUSAL_LM"

    def forward(self, batch: Inputs) -> Any:
        """The mean loss of the tokens that are predicted in `batch`."""
        is_peft = hasattr(self.model, "get_base_model")
        with lazy_logits(self.model.get_base_model() if is_peft else self.model):
            return self.model(**{**batch, "labels": self._labels(batch)}, use_cache=False).loss

    def weight(self, batch: Inputs) -> Tensor:
        """How many tokens are predicted in `batch`."""
        return (self._labels(batch)[:, 1:] != IGNORED).sum()  # nothing predicts the first token

    @staticmethod
    def _labels(batch: Inputs) -> Tensor:
        if "labels" in batch or "attention_mask" not in batch:
            return batch.get("labels", batch["input_ids"])
        return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)


class Seq2Seq(_Pretrained):
    """Text to text with an encoder and a decoder, such as T5.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the model's.
        options: Passed to `from_pretrained`.
    """

    _auto_class, _peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"

    def forward(self, batch: Inputs) -> Any:
        """The mean loss of the target tokens in `batch`."""
        return self.model(**batch, use_cache=False).loss

    def weight(self, batch: Inputs) -> Tensor:
        """How many target tokens `batch` has."""
        return (_labels(batch, "target") != IGNORED).sum()


class Classifier(_Pretrained):
    """Sequence classification, with its accuracy.

    Args:
        model: A name on the Hub, a folder or a model.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the model's.
        options: Passed to `from_pretrained`. Give `num_labels` for a new head.
    """

    _auto_class, _peft_task = "AutoModelForSequenceClassification", "SEQ_CLS"

    def forward(self, batch: Inputs) -> dict[str, Tensor]:
        """The loss of `batch` and, where its labels are classes, the accuracy."""
        labels, output = _labels(batch, "label"), self.model(**batch)
        if labels.is_floating_point():  # regression, or several labels at once
            return {"loss": output.loss}
        return {"loss": output.loss, "accuracy": (output.logits.argmax(-1) == labels).float().mean()}


def _labels(batch: Inputs, argument: str) -> Tensor:
    if "labels" not in batch:
        raise InputError(f"The batch has no labels. Name their field in data.collate.{argument}.")
    return batch["labels"]
