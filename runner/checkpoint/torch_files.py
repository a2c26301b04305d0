"""Files that `torch.save` wrote, read without running any code of theirs."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.runtime.errors import InputError

# How the two formats of torch.save begin.
_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80\x02\x8a\x0a"


def is_torch_file(path: Path) -> bool:
    """Return whether `torch.save` wrote a file. It goes by the first bytes, since people give them any suffix."""
    with path.open("rb") as file:
        return file.read(4) in (_ZIP_START, _PICKLE_START)


def read_torch_file(path: Path) -> Any:
    """Return what a file holds. Its tensors are mapped, and so are read only when they are used."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        refused = match[1] if match else "an object"
        raise InputError(
            f"{path} holds {refused}, and loading that could run any code. If you trust "
            "the file, read it with torch.load(path, weights_only=False), and save only the tensors and numbers again."
        ) from None
    except (RuntimeError, EOFError, OSError) as error:
        cause = str(error).partition(". ")[0]
        raise InputError(f"{path} is not a whole file of torch.save: {cause}. Fetch or save it again.") from None


def weights_within(content: Any, path: Path) -> dict[str, Tensor]:
    """Return the `state_dict` in a file's content.

    Where it has several, such as a model's and its average's, each gets its key as a prefix.
    """
    if not isinstance(content, Mapping):
        content = {}
    content = content.get("state_dict", content)
    weights = {}
    for key, part in content.items():
        if _is_state_dict(part) and "rng" not in str(key):  # generators' states are tensors too
            for name, tensor in part.items():
                weights[f"{key}.{name}"] = tensor
    if not weights:
        weights = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not weights:
        raise InputError(f"{path} has no weights by name. Save a model's state_dict().")
    return weights


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(item, Tensor) for item in value.values())
