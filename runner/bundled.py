"""Files that ship with Lockstep: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["configs", "launch", "slurm"]) -> Path:
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
