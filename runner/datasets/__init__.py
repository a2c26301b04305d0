"""Datasets over files, and mixtures of datasets. Files are prepared once, into a cache, and never held in memory.

A checkpoint holds digests of what its datasets hold, by the names of their classes and attributes. To rename one of
those, or to add an attribute that is not a number, changes the digests, by which a resume knows its data.
"""

from runner.data.mixture import Mixture
from runner.datasets.records import Records
from runner.datasets.text import Text
from runner.datasets.tokens import TokenFile, write_tokens

__all__ = ["Mixture", "Records", "Text", "TokenFile", "write_tokens"]
