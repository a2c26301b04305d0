"""Datasets over files. Each is prepared once, into a cache, and then read without being held in memory."""

from runner.datasets.json_lines import JsonLines
from runner.datasets.text import Text
from runner.datasets.tokens import TokenFile, write_tokens

__all__ = ["JsonLines", "Text", "TokenFile", "write_tokens"]
