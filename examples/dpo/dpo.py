"""Direct preference optimization. With its adapters off, the model is its own reference."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import runner

Batch = dict[str, Tensor]


class Dpo(runner.hf.CausalLM):
    def __init__(self, model: str, lora: dict[str, Any], beta: float = 0.1) -> None:
        super().__init__(model, lora)
        self.beta = beta

    def forward(self, batch: dict[str, Batch]) -> dict[str, Tensor]:
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.log_odds(batch)
        margin = self.beta * (self.log_odds(batch) - reference)
        return {"loss": -functional.logsigmoid(margin).mean(), "accuracy": (margin > 0).float().mean()}

    def weight(self, batch: dict[str, Batch]) -> int:
        return len(batch["chosen"]["labels"])

    def log_odds(self, batch: dict[str, Batch]) -> Tensor:
        return self.log_likelihood(batch["chosen"]) - self.log_likelihood(batch["rejected"])

    def log_likelihood(self, batch: Batch) -> Tensor:
        logits = self.model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits
        return -functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)


class Pairs:
    """Collates each answer after its prompt, which has no labels."""

    def __init__(self, tokenizer: str) -> None:
        self.collators = {
            side: runner.hf.Collator(tokenizer, "prompt", target=side, join=True, drop=["chosen", "rejected"])
            for side in ("chosen", "rejected")
        }

    def __call__(self, samples: list[dict[str, str]]) -> dict[str, Batch]:
        return {side: collate(samples) for side, collate in self.collators.items()}


def preferences(split: str) -> list[dict[str, str]]:
    records = list(runner.datasets.Records("examples/dpo/preferences.csv"))
    return records[:24] if split == "val" else records[24:]
