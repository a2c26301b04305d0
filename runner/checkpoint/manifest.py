"""A checkpoint's manifest, which lists its files and vouches for them. It needs no torch, so `status` can read it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from runner.checkpoint.migrate import read_values
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
VALUES = "values.json"
INDEX = "shards.json"
_FILE_NAME = re.compile(r"(tensors|rank-[0-9]{5,})-[0-9]{5,}\.safetensors|values\.json|shards\.json")

Files = dict[str, dict[str, Any]]  # each file's checksum and size, by its name
Verify = Callable[[Path], None]  # raises `Damaged` unless a checkpoint is whole


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says what is wrong with it."""


def shard_file(rank: int, number: int) -> str:
    """Return the name of one of the files with a rank's shards."""
    return f"rank-{rank:05d}-{number:05d}.safetensors"


def is_format_file(name: str) -> bool:
    """Return whether a checkpoint may have a file of this name."""
    return name == MANIFEST or bool(_FILE_NAME.fullmatch(name))


# Writing


def describe(paths: Iterable[Path]) -> Files:
    """Return the checksum and the size of each file, as a manifest has them."""
    described = {}
    for path in paths:
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            described[path.name] = {"sha256": checksum, "bytes": file.tell()}
    return described


def write(folder: Path, step: int, files: Files) -> None:
    """Write and sync the manifest of these files."""
    manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    sync(folder / MANIFEST)
    sync(folder)


# Reading


def listed_files(folder: Path) -> Files:
    """Return the files of the checkpoint in `folder`, but for its manifest."""
    try:
        files = parse((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    present = {path.name for path in folder.iterdir() if _FILE_NAME.fullmatch(path.name)}
    if not present.issubset(files):
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    return files


def parse(text: bytes, checkpoint: object) -> Files:
    """Return the files that a manifest lists. `checkpoint` is its path or URL, for messages.

    A manifest may name only files that the format has, so that no load leaves the checkpoint's folder.
    """
    try:
        manifest = json.loads(text)
        version = manifest["format_version"]
        files = dict(manifest["files"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format version {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
        )
    is_known_version = version in range(1, FORMAT_VERSION + 1)
    has_known_names = all(_FILE_NAME.fullmatch(str(name)) for name in files)
    if not (is_known_version and has_known_names and VALUES in files):
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    for name, description in files.items():
        size = description.get("bytes") if isinstance(description, dict) else None
        if type(size) is not int or size < 0:
            raise Damaged(f"{MANIFEST} does not describe {name}")
    return files


def fingerprint(folder: Path) -> str | None:
    """Return the fingerprint of a checkpoint's weights, or None if it has none or cannot be read."""
    try:
        recorded = read_values((folder / VALUES).read_bytes())["about"]["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return None if recorded is None else str(recorded)


# Checking


def verify(folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """Raise `Damaged` unless every file is as it was written. One of several ranks checks only its share."""
    files = listed_files(folder)
    for name in share_of(files, rank, ranks):
        _check_size(folder / name, files[name])
        if describe([folder / name])[name] != files[name]:
            raise Damaged(f"{name} does not match its size and checksum")


def verify_sizes(folder: Path) -> None:
    """Raise `Damaged` unless every file has the size that it was written with. This reads only the manifest."""
    for name, expected in listed_files(folder).items():
        _check_size(folder / name, expected)


def _check_size(path: Path, expected: Mapping[str, Any]) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    if size != expected["bytes"]:
        raise Damaged(f"{path.name} does not match its size and checksum")


def share_of(files: Files, rank: int, ranks: int) -> list[str]:
    """Return the files that one rank checks: neighbours by name, with about 1 / `ranks` of the bytes.

    As a rule, they are the files that this rank goes on to read. The files are laid end to end, and each goes to the
    rank in whose stretch its middle lies.
    """
    total = sum(description["bytes"] + 1 for description in files.values())  # so that an empty file has a place too
    share = []
    start = 0
    for name in sorted(files):
        size = files[name]["bytes"]
        middle = start + size - size // 2
        if middle * ranks // total == rank:
            share.append(name)
        start += size + 1
    return share


def fault(folder: Path, verify: Verify = verify) -> str | None:
    """Return why a checkpoint cannot be used, as the end of a sentence about it, or None if it can."""
    try:
        verify(folder)
    except Damaged as error:
        return f"is damaged: {error}" if folder.exists() else "was not kept"
    return None


def looks_whole(folder: Path) -> bool:
    """Return whether a checkpoint is there, and all of its files have their sizes. No checksum is compared."""
    return fault(folder, verify_sizes) is None
