"""File permissions: a copy that Lockstep makes is no more readable than what it was made from."""

import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def keep_as_private(copy: Path, sources: Iterable[Path]) -> None:
    """Remove the permissions on a file or folder of those who cannot read all of its sources.

    Call it before `copy` is filled. A source also counts as private if a folder above it is. A source that does not
    exist is ignored.
    """
    status = copy.stat()
    old_mode = stat.S_IMODE(status.st_mode)
    mode = old_mode
    for source in sources:
        if not source.exists() or _is_readable(source, group=None):
            continue
        mode &= ~stat.S_IRWXO
        if not _is_readable(source, group=status.st_gid):
            mode &= ~stat.S_IRWXG
    if mode != old_mode:
        with suppress(OSError):  # some CIFS and FUSE mounts have one mode for all their files
            copy.chmod(mode)


def copy_mode(source: Path, copy: Path) -> None:
    """Give a copy the permissions of its source, if the source exists and the mount has permissions."""
    with suppress(OSError):
        shutil.copymode(source, copy)


def _is_readable(path: Path, group: int | None) -> bool:
    """Return whether a user who is not the owner can reach and read a path.

    Args:
        path: A file or a folder.
        group: The one group that this user is in, or None for a user in no group.
    """
    path = path.resolve()
    if not _permits(path, group, group_bit=stat.S_IRGRP, others_bit=stat.S_IROTH):
        return False
    return all(_permits(folder, group, group_bit=stat.S_IXGRP, others_bit=stat.S_IXOTH) for folder in path.parents)


def _permits(path: Path, group: int | None, group_bit: int, others_bit: int) -> bool:
    status = path.stat()
    bit = group_bit if status.st_gid == group else others_bit
    return bool(status.st_mode & bit)
