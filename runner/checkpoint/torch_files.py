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

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02\x8a\x0a"  # how the two formats begin


def is_torch_file(path: Path) -> bool:
    """By its first bytes, since people give them any suffix."""
    with path.open("rb") as file:
        return file.read(4) in (_ZIP, _PICKLE)


def read_torch_file(path: Path) -> Any:
    """Its tensors are mapped, and so read only when they are used."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds {needed[1] if needed else 'an object'}, and loading that could run any code. If you trust "
            "the file, read it with torch.load(path, weights_only=False), and save only the tensors and numbers again."
        ) from None
    except (RuntimeError, EOFError, OSError) as error:
        cause = str(error).partition(". ")[0]
        raise InputError(f"{path} is not a whole file of torch.save: {cause}. Fetch or save it again.") from None


def weights_within(content: Any, path: Path) -> dict[str, Tensor]:
    """A file's `state_dict`. Where it has several, as a model's and its average's, each gets its key as a prefix."""
    content = content.get("state_dict", content) if isinstance(content, Mapping) else {}
    nested = {
        f"{key}.{name}": tensor
        for key, part in content.items()
        if isinstance(part, Mapping)
        and all(isinstance(each, Tensor) for each in part.values())
        and "rng" not in str(key)
        for name, tensor in part.items()
    }
    if not (weights := nested or {str(name): each for name, each in content.items() if isinstance(each, Tensor)}):
        raise InputError(f"{path} has no weights by name. Save a model's state_dict().")
    return weights
