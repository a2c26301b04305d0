"""A small byte-level GPT, and the text that it reads by default."""

import math
import sysconfig
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from runner import parallel
from runner.datasets import Text
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.planned_device import device_kind
from runner.tasks.losses import linear_cross_entropy
from runner.tasks.task import IGNORED, Task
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
        self.head_width = width // heads
        self.context_mesh: DeviceMesh | None = None  # the processes that each have a piece of the sequences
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
        qkv = self.qkv(x).unflatten(-1, (3, -1, self.head_width))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each is (sample, head, position, head's width)
        if self.context_mesh is None:
            attended = _causal_attention(query, key, value)
        else:
            attended = parallel.attend(_causal_attention, query, key, value, self.context_mesh)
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
        self.context_mesh: DeviceMesh | None = None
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
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        if self.context_mesh is not None:
            return self._forward_piece(tokens, positions, targets, self.context_mesh)
        hidden = self._hidden(tokens, positions)
        if targets is None:
            return self.head(hidden)  # type: ignore[no-any-return]
        return linear_cross_entropy(hidden, self.head, targets)

    def _hidden(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.norm(self.blocks(self.tokens(tokens) + self.positions(positions)))  # type: ignore[no-any-return]

    def _forward_piece(self, tokens: Tensor, positions: Tensor, targets: Tensor | None, mesh: DeviceMesh) -> Tensor:
        """Return what `forward` does, while this process works on only its piece of each sequence."""
        parallel.seed_piece(mesh, tokens.device)
        hidden = self._hidden(parallel.piece_of(tokens, mesh), parallel.piece_of(positions, mesh))
        if targets is None:
            return self.head(parallel.joined(hidden, mesh)[:, : len(positions)])  # type: ignore[no-any-return]
        labels_per_piece = (targets != IGNORED).sum() / mesh.size()
        loss = linear_cross_entropy(hidden, self.head, parallel.piece_of(targets, mesh, IGNORED), labels_per_piece)
        return parallel.mean_over(loss, mesh)

    def parallelize(self, mesh: parallel.Mesh) -> None:
        """Split the heads, the MLPs and the vocabulary over `mesh["tensor"]`, and sequences over `mesh["context"]`."""
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        if mesh["expert"].size() > 1:
            raise InputError("The bundled GPT has no experts. Set train.parallel.expert to 1.")
        mesh.check_divides("tensor", blocks[0].heads, "attention heads")
        mesh.check_divides("context", blocks[0].heads // mesh["tensor"].size(), "attention heads on each process")
        if mesh["tensor"].size() > 1:
            plan = {"attention_out": RowwiseParallel(), "mlp_in": ColwiseParallel(), "mlp_out": RowwiseParallel()}
            for block in blocks:
                parallel.split_fused_linear(block.qkv, 3, mesh["tensor"])
                parallelize_module(block, mesh["tensor"], plan)
            parallel.split_vocabulary(self.tokens, self.head, mesh["tensor"])
        if mesh["context"].size() > 1:
            self.context_mesh = mesh["context"]
            for block in blocks:
                block.context_mesh = mesh["context"]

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

    def parallelize(self, mesh: parallel.Mesh) -> None:
        self.model.parallelize(mesh)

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
