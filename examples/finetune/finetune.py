"""Text for the fine-tuning examples that every machine has: Python's own documentation, by the Python contributors."""

import ast
import pydoc_data.topics
import random
import sysconfig
from pathlib import Path

from runner.datasets import Text

PACKAGES = ["asyncio", "email", "logging", "unittest"]


def language_reference(split: str, tokenizer: str, length: int) -> Text:
    """For your own files, name `runner.datasets.Text` in the config, with a `path`."""
    return Text(pydoc_data.topics.__file__, length, split, tokenizer, holdout=0.03)


def docstrings(split: str) -> list[dict[str, str]]:
    """Docstrings, each with the package that it is from."""
    samples = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    samples[text] = {"text": text, "package": package}
    shuffled = random.Random(0).sample(list(samples.values()), len(samples))
    return shuffled[:200] if split == "val" else shuffled[200:]
