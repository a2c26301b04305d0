"""Files that ship with Lockstep. They are inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[1]


def folder(name: Literal["configs", "launch", "slurm"]) -> Path:
    """Return the folder of the bundled configs, of accelerate's launch files, or of the SLURM scripts."""
    in_wheel = PACKAGE / name
    if in_wheel.is_dir():
        return in_wheel
    return PACKAGE.parent / name
