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
    """Call `choose` as `World.on_main` does. It is given a `verify` in which every rank checks its share."""
    whole: set[tuple[Path, int]] = set()

    def verify(folder: Path) -> None:
        manifest.listed_files(folder)
        if (key := (folder, folder.stat().st_ino)) not in whole:
            if errors := list(filter(None, world.collect(_error_in_share(world.broadcast(folder), world)))):
                raise errors[0]
            whole.add(key)

    def lead() -> T:
        try:
            return choose(verify)
        finally:
            world.broadcast(None)

    while not world.is_main and (folder := world.broadcast(None)):
        world.collect(_error_in_share(folder, world))
    return world.on_main(lead)


def _error_in_share(folder: Path, world: World) -> Exception | None:
    try:
        manifest.verify(folder, world.rank, world.size)
    except (Damaged, RunError, OSError) as error:
        return error
    return None
