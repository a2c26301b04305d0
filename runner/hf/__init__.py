"""Hugging Face models from a config alone. They need the `hf` extra."""

from runner.hf.chat import Chat, Pairs
from runner.hf.collate import Collator
from runner.hf.post_training import DPO, GRPO, Distill
from runner.hf.tasks import CausalLM, Classifier, Seq2Seq

__all__ = ["DPO", "GRPO", "CausalLM", "Chat", "Classifier", "Collator", "Distill", "Pairs", "Seq2Seq"]
