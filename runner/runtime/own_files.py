"""Lockstep overwrites and deletes only what it wrote for this run. This module tells that from everything else.

A run's small files are its own if the folder is a run's. Weights are often put in such folders by hand, so each file
of weights or of an export is also listed, with a digest, in a hidden file beside it. That listing has a set of entries
for each owner, such as each run that has exported to the folder.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.runtime import console, migrate
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, read_lines, read_object, sync, write_atomically

_LISTING = ".lockstep-files.json"
_THE_RUN = ""  # the owner of a run's files within its own folder
_WEIGHT_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_PAGE_START = re.compile(r"<!doctype html>\n(<[^\n]*\n){1,8}?<title>[^<]* · Lockstep</title>".encode())
_PIECES = 16  # of a file, in its digest
_PIECE_BYTES = 2**16


# Run folders


def check_own(folder: RunFolder) -> None:
    """Raise unless a run can use this folder without touching a file that it did not write."""
    in_the_way = []
    if not folder.is_run():
        in_the_way += _files_with_a_runs_names(folder)
    if not _has_own_unlisted_weights(folder):
        in_the_way += _foreign(folder.path, _weight_files(folder.path), _THE_RUN)
    _refuse_any(in_the_way, "run_dir")
    if folder.is_copy() and folder.checkpoints.is_symlink():
        raise InputError(
            f"{folder.path} is a copy of another run, and {folder.checkpoints.name} is a link that the two share. "
            "Copy the run again with `cp -rL`, so that it has checkpoints of its own."
        )


def _files_with_a_runs_names(folder: RunFolder) -> list[Path]:
    """Return what a run would overwrite in a folder that is not a run's. Lockstep's checkpoints and lock may stay."""
    small_files = (
        folder.identity,
        folder.config,
        folder.submitted,
        folder.script,
        folder.job,
        folder.summary,
        folder.metrics,
        folder.history,
    )
    found = [path for path in small_files if path.exists()]
    for step in folder.checkpoint_steps():
        checkpoint = folder.checkpoint(step)
        if "format_version" not in read_object(checkpoint / "manifest.json"):
            found.append(checkpoint)
    if folder.lock.exists() and folder.lock.stat().st_size and "token" not in read_object(folder.lock):
        found.append(folder.lock)
    return found


def _has_own_unlisted_weights(folder: RunFolder) -> bool:
    if is_listed(folder.path) or not folder.is_run():
        return False
    return migrate.wrote_weights_without_listing(read_lines(folder.history), folder.read_summary())


def adopt(folder: RunFolder) -> None:
    """Mark the folder as a run's, at this place. A copy becomes a run of its own, with no tie to the original."""
    identity = folder.read_identity()
    is_copy = folder.is_copy()
    if _has_own_unlisted_weights(folder):
        _write_listing(folder.path, _THE_RUN, _entries(folder.path, _weight_files(folder.path)))
    if is_copy:
        console.say(f"{folder.path} is a copy, and goes on as a run of its own.")
        _drop_job_and_tracker(folder)

    # These two are changed in place, so another folder that shares them through a link would change too.
    for path in (folder.metrics, folder.history):
        if path.exists() and (path.stat().st_nlink > 1 or (is_copy and path.is_symlink())):
            write_atomically(path, path.read_bytes())

    run_id = identity.get("run_id")
    if is_copy or not run_id:
        run_id = secrets.token_hex(8)
    facts = {"run_id": run_id, **folder.place()}
    if identity | facts != identity:
        folder.update_identity(**facts)


def _drop_job_and_tracker(copy: RunFolder) -> None:
    """Part a copy from the original's SLURM job and W&B run."""
    for path in (copy.job, copy.script, copy.stop):
        path.unlink(missing_ok=True)
    wandb = copy.path / "wandb"
    if (wandb / "run-id").exists():
        wandb.rename(unused(copy.path / "original-wandb"))


def remove_unused(folder: RunFolder, created: list[Path]) -> None:
    """Remove a run that never made a step, and then the folders that were `created` for it, if they are empty."""
    small_files = (
        folder.identity,
        folder.config,
        folder.summary,
        folder.metrics,
        folder.history,
        folder.job,
        folder.lock,
    )
    for path in small_files:
        path.unlink(missing_ok=True)
    for name in ("wandb", "tensorboard"):
        shutil.rmtree(folder.path / name, ignore_errors=True)
    with suppress(OSError):
        folder.checkpoints.rmdir()
    with suppress(OSError):
        for path in created:
            path.rmdir()


# Weights and exports


def owner_of(output: Path, folder: RunFolder) -> str:
    """Return the owner under which a run's files in `output` are listed.

    Within the run's own folder that is not its id, since those files are moved and copied with the run.
    """
    if output.resolve().is_relative_to(folder.path.resolve()):
        return _THE_RUN
    run_id = folder.read_identity().get("run_id")
    if run_id and not folder.is_copy():
        return str(run_id)
    return str(folder.path.resolve())


