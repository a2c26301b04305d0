"""A checkpoint's manifest, which lists its files and vouches for them. It needs no torch, so `status` can read it."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

FORMAT_VERSION = 1
MANIFEST, VALUES = "manifest.json", "values.json"
_SHARD_NAME = re.compile(r"tensors-[0-9]{5,}\.safetensors")


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


def write(folder: Path, step: int, files: Iterable[Path]) -> None:
    """Write and sync the manifest of these files."""
    described = {path.name: _describe(path) for path in files}
    manifest = {"format_version": FORMAT_VERSION, "step": step, "files": described}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in (folder / MANIFEST, folder):
        sync(path)


def verify(folder: Path, checksums: bool = True) -> None:
    """Raise `Damaged` unless every file is as it was written. Without `checksums`, only the sizes are compared."""
    for name, expected in listed_files(folder).items():
        try:
            if (folder / name).stat().st_size != expected["bytes"] or (
                checksums and _describe(folder / name) != expected
            ):
                raise Damaged(f"{name} does not match its size and checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except (KeyError, TypeError):
            raise Damaged(f"{MANIFEST} does not describe {name}") from None


def fault(folder: Path, checksums: bool = True) -> str | None:
    """Why a checkpoint cannot be used, if it cannot."""
    try:
        verify(folder, checksums)
    except Damaged as error:
        return f"is damaged: {error}" if folder.exists() else "was not kept"
    return None


def is_format_file(name: str) -> bool:
    """Whether a checkpoint may have a file of this name."""
    return name in (MANIFEST, VALUES) or bool(_SHARD_NAME.fullmatch(name))


def ranking(folder: Path) -> list[tuple[float, int, int]]:
    """The value, step and epoch of the evaluations up to a checkpoint, best first."""
    state = json.loads((folder / VALUES).read_bytes())["state/validation"]
    return [tuple(entry["value"]) for entry in state["ranking"]]


def fingerprint(folder: Path) -> str | None:
    """That of a checkpoint's weights, unless it has none or cannot be read."""
    try:
        return str(json.loads((folder / VALUES).read_bytes())["about"]["fingerprint"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def listed_files(folder: Path) -> dict[str, Any]:
    """The manifest's files. It may name only those that the format has, so no load leaves the folder."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, files = manifest["format_version"], dict(manifest["files"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
        )
    present = {path.name for path in folder.iterdir() if _SHARD_NAME.fullmatch(path.name)} | {VALUES}
    foreign = [name for name in files if name != VALUES and not _SHARD_NAME.fullmatch(str(name))]
    if version != FORMAT_VERSION or foreign or not present <= files.keys():
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    return files


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}
