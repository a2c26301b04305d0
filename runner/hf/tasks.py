"""Tasks around `transformers` models: next-token prediction, text to text, and classification."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from runner.hf import adapters, parallel
from runner.hf.attention import BOUNDS, LONGEST_DENSE, document_bounds, masks_spared
from runner.hf.lazy_logits import cross_entropy_of, lazy_logits, next_labels
from runner.hf.packing import is_packed
from runner.hf.pretrained import Generating, Inputs, Pretrained
from runner.hf.routers import router_coefficient, router_loss
from runner.parallel import Mesh, joined, mean_over, piece_of, seed_piece
from runner.runtime.errors import InputError
from runner.tasks.outputs import read_output
from runner.tasks.ready_made import class_predictions
from runner.tasks.task import IGNORED


class CausalLM(Generating):
    """Next-token prediction. Without `labels` in the batch, every token that is not padding is predicted.

    Args:
        model: A name on the Hub, a folder or a model. It may be a saved adapter, which is then trained on.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class = "AutoModelForCausalLM"
    _peft_task = "CAUSAL_LM"
    _context: DeviceMesh | None = None  # the processes that each have a piece of the rows
    _beside_loss: dict[str, Tensor] | None = None  # what is to be logged of the call that is under way

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and add the router's loss to what is logged. So `forward` always returns a plain loss."""
        if self._context is None and router_coefficient(self._base_model) is None:
            return super().__call__(*args, **kwargs)
        try:
            output = super().__call__(*args, **kwargs)
            beside_loss = self._beside_loss
        finally:
            self._beside_loss = None
        if self._context is not None and beside_loss is None:
            raise InputError(
                f"train.parallel.context splits the rows in CausalLM's forward, which that of {type(self).__name__} "
                "does not call. Call super().forward(batch), or set the context to 1."
            )
        return read_output(output) | beside_loss if beside_loss else output

    def forward(self, batch: Inputs) -> Any:
        """Return the mean loss of the tokens that are predicted in `batch`."""
        labels = self._labels(batch)
        if self._context is not None:
            return self._loss_in_pieces(batch, next_labels(labels), self._context)
        if router_coefficient(self._base_model) is None or self._learns_a_prompt:
            return self._run(self.model, batch, labels=labels).loss
        output = self._run(self.model, batch)
        targets = next_labels(labels)
        is_predicted = targets != IGNORED
        loss = cross_entropy_of(output.logits, targets, is_predicted.sum())
        return self._with_router_loss(loss, output.router_logits, batch, is_predicted)

    def _run(self, model: Any, batch: Inputs, **arguments: Any) -> Any:
        """Return a model's output for `batch`, with lazy logits. Under context parallelism it is for a piece."""
        is_long = batch["input_ids"].shape[-1] > LONGEST_DENSE
        if BOUNDS not in batch and (self._context is not None or is_long):
            batch = self._with_bounds(batch)
        base_model = adapters.without_wrapper(model)
        with lazy_logits(base_model), masks_spared(base_model, batch, self._context) as inputs:
            inputs.pop("labels", None)
            return model(**inputs, **arguments, use_cache=False)

    def _loss_in_pieces(self, batch: Inputs, targets: Tensor, context: DeviceMesh) -> Tensor:
        """Return the loss of the whole `batch`, of whose rows this process runs a piece."""
        self._beside_loss = {}
        seed_piece(context, targets.device)
        output = self._run(self.model, batch)
        is_predicted = targets != IGNORED
        labels_per_piece = is_predicted.sum() / context.size()
        loss = cross_entropy_of(output.logits, piece_of(targets, context, IGNORED), labels_per_piece)
        loss = mean_over(loss, context)
        if router_coefficient(self._base_model) is None:
            return loss
        rows, length = targets.shape
        pieces = [logits.view(rows, -1, logits.shape[-1]) for logits in output.router_logits]
        whole = [joined(logits, context)[:, :length] for logits in pieces]
        return self._with_router_loss(loss, whole, batch, is_predicted)

    def _with_router_loss(self, loss: Tensor, router_logits: Any, batch: Inputs, weights: Tensor) -> Tensor:
        """Note the router's loss, for tokens that count by these `weights`. In training, add it to `loss`."""
        coefficient = router_coefficient(self._base_model)
        if coefficient is None:
            return loss
        balance = router_loss(self._base_model, router_logits, batch, weights)
        self._beside_loss = {"router_loss": balance.detach()}
        return loss + coefficient * balance if self.training else loss

    def parallelize(self, mesh: Mesh) -> None:
        """Split the model over the `mesh` of `train.parallel`, by transformers' own plans for it."""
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
        return adapters.without_wrapper(self.model)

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
        model: A name on the Hub, a folder or a model. It may be a saved adapter, which is then trained on.
        lora: The arguments of peft's `LoraConfig`, to train adapters in place of the weights.
        tokenizer: The name or folder of the one to export. Default: the data's, else the model's.
        generate: How to generate text in validation: `max_new_tokens`, `metrics`, `samples` and `prompts`.
        options: Passed to `from_pretrained`.
    """

    _auto_class = "AutoModelForSeq2SeqLM"
    _peft_task = "SEQ_2_SEQ_LM"

    def forward(self, batch: Inputs) -> Any:
        """Return the mean loss of the target tokens in `batch`."""
        return self.model(**batch, use_cache=False).loss

    def weight(self, batch: Inputs) -> Tensor:
        """Return how many target tokens `batch` has."""
        labels = _required_labels(batch, "target")
        return (labels != IGNORED).sum()


class Classifier(Pretrained):
    """Sequence classification, with its accuracy.

    Args:
        model: A name on the Hub, a folder or a model. It may be a saved adapter, which is then trained on.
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
