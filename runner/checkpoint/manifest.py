"""A checkpoint's manifest, which lists its files and vouches for them. It needs no torch, so `status` can read it."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

FORMAT_VERSION = 2
MANIFEST, VALUES, INDEX = "manifest.json", "values.json", "shards.json"
_FILE_NAME = re.compile(r"(tensors|rank-[0-9]{5,})-[0-9]{5,}\.safetensors|values\.json|shards\.json")

Files = dict[str, dict[str, Any]]  # each one's checksum and size, by its name
Verify = Callable[[Path], None]  # raises `Damaged` unless a checkpoint is whole


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


def shard_file(rank: int, number: int) -> str:
    """The name of one of the files with a rank's shards."""
    return f"rank-{rank:05d}-{number:05d}.safetensors"


def describe(paths: Iterable[Path]) -> Files:
    """What a manifest says of these files."""
    described = {}
    for path in paths:
        with path.open("rb") as file:
            described[path.name] = {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}
    return described


def write(folder: Path, step: int, files: Files) -> None:
    """Write and sync the manifest of these files."""
    manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in (folder / MANIFEST, folder):
        sync(path)


def verify(folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """Raise `Damaged` unless every file is as it was written. One of several ranks checks only its share."""
    files = listed_files(folder)
    for name in share_of(files, rank, ranks):
        _check_size(folder / name, files[name])
        if describe([folder / name])[name] != files[name]:
            raise Damaged(f"{name} does not match its size and checksum")


def verify_sizes(folder: Path) -> None:
    """A quick `verify`, which reads only the manifest."""
    for name, expected in listed_files(folder).items():
        _check_size(folder / name, expected)


def _check_size(path: Path, expected: Mapping[str, Any]) -> None:
    try:
        if path.stat().st_size != expected["bytes"]:
            raise Damaged(f"{path.name} does not match its size and checksum")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None


def share_of(files: Files, rank: int, ranks: int) -> list[str]:
    """A run of files with about 1 / `ranks` of the bytes. As a rule, they are those that this rank goes on to read."""
    names = sorted(files)
    ends = list(itertools.accumulate(files[name]["bytes"] + 1 for name in names))
    middles = (end - 1 - files[name]["bytes"] // 2 for name, end in zip(names, ends, strict=True))
    return [name for name, middle in zip(names, middles, strict=True) if middle * ranks // ends[-1] == rank]


def fault(folder: Path, verify: Verify = verify) -> str | None:
    """Why a checkpoint cannot be used, if it cannot."""
    try:
        verify(folder)
    except Damaged as error:
        return f"is damaged: {error}" if folder.exists() else "was not kept"
    return None


def is_format_file(name: str) -> bool:
    """Whether a checkpoint may have a file of this name."""
    return name == MANIFEST or bool(_FILE_NAME.fullmatch(name))


def fingerprint(folder: Path) -> str | None:
    """That of a checkpoint's weights, unless it has none or cannot be read."""
    try:
        return str(json.loads((folder / VALUES).read_bytes())["about"]["fingerprint"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def listed_files(folder: Path) -> Files:
    """The files of the checkpoint in `folder`, but for its manifest."""
    try:
        files = parse((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if not {path.name for path in folder.iterdir() if _FILE_NAME.fullmatch(path.name)} <= files.keys():
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    return files


def parse(text: bytes, checkpoint: object) -> Files:
    """The files that a manifest lists. It may name only those that the format has, so no load leaves the folder."""
    try:
        manifest = json.loads(text)
        version, files = manifest["format_version"], dict(manifest["files"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format version {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if version not in (1, 2) or VALUES not in files or not all(_FILE_NAME.fullmatch(str(name)) for name in files):
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    for name, each in files.items():
        if not (isinstance(each, dict) and type(each.get("bytes")) is int and each["bytes"] >= 0):
            raise Damaged(f"{MANIFEST} does not describe {name}")
    return files
