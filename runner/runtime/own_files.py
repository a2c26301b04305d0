"""Lockstep overwrites and deletes only what it wrote for this run. This module tells that from everything else.

A run's small files are its own if the folder is a run's. Weights are often put in such folders by hand, so each file
of weights or of an export is also listed, with a digest, in a hidden file beside it.
"""

import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, read_lines, read_object, sync, write_atomically

_LISTING = ".lockstep-files.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_PAGE = re.compile(r"<!doctype html>\n(<[^\n]*\n){1,8}?<title>[^<]* · Lockstep</title>".encode())
_PIECES, _PIECE_BYTES = 16, 2**16


def check_own(folder: RunFolder) -> None:
    """Raise unless a run can use this folder without touching a file that it did not write."""
    if not folder.is_run():
        files = (folder.identity, folder.config, folder.submitted, folder.script, folder.job, folder.summary)
        taken = [path for path in (*files, folder.metrics, folder.history) if path.exists()]
        steps = map(folder.checkpoint, folder.checkpoint_steps())
        taken += [path for path in steps if "format_version" not in read_object(path / "manifest.json")]
        if folder.lock.exists() and folder.lock.stat().st_size and "token" not in read_object(folder.lock):
            taken.append(folder.lock)
        _refuse([*taken, *_foreign(folder.path, _weight_files(folder.path))], "run_dir")
    elif not _predates_listings(folder):
        _refuse(_foreign(folder.path, _weight_files(folder.path)), "run_dir")
    if folder.is_copy() and folder.checkpoints.is_symlink():
        raise InputError(
            f"{folder.path} is a copy of another run, and {folder.checkpoints.name} is a link that the two share. "
            "Copy the run again with `cp -rL`, so that it has checkpoints of its own."
        )


def adopt(folder: RunFolder) -> None:
    """Mark the folder as a run's, here. A copy becomes a run of its own, with no tie to the original."""
    identity, is_copy = read_object(folder.identity), folder.is_copy()
    if _predates_listings(folder):
        _write_listing(folder.path, "", _entries(folder.path, _weight_files(folder.path)))
    if is_copy:
        console.say(f"{folder.path} is a copy, and goes on as a run of its own.")
        for path in (folder.job, folder.script, folder.stop):
            path.unlink(missing_ok=True)
        if (folder.path / "wandb" / "run-id").exists():
            (folder.path / "wandb").rename(unused(folder.path / "original-wandb"))
    for path in (folder.metrics, folder.history):  # the two that are changed in place
        if path.exists() and (path.stat().st_nlink > 1 or (is_copy and path.is_symlink())):
            write_atomically(path, path.read_bytes())
    run_id = secrets.token_hex(8) if is_copy else identity.get("run_id") or secrets.token_hex(8)
    if identity | {"run_id": run_id, **folder.place()} != identity:
        folder.update_identity(run_id=run_id, **folder.place())


def owner_of(output: Path, folder: RunFolder) -> str:
    """What the run's files in `output` are listed under. Within its own folder, they move and are copied with it."""
    if output.resolve().is_relative_to(folder.path.resolve()):
        return ""
    return (not folder.is_copy() and read_object(folder.identity).get("run_id")) or str(folder.path.resolve())


@contextmanager
def publishing(output: Path, owner: str = "", trusted: bool = False) -> Iterator[Path]:
    """Gives an empty folder. What is written there is then moved to `output`, in place of what `owner` had there.

    Nothing is changed if that would lose a file which was not published for the same `owner`, unless `output` is
    `trusted` to hold no such file.
    """
    if not trusted:  # before the work, as far as it can be known
        _refuse(_foreign(output, _weight_files(output), owner), "folder")
    is_new = not output.exists()
    staging = output / ".partial-weights"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        _publish(staging, output, owner, trusted)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(output.iterdir()):
            output.rmdir()


