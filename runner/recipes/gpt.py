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


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if device_kind(q) != "cpu" or not torch.is_autocast_enabled("cpu"):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    with torch.autocast("cpu", enabled=False):  # the CPU kernel's backward pass takes four times as long in bf16
        return functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)


class Block(nn.Module):
    """Causal self-attention, and then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.dropout(self.attention_out(_attend(q, k, v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x)))))  # type: ignore[no-any-return]


class GPT(nn.Module):
    """GPT-2's layout: learned positions, norms before each sublayer, and an output layer tied to the embedding."""

    def __init__(
        self, context: int, width: int, layers: int, heads: int, dropout: float = 0.0, vocabulary: int = 256
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:  # every sublayer adds to the residual stream, so their outputs start smaller
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers) if "_out." in name else 0.02)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits or, given `targets`, their mean cross-entropy, for which the whole logits are never held."""
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        hidden = self.norm(self.blocks(x))
        return self.head(hidden) if targets is None else linear_cross_entropy(hidden, self.head, targets)

    def sample(self, tokens: Tensor, count: int, temperature: float = 0.8) -> Tensor:
        generator = torch.Generator(tokens.device).manual_seed(0)
        for _ in range(count):
            logits = self(tokens[None, -self.context :])[0, -1, :256].float()
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)])
        return tokens


class LanguageModel(Task):
    """Predicts each next token. With bytes for tokens, the loss is in nats per byte."""

    def __init__(self, model: GPT, prompt: str = "def ", sample_bytes: int = 200) -> None:
        super().__init__()
        self.model: GPT = model
        self._prompt, self._sample_bytes = prompt or "\n", sample_bytes

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        tokens = batch["input_ids"]
        if type(self.model).forward is GPT.forward:
            return self.model(tokens[:, :-1], tokens[:, 1:])  # type: ignore[no-any-return]
        return functional.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def weight(self, batch: dict[str, Tensor]) -> int:
        return batch["input_ids"][:, 1:].numel()

    def after_run(self, run: Run) -> None:
        if run.status == "finished" and self._sample_bytes:
            prompt = torch.tensor(list(self._prompt.encode()), device=run.device)
            tokens = run.infer(lambda start: self.model.sample(start, self._sample_bytes), prompt)
            text = bytes(tokens.tolist()).decode(errors="replace")
            text = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
            console.say(f"A sample:\n{text}")
            run.log_text("sample", text)


def corpus(split: Literal["train", "val"], context: int, path: str | None = None) -> Text:
    """A text file or a folder of them; by default, the top-level modules of this Python's standard library."""
    if path is None:
        return Text(sysconfig.get_path("stdlib"), context + 1, split, pattern="*.py")
    return Text(path, context + 1, split)
