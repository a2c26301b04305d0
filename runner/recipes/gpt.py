"""A small byte-level GPT, and the text that it reads by default."""

import math
import sysconfig
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.datasets import Text
from runner.runtime import console
from runner.runtime.planned_device import device_kind
from runner.tasks.losses import linear_cross_entropy
from runner.tasks.task import Task
from runner.trainer.run import Run

_BYTE_VALUES = 256
_INIT_STD = 0.02


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if device_kind(query) != "cpu" or not torch.is_autocast_enabled("cpu"):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    with torch.autocast("cpu", enabled=False):  # the CPU kernel's backward pass takes four times as long in bf16
        return functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), is_causal=True)


class Block(nn.Module):
    """One layer of the GPT: causal self-attention, and then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self._attention(self.attention_norm(x)))
        return x + self.dropout(self._mlp(self.mlp_norm(x)))  # type: ignore[no-any-return]

    def _attention(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each is (sample, head, position, head's width)
        attended = _causal_attention(query, key, value)
        return self.attention_out(attended.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]

    def _mlp(self, x: Tensor) -> Tensor:
        return self.mlp_out(functional.gelu(self.mlp_in(x)))  # type: ignore[no-any-return]


class GPT(nn.Module):
    """GPT-2's layout: learned positions, norms before each sublayer, and an output layer tied to the embedding."""

    def __init__(
        self, context: int, width: int, layers: int, heads: int, dropout: float = 0.0, vocabulary: int = _BYTE_VALUES
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

        for name, parameter in self.named_parameters():
            if parameter.ndim != 2:
                continue
            std = _INIT_STD
            if "_out." in name:  # every sublayer adds to the residual stream, so their outputs start smaller
                std /= math.sqrt(2 * layers)
            nn.init.normal_(parameter, std=std)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the logits or, given `targets`, their mean cross-entropy, which never holds the whole logits."""
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        hidden = self.norm(self.blocks(x))
        if targets is None:
            return self.head(hidden)  # type: ignore[no-any-return]
        return linear_cross_entropy(hidden, self.head, targets)

    def sample(self, tokens: Tensor, count: int, temperature: float = 0.8) -> Tensor:
        """Return `tokens` followed by `count` bytes that are drawn from the model, always with the same seed."""
        generator = torch.Generator(tokens.device).manual_seed(0)
        for _ in range(count):
            window = tokens[None, -self.context :]
            logits = self(window)[0, -1, :_BYTE_VALUES].float()
            probabilities = (logits / temperature).softmax(-1)
            next_token = torch.multinomial(probabilities, 1, generator=generator)
            tokens = torch.cat([tokens, next_token])
        return tokens


class LanguageModel(Task):
    """The task of predicting each next token. With bytes for tokens, the loss is in nats per byte."""

    def __init__(self, model: GPT, prompt: str = "def ", sample_bytes: int = 200) -> None:
        super().__init__()
        self.model: GPT = model
        self._prompt = prompt or "\n"
        self._sample_bytes = sample_bytes

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        tokens = batch["input_ids"]
        return self.model(tokens[:, :-1], tokens[:, 1:])  # type: ignore[no-any-return]

    def weight(self, batch: dict[str, Tensor]) -> int:
        """Return how many tokens are predicted in `batch`."""
        return batch["input_ids"][:, 1:].numel()

    def after_run(self, run: Run) -> None:
        """Print and log how the trained model continues the prompt."""
        if run.status != "finished" or not self._sample_bytes:
            return
        prompt = torch.tensor(list(self._prompt.encode()), device=run.device)
        tokens = run.infer(lambda start: self.model.sample(start, self._sample_bytes), prompt)
        text = bytes(tokens.tolist()).decode(errors="replace")
        text = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
        console.say(f"A sample:\n{text}")
        run.log_text("sample", text)


def corpus(split: Literal["train", "val"], context: int, path: str | None = None) -> Text:
    """Return a text file or a folder of them as a dataset. Default: the top-level modules of the standard library."""
    if path is None:
        return Text(sysconfig.get_path("stdlib"), context + 1, split, pattern="*.py")
    return Text(path, context + 1, split)
