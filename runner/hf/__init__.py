"""Hugging Face models from a config alone. They need the `hf` extra."""

from runner.hf.chat import Chat
from runner.hf.collate import Collator
from runner.hf.tasks import CausalLM, Classifier, Seq2Seq

__all__ = ["CausalLM", "Chat", "Classifier", "Collator", "Seq2Seq"]
