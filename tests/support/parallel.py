"""Small language models that `train.parallel` can split, and configs that train them."""

import torch

from runner.recipes import gpt
from tests.support import language_models

HERE = __name__
WORDS = 64
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
TASKS = {
    "gpt": {"_target_": f"{HERE}.small_gpt"},
    "llama": {"_target_": f"{language_models.__name__}.causal_lm", "tie_word_embeddings": True},
    "moe": {"_target_": f"{language_models.__name__}.causal_lm", "family": "Qwen3Moe", **MIXTURE},
}


def small_gpt(width=32, context=16):
    return gpt.LanguageModel(gpt.GPT(context, width, layers=2, heads=4, vocabulary=WORDS), sample_bytes=0)


def rows(kind, count, length=11):
    """Rows of a length that no process count divides: whole, padded on either side, or packed chats."""
    if kind == "whole":
        return language_models.token_rows(count, length)
    samples = language_models.padded_rows(count, length, packed=kind == "chats")
    for number, sample in enumerate(samples):
        if kind == "left":
            sample["attention_mask"] = sample["attention_mask"].flip(0)
        if kind == "chats":  # the prompts have no labels, and some rows have none in their first half
            is_prompt = (sample["position_ids"] < 2) | (torch.arange(length) < 6 * (number % 2))
            sample["labels"] = sample["input_ids"].masked_fill(is_prompt, -100)
    return samples


def config(model, data="whole", name="run", task=None, **train):
    """Four steps. A batch has three micro-batches, and an epoch's last has one, so that some processes are idle."""
    return {
        "name": name,
        "task": TASKS[model] | (task or {}),
        "data": {
            "train": {"_target_": f"{HERE}.rows", "kind": data, "count": 8},
            "val": {"_target_": f"{HERE}.rows", "kind": data, "count": 5},
            **{"batch_size": 6, "micro_batch_size": 2},
        },
        "train": {"epochs": 2, "clip_grad_norm": 0.5, "ema_decay": 0.5, "device": "cpu"} | train,
        # A large eps, since Adam would scale a gradient that is only round-off up to a whole step.
        "optimizer": {"lr": 0.01, "eps": 1e-4},
        "log": {"every_steps": 1, "wandb": {"mode": "disabled"}},
    }