def _publish(staging: Path, output: Path, owner: str, trusted: bool) -> None:
    new = files_in(staging)
    new_entries = _entries(staging, new)
    targets = [output / path.relative_to(staging) for path in new]
    old = {*filter(os.path.lexists, targets), *_weight_files(output)}
    if not trusted:
        _refuse(_foreign(output, sorted(old), owner), "folder")
    # A leftover, such as an adapter's config beside merged weights, would be loaded with the new files.
    listed = [output / entry.rpartition(" ")[0] for entry in _listing(output, owner)]
    inside = [path for path in listed if path.resolve().is_relative_to(output.resolve())]
    old |= set(inside) - set(_foreign(output, inside, owner))
    # Listed first, so that a crash between two renames leaves no file that looks like somebody else's.
    _write_listing(output, owner, _entries(output, old) | new_entries)
    for stale in old.difference(targets):
        stale.unlink()
    for path, target in zip(new, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    sync(output)
    _write_listing(output, owner, new_entries)


def check_own_page(path: Path) -> None:
    """Raise unless a report or a plot may be written there: the file is new, or is such a page of Lockstep's."""
    if os.path.lexists(path):
        with suppress(OSError), path.open("rb") as file:
            if _PAGE.match(file.read(_PIECE_BYTES)):
                return
        raise InputError(f"{path} would be overwritten, and Lockstep did not write it. Give another --output.")


def is_listed(output: Path) -> bool:
    """Whether anything has been published in this folder."""
    return (output / _LISTING).exists()


def remove_unused(folder: RunFolder, created: list[Path]) -> None:
    """Remove a run that never made a step, and then the folders that were `created` for it, if they are empty."""
    for path in (
        folder.identity,
        folder.config,
        folder.summary,
        folder.metrics,
        folder.history,
        folder.job,
        folder.lock,
    ):
        path.unlink(missing_ok=True)
    for name in ("wandb", "tensorboard"):
        shutil.rmtree(folder.path / name, ignore_errors=True)
    with suppress(OSError):
        folder.checkpoints.rmdir()
    with suppress(OSError):
        for path in created:
            path.rmdir()


def files_in(folder: Path) -> list[Path]:
    """The files in a folder and below it."""
    return sorted(path for path in folder.rglob("*") if not path.is_dir() and path.name != _LISTING)


def unused(path: Path) -> Path:
    """`path`, with a number if that name is taken."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in itertools.count(1))
    return next(each for each in names if not os.path.lexists(each))


def sampled_digest(path: Path) -> str:
    """A digest of a file's size and of up to 1 MB of it, taken evenly from its start to its end."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for piece in range(_PIECES if size > _PIECE_BYTES else 1):
            digest.update(os.pread(file.fileno(), _PIECE_BYTES, piece * max(0, size - _PIECE_BYTES) // (_PIECES - 1)))
    return digest.hexdigest()[:16]


def _predates_listings(folder: RunFolder) -> bool:
    """Whether an earlier release, which listed nothing, finished this run."""
    if is_listed(folder.path) or not folder.is_run():
        return False
    return any(line.get("status") == "finished" for line in read_lines(folder.history)) or (
        folder.read_summary().get("status") == "finished"
    )


def _weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))


def _entries(folder: Path, files: Iterable[Path]) -> set[str]:
    return {f"{path.relative_to(folder)} {sampled_digest(path)}" for path in files if path.is_file()}


def _listing(folder: Path, owner: str) -> set[str]:
    return set(read_object(folder / _LISTING).get(owner, ()))


def _write_listing(folder: Path, owner: str, entries: set[str]) -> None:
    write_atomically(folder / _LISTING, json.dumps(read_object(folder / _LISTING) | {owner: sorted(entries)}))


def _foreign(folder: Path, files: list[Path], owner: str = "") -> list[Path]:
    own = _listing(folder, owner)
    return [path for path in files if not _entries(folder, [path]) & own]


def _refuse(files: list[Path], key: str) -> None:
    if files:
        others = f" and {len(files) - 1} more" if files[1:] else ""
        raise InputError(
            f"{files[0]}{others} would be overwritten or deleted, and this run did not write "
            f"{'them' if others else 'it'}. Give another {key}, or move {'them' if others else 'it'} away."
        )
