"""Datasets over files, and mixtures of datasets. Files are prepared once, into a cache, and never held in memory."""

from runner.data.mixture import Mixture
from runner.datasets.records import JsonLines, Records
from runner.datasets.text import Text
from runner.datasets.tokens import TokenFile, write_tokens

__all__ = ["JsonLines", "Mixture", "Records", "Text", "TokenFile", "write_tokens"]
