"""Choosing a checkpoint on rank zero, while all ranks share the work of verifying those that it looks at."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runner.checkpoint import manifest
from runner.checkpoint.manifest import Damaged, Verify
from runner.distributed.world import World
from runner.runtime.errors import RunError

T = TypeVar("T")


def with_shared_checksums(world: World, choose: Callable[[Verify], T]) -> T:
    """Call `choose` on rank zero, and return its result on every rank, as `World.on_main` does. Collective.

    `choose` is given a function that verifies a checkpoint's folder, in which every rank checks its share of the files.
    """
    verified: set[tuple[Path, int]] = set()  # with the inode, since another folder may take the same name

    def verify(folder: Path) -> None:
        manifest.listed_files(folder)  # it raises here, before the other ranks are asked
        identity = (folder, folder.stat().st_ino)
        if identity in verified:
            return
        world.broadcast(folder)
        for error in world.collect(_error_in_share(folder, world)):
            if error is not None:
                raise error
        verified.add(identity)

    def choose_and_dismiss_others() -> T:
        try:
            return choose(verify)
        finally:
            world.broadcast(None)

    if not world.is_main:
        _verify_on_request(world)
    return world.on_main(choose_and_dismiss_others)


def _verify_on_request(world: World) -> None:
    """Check this rank's share of each folder that rank zero sends, until it sends None."""
    while True:
        folder: Path | None = world.broadcast(None)
        if folder is None:
            return
        world.collect(_error_in_share(folder, world))


def _error_in_share(folder: Path, world: World) -> Exception | None:
    """Return what is wrong with this rank's share of a checkpoint's files, if anything is."""
    try:
        manifest.verify(folder, world.rank, world.size)
    except (Damaged, RunError, OSError) as error:
        return error
    return None
