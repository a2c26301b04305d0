"""A copy that Lockstep makes is no more readable than what it was made from."""

import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def keep_as_private(copy: Path, sources: Iterable[Path]) -> None:
    """Take a file or a folder from those who cannot read all of its sources. Call it before `copy` is filled.

    A source counts as private also if a folder above it is. One that does not exist is passed over.
    """
    status = copy.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in filter(Path.exists, sources):
        if not _is_readable(source, group=None):
            mode &= ~stat.S_IRWXO
            if not _is_readable(source, group=status.st_gid):
                mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(status.st_mode):
        with suppress(OSError):  # some CIFS and FUSE mounts have one mode for all their files
            copy.chmod(mode)


def copy_mode(source: Path, copy: Path) -> None:
    """Make a copy as readable as its source, if that exists and the mount has modes."""
    with suppress(OSError):
        shutil.copymode(source, copy)


def _is_readable(path: Path, group: int | None) -> bool:
    """Return whether someone else than its owner, who is in this group or in none, can reach and read a path."""
    path = path.resolve()
    needs = [(path, stat.S_IROTH), *((folder, stat.S_IXOTH) for folder in path.parents)]
    for part, right in needs:
        status = part.stat()
        if status.st_gid == group:
            right <<= 3
        if not status.st_mode & right:
            return False
    return True
