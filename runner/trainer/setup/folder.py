"""Taking a run folder, and finding the checkpoint to go on from. Until `commit`, only its mirror changes it."""

import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.manifest import Verify
from runner.checkpoint.mirror import Mirror
from runner.checkpoint.store import CheckpointStore, verified
from runner.config.load import mirror_of, run_dir_of, write_config
from runner.config.schema import Config
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.world import World
from runner.runtime import console, environment, own_files
from runner.runtime.errors import InputError
from runner.runtime.lock import RunLock
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, parse_line, read_lines, read_object, write_atomically

_VISIBLE_WITHIN_SECONDS = 10


class LockedRunFolder:
    """Within it, rank zero holds the config's run folder, and has its mirror. Collective."""

    def __init__(self, config: Config, world: World) -> None:
        self._config, self.folder = config, RunFolder(run_dir_of(config))
        self.mirror: Mirror | None = None
        job = environment.job()
        self.tokens = environment.job_tokens(job) if job else [secrets.token_hex(8)]  # that a stop request may name
        self.checkpoint: Checkpoint | None = None
        self._resume, self._world, self._store = config.train.resume, world, CheckpointStore(self.folder)
        self._lock: RunLock | None = None
        self._created: list[Path] = []
        self._goes_to_named = False  # whether this is the launch in which `resume`'s path applies
        self._progress: Progress | None = None

    def __enter__(self) -> Self:
        try:
            self._world.on_main(self._take)
            self._check_shared()
            path = with_shared_checksums(self._world, self._find_checkpoint)
            self.checkpoint = Checkpoint(path, self._world.device) if path else None
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._lock:
            return
        try:
            if self.mirror and (error is None or (self._progress and isinstance(error, Exception))):
                self._close_mirror(self.mirror, has_failed=bool(error))
        finally:
            self._lock.release()
        if error and self._created and not self._is_worth_keeping(error):
            own_files.remove_unused(self.folder, self._created)

    def _close_mirror(self, mirror: Mirror, has_failed: bool) -> None:
        """A job that is to requeue itself must end before its time limit, and a failed run may be due a restart."""
        if not self._progress:  # a finished run, whose mirror may still have to catch up
            own_files.adopt(self.folder)
        seconds, is_finished = (
            self._config.checkpoint.mirror_seconds,
            self.folder.read_summary().get("status") == "finished",
        )
        if has_failed or (environment.job() and not is_finished):
            seconds = min(seconds, self._config.slurm.warning_seconds / 3)
        mirror.close(seconds)

    def find_newest(self) -> None:
        """Take the newest checkpoint, for another launch in this process. Collective."""
        path, self._goes_to_named = with_shared_checksums(self._world, self._store.newest_whole), False
        self.checkpoint = Checkpoint(path, self._world.device) if path else None

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """A new folder is removed again if its launch was refused before its first step."""
        crashed = self.folder.summary.exists() and not isinstance(error, InputError)
        return crashed or bool(self._progress and self._progress.step)

    def commit(self, config: Config, progress: Progress) -> None:
        """Accept the launch, which goes on from `progress`. Only from here on is the folder changed."""
        self._progress = progress
        if not self._lock:
            return
        self._check_not_meant_as_branch(config.name)
        with self.folder.writing():
            self._lock.announce(self.tokens[0])
            _mend_small_files(self.folder)
            own_files.adopt(self.folder)
            write_config(config, self.folder.config)
            if self._goes_to_named and self.checkpoint:
                self._go_on_from(self.checkpoint.folder, progress.step, config.checkpoint.keep_best)
                self.folder.update_identity(resumed_from=self._resume)
            else:
                self._store.set_aside_after(progress.step)
        if self.mirror:
            self.mirror.wake()

    def _check_not_meant_as_branch(self, name: str | None) -> None:
        """A new name chooses a new folder only if the config has no `run_dir`, and a run's own config has one."""
        named = self.checkpoint if self._goes_to_named else None
        if named and self._is_own(named.folder) and named["about"]["config"]["name"] != name:
            raise InputError(
                f"name is {name}, but run_dir is still {self.folder.path}, which would go back to {named.folder.name} "
                "in place. For a branch, give a new run_dir too. To go back in place, use `lockstep rewind`."
            )

    def _take(self) -> None:
        path = self.folder.path
        with self.folder.writing():
            self._created = [each for each in (path, *path.parents) if not each.exists()]
            path.mkdir(parents=True, exist_ok=True)
            own_files.check_own(self.folder)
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

    def _find_checkpoint(self, verify: Verify) -> Path | None:
        self._store.recover()
        is_same_command = environment.restart_count() or (environment.job() and environment.requeue_count())
        may_resume = self._resume.lower() != "never" or bool(is_same_command)
        if not may_resume:
            self._check_unused()
        if url := mirror_of(self._config):
            self.mirror = Mirror(url, str(self._config.name), self._config.checkpoint, self.folder)
            if self.mirror.restore(verify, may_resume):
                self._created = []
        if self._resume.lower() not in ("auto", "never") and not self._has_gone_to_named():
            return self._named_checkpoint(verify)
        newest = self._store.newest_whole(verify)
        self._check_nothing_is_lost(newest)
        return newest

    def _check_unused(self) -> None:
        folder = self.folder
        if folder.checkpoint_steps() or folder.metrics.exists():
            raise InputError(
                f"{folder.path} already holds a run, and train.resume is never. "
                "Give a new run_dir, or set train.resume=auto to continue it."
            )

    def _check_nothing_is_lost(self, newest: Path | None) -> None:
        folder = self.folder
        places = [line for line in read_lines(folder.history) if line.get("event") in ("start", "save", "rewind")]
        reached = places[-1].get("step", 0) if places else 0
        has_saved = read_object(folder.identity).get("has_saved") or any(line.get("step") for line in places)
        if newest is None and (has_saved or folder.read_summary().get("status") in ("finished", "interrupted")):
            raise InputError(
                f"{folder.path} holds a run whose checkpoints are gone from {folder.checkpoints}. Put them back, or "
                "name one elsewhere in train.resume. To start over, give a new run_dir, or delete this one"
                f"{', which still holds the final weights' * any(folder.path.glob('model*.safetensors'))}."
            )
        if reached > max(folder.checkpoint_steps(), default=0):
            console.warn(f"{folder.checkpoint(reached)} is gone, so the run goes on from an earlier checkpoint.")

    def _has_gone_to_named(self) -> bool:
        """A named checkpoint is gone to once. Else every requeue would undo the work since."""
        folder, named = self.folder, self._resume
        noted = read_object(folder.identity).get("resumed_from") == named
        if noted or (
            folder.checkpoint_steps() and any(line.get("resume") == named for line in read_lines(folder.history))
        ):
            console.say(
                f"This run has already gone on from {named}, so it continues from its newest checkpoint. "
                "`lockstep rewind` goes back again."
            )
            return True
        return False

    def _named_checkpoint(self, verify: Verify) -> Path:
        folder, path = self.folder, verified(Path(self._resume).absolute(), verify)
        half_copied = read_object(folder.identity).get("parent", {}).get("checkpoint") == str(path)
        if folder.checkpoint_steps() and not (self._is_own(path) or half_copied):
            raise InputError(
                f"{folder.path} has checkpoints of its own. Give a new run_dir to go on from {self._resume}."
            )
        self._goes_to_named = True
        return path

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.parent.resolve() == self.folder.checkpoints.resolve()

    def _go_on_from(self, source: Path, step: int, keep_best: int) -> None:
        """Make `source` this folder's newest checkpoint, with the curve and the best checkpoints that led to it."""
        folder, store = self.folder, self._store
        if self._is_own(source) and source.name == folder.checkpoint(step).name:
            store.go_back_to(step)
            return
        origin = RunFolder(source.parents[1])
        if self._is_own(source):  # one that was set aside
            store.give_up_after(step - 1)
        else:
            folder.update_identity(parent={"checkpoint": str(source), "step": step})
            for _, best, _ in manifest.ranking(source)[:keep_best]:
                if best != step and not manifest.fault(origin.checkpoint(best), manifest.verify_sizes):
                    store.copy_in(origin.checkpoint(best), best)
        curves = [source / folder.metrics.name, *([origin.metrics] if origin.is_run() else [])]
        if curve := next((path for path in curves if path.exists()), None):
            write_atomically(folder.metrics, curve.read_bytes())
        store.copy_in(source, step)


def _mend_small_files(folder: RunFolder) -> None:
    """Say which of them are torn. None of them decides alone what the run does, and each is written again."""
    for path in (folder.identity, folder.summary, folder.job):
        if path.exists() and not read_object(path):
            console.warn(f"{path} is torn, so what it held is lost. The run goes by its checkpoints.")
            path.unlink()
    lines = folder.history.read_bytes().splitlines(keepends=True) if folder.history.exists() else []
    if len(whole := list(filter(parse_line, lines))) < len(lines):
        console.warn(f"{folder.history} has a torn line, which is left out. The run goes by its checkpoints.")
        write_atomically(folder.history, b"".join(whole))
