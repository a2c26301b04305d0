"""Taking a run folder, and finding the checkpoint to go on from. Only its lock changes until `commit`."""

import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.store import CheckpointStore, verified
from runner.config.load import write_config
from runner.config.schema import Config
from runner.distributed.world import World
from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.runtime.lock import RunLock
from runner.runtime.run_folder import RunFolder, read_lines

_VISIBLE_WITHIN_SECONDS = 10


class LockedRunFolder:
    """Within it, rank zero holds the folder at `path`. `resume` is the config's `train.resume`. Collective."""

    def __init__(self, path: Path, resume: str, world: World) -> None:
        self.folder = RunFolder(path)
        job = environment.job()
        self.tokens = environment.job_tokens(job) if job else [secrets.token_hex(8)]  # that a stop request may name
        self.checkpoint: Checkpoint | None = None
        self._resume, self._world, self._store = resume, world, CheckpointStore(self.folder)
        self._lock: RunLock | None = None
        self._created: list[Path] = []

    def __enter__(self) -> Self:
        try:
            self._world.on_main(self._take)
            self._check_shared()
            path = self._world.on_main(self._find_checkpoint)
            self.checkpoint = Checkpoint(path) if path else None
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._lock:
            self._lock.release()
            if error and self._created and not self._is_worth_keeping(error):
                shutil.rmtree(self.folder.path, ignore_errors=True)
                with suppress(OSError):
                    for parent in self._created[1:]:
                        parent.rmdir()

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """A new folder is removed again if its launch was refused. After a crash, its files help to find the cause."""
        crashed = self.folder.summary.exists() and not isinstance(error, InputError)
        return crashed or bool(self.folder.checkpoint_steps())

    def commit(self, config: Config, step: int) -> None:
        """Accept the launch, which goes on from `step`. Only from here on is the folder changed."""
        if self._lock:
            self._lock.announce(self.tokens[0])
            self._store.set_aside_after(step)
            write_config(config, self.folder.config)

    def _take(self) -> None:
        path = self.folder.path
        with self.folder.writing():
            self._created = [each for each in (path, *path.parents) if not each.exists()]
            path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.folder)
            if self.folder.read_summary().get("status") != "finished":  # which must stay just as it is
                self._lock.announce(self.tokens[0])

    def _check_shared(self) -> None:
        world = self._world
        if environment.local_world_size() in (None, world.size) or world.size == 1:
            return
        probe = self.folder.path / f".probe-{world.broadcast(secrets.token_hex(8))}"
        world.on_main(probe.touch)
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
            with suppress(OSError):
                list(self.folder.path.iterdir())  # refreshes what NFS has cached
        blind = {host for host in world.gather(None if probe.exists() else socket.gethostname()) if host}
        world.on_main(probe.unlink)
        if blind:
            raise InputError(
                f"The run folder {self.folder.path} is not visible on {', '.join(sorted(blind))}. "
                "Put run_dir on a file system that all nodes share."
            )

    def _find_checkpoint(self) -> Path | None:
        folder, resume = self.folder, self._resume
        self._store.recover()
        if resume.lower() == "never":
            self._check_unused()
        elif resume.lower() != "auto":
            return self._go_back_to(resume)
        newest = self._store.newest_whole()
        if newest is None and folder.read_summary().get("status") == "finished":
            raise InputError(f"{folder.path} holds a finished run whose checkpoints are gone. Give a new run_dir.")
        return newest

    def _check_unused(self) -> None:
        folder = self.folder
        is_same_command = environment.restart_count() or (environment.job() and environment.requeue_count())
        if not is_same_command and (folder.checkpoint_steps() or folder.metrics.exists()):
            raise InputError(
                f"{folder.path} already holds a run, and train.resume is never. "
                "Give a new run_dir, or set train.resume=auto to continue it."
            )

    def _go_back_to(self, named: str) -> Path | None:
        """A named checkpoint is gone back to once. Else every requeue would undo the work since."""
        folder = self.folder
        has_checkpoints = bool(folder.checkpoint_steps())
        if has_checkpoints and any(line.get("resume") == named for line in read_lines(folder.history)):
            console.say(f"This run has already gone back to {named}, so it continues from its newest checkpoint.")
            return self._store.newest_whole()
        path = verified(Path(named).absolute())
        if has_checkpoints and path.resolve().parent != folder.checkpoints.resolve():
            raise InputError(f"{folder.path} has checkpoints of its own. Give a new run_dir to go on from {named}.")
        return path