@contextmanager
def publishing(output: Path, owner: str = _THE_RUN, trusted: bool = False) -> Iterator[Path]:
    """Yield an empty folder. What is written there is then moved to `output`, in place of what `owner` had there.

    Nothing is changed if that would lose a file which was not published for the same `owner`, unless `output` is
    `trusted` to hold no such file.
    """
    if not trusted:  # refuse before the work, as far as that can be known
        _refuse_any(_foreign(output, _weight_files(output), owner), "folder")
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
    new_files = files_in(staging)
    new_entries = _entries(staging, new_files)
    targets = [output / path.relative_to(staging) for path in new_files]
    old_files = {target for target in targets if os.path.lexists(target)}
    old_files.update(_weight_files(output))
    if not trusted:
        _refuse_any(_foreign(output, sorted(old_files), owner), "folder")
    # A leftover, such as an adapter's config beside merged weights, would be loaded with the new files.
    old_files.update(_published_earlier(output, owner))

    # Old and new are listed first, so that a crash between two renames leaves no file that looks like somebody else's.
    _write_listing(output, owner, _entries(output, old_files) | new_entries)
    for stale in old_files.difference(targets):
        stale.unlink()
    for path, target in zip(new_files, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    sync(output)
    _write_listing(output, owner, new_entries)


def _published_earlier(output: Path, owner: str) -> set[Path]:
    """Return the files in `output` that are listed for `owner` and have not been changed since."""
    listed = [output / entry.rpartition(" ")[0] for entry in _read_listing(output, owner)]
    inside = [path for path in listed if path.resolve().is_relative_to(output.resolve())]
    return set(inside) - set(_foreign(output, inside, owner))


def is_listed(output: Path) -> bool:
    """Return whether anything has been published in this folder."""
    return (output / _LISTING).exists()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHT_PATTERNS for path in folder.glob(pattern))


def _entries(folder: Path, files: Iterable[Path]) -> set[str]:
    """Return the entries that a listing would have for these files: each one's name and digest."""
    return {f"{path.relative_to(folder)} {sampled_digest(path)}" for path in files if path.is_file()}


def _read_listing(folder: Path, owner: str) -> set[str]:
    return set(read_object(folder / _LISTING).get(owner, ()))


def _write_listing(folder: Path, owner: str, entries: set[str]) -> None:
    listing = read_object(folder / _LISTING)
    listing[owner] = sorted(entries)
    write_atomically(folder / _LISTING, json.dumps(listing))


def _foreign(folder: Path, files: list[Path], owner: str) -> list[Path]:
    """Return the files that are not listed for `owner`, or have been changed since."""
    listed = _read_listing(folder, owner)
    return [path for path in files if listed.isdisjoint(_entries(folder, [path]))]


def _refuse_any(files: list[Path], setting: str) -> None:
    """Raise if there are any files. `setting` is what the user can change to avoid them."""
    if not files:
        return
    if len(files) == 1:
        subject = str(files[0])
        pronoun = "it"
    else:
        subject = f"{files[0]} and {len(files) - 1} more"
        pronoun = "them"
    raise InputError(
        f"{subject} would be overwritten or deleted, and this run did not write {pronoun}. "
        f"Give another {setting}, or move {pronoun} away."
    )


# Other files


def check_own_page(path: Path) -> None:
    """Raise unless a report or a plot may be written there: the file is new, or is such a page of Lockstep's."""
    if not os.path.lexists(path):
        return
    with suppress(OSError), path.open("rb") as file:
        if _PAGE_START.match(file.read(_PIECE_BYTES)):
            return
    raise InputError(f"{path} would be overwritten, and Lockstep did not write it. Give another --output.")


def check_own_table(path: Path, headings: str) -> None:
    """Raise unless a table may be written there: the file is new, or has these headings in its first line."""
    if not os.path.lexists(path):
        return
    with suppress(OSError), path.open("rb") as file:
        if headings.encode() in file.readline(_PIECE_BYTES):
            return
    raise InputError(f"{path} would be overwritten, and Lockstep did not write it. Give another --csv.")


def files_in(folder: Path) -> list[Path]:
    """Return the files in a folder and below it, but for any listing."""
    return sorted(path for path in folder.rglob("*") if not path.is_dir() and path.name != _LISTING)


def unused(path: Path) -> Path:
    """Return `path` if nothing is there, and else the first free name with a number after it."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def sampled_digest(path: Path) -> str:
    """Return a digest of a file's size and of up to 1 MB of it, taken evenly from its start to its end."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        pieces = _PIECES if size > _PIECE_BYTES else 1
        last_offset = max(0, size - _PIECE_BYTES)
        for piece in range(pieces):
            offset = piece * last_offset // (_PIECES - 1)
            digest.update(os.pread(file.fileno(), _PIECE_BYTES, offset))
    return digest.hexdigest()[:16]
