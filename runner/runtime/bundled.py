"""Files that ship with Lockstep: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[1]


def folder(name: Literal["configs", "launch", "slurm"]) -> Path:
    """The folder of the bundled configs, accelerate's launch files or the SLURM scripts."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name
