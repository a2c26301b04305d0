"""Taking a run folder, and finding the checkpoint to go on from. Until `commit`, neither it nor its mirror changes."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from runner.checkpoint.attempts import Attempts
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.manifest import Verify
from runner.checkpoint.mirror import Mirror
from runner.checkpoint.remote import RemoteRun, told
from runner.checkpoint.restore import Restore
from runner.checkpoint.store import FETCHED, CheckpointStore, verified
from runner.config.load import mirror_of, run_dir_of, write_config
from runner.config.schema import Config
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.world import World
from runner.runtime import console, environment, own_files
from runner.runtime.errors import InputError, RunError
from runner.runtime.lock import RunLock
from runner.runtime.privacy import keep_as_private
from runner.runtime.progress import Progress
from runner.runtime.run_folder import RunFolder, parse_line, read_lines, read_object, write_atomically

_VISIBLE_WITHIN_SECONDS = 10


class LockedRunFolder:
    """Within it, rank zero holds the config's run folder, and has its mirror. Collective."""

    def __init__(self, config: Config, world: World) -> None:
        self._config = config
        self._world = world
        self._resume = config.train.resume
        self.folder = RunFolder(run_dir_of(config))
        self._store = CheckpointStore(self.folder)
        job = environment.job()
        self.tokens = environment.job_tokens(job) if job else [secrets.token_hex(8)]  # that a stop request may name
        self.checkpoint: Checkpoint | None = None
        self.mirror: Mirror | None = None
        self._restore: Restore | None = None
        self._mirror_lacks: str | None = None  # once the launch has ended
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
            if self._restore:
                self._restore.discard()
            has_trained = bool(self._progress and self._progress.step)
            if self.mirror and (error is None or (has_trained and isinstance(error, Exception))):
                self._close_mirror(self.mirror, has_failed=bool(error))
        finally:
            if self.mirror:
                self.mirror.abandon()
            self._lock.release()
        if error and self._created and not self._is_worth_keeping(error):
            own_files.remove_unused(self.folder, self._created)

    def _close_mirror(self, mirror: Mirror, has_failed: bool) -> None:
        """A job that is to requeue itself must end before its time limit, and a failed run may be due a restart."""
        seconds = self._config.checkpoint.mirror_seconds
        is_finished = not has_failed and self.folder.read_summary().get("status") == "finished"
        if has_failed or (environment.job() and not is_finished):
            seconds = min(seconds, self._config.slurm.warning_seconds / 3)
        lack = mirror.close(seconds)
        if is_finished:
            self._mirror_lacks = lack
        elif lack:
            console.warn(lack)

    def check_mirrored(self) -> None:
        """After the launch, raise if the run has finished and its mirror lacks some of it."""
        if self._mirror_lacks:
            raise RunError(f"The run has finished, and is whole in {self.folder.path}. {self._mirror_lacks}")

    def find_newest(self) -> None:
        """Take the newest checkpoint, for another launch in this process. Collective."""
        path = with_shared_checksums(self._world, self._store.newest_whole)
        self._goes_to_named = False
        self._restore = None
        self.checkpoint = Checkpoint(path, self._world.device) if path else None

    @property
    def is_branching(self) -> bool:
        """Whether the checkpoint to go on from is another run's, and not this run's own or a backup of it."""
        if not self.checkpoint or self._is_own(self.checkpoint.folder):
            return False
        return bool(self.checkpoint["about"]["config"]["run_dir"] != self._config.run_dir)

    @property
    def is_from_mirror(self) -> bool:
        """Whether the checkpoint to go on from is one that the folder does not have yet."""
        return bool(self.checkpoint and self.checkpoint.folder.name.startswith(FETCHED))

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """A new folder is removed again if its launch was refused before its first step."""
        crashed = self.folder.summary.exists() and not isinstance(error, InputError)
        return crashed or bool(self._progress and self._progress.step)

    def commit(self, config: Config, progress: Progress) -> None:
        """Accept the launch, which goes on from `progress`. Only from here on is the folder changed. Collective."""
        self._progress = progress
        moved_to = self._world.on_main(lambda: self._commit(config, progress.step))
        if self.checkpoint and moved_to:
            self.checkpoint.open(moved_to)

    def _commit(self, config: Config, step: int) -> Path | None:
        """Return where the checkpoint is now, if it came from the mirror."""
        assert self._lock
        folder = self.folder
        source = self.checkpoint.folder if self.checkpoint else None
        self._check_not_meant_as_branch(config.name)
        with folder.writing():
            self._lock.announce(self.tokens[0])
            _mend_small_files(folder)
            own_files.adopt(folder)
            write_config(config, folder.config)
            folder.checkpoints.mkdir(exist_ok=True)
            keep_as_private(folder.checkpoints, [folder.config])
            if source and self._goes_to_named:
                self._apply_mirror(None)
                self._go_on_from(source, step)
                folder.update_identity(resumed_from=self._resume)
            else:
                self._apply_mirror(source)
                Attempts(folder).set_aside_after(step)
        self._fetch_lost()
        if self.mirror:
            self.mirror.wake()
        return folder.checkpoint(step) if self.is_from_mirror else None

    def keep_finished(self) -> None:
        """Accept a launch that has nothing to train. It only brings the folder and its mirror up to each other."""
        if self.mirror:
            own_files.adopt(self.folder)
            self._apply_mirror(None)
            self._fetch_lost()

    def _apply_mirror(self, checkpoint: Path | None) -> None:
        if self._restore:
            self._restore.apply(checkpoint)
        url = mirror_of(self._config)
        if url != read_object(self.folder.identity).get("mirror"):  # where other commands fetch from
            self.folder.update_identity(mirror=url)

    def _fetch_lost(self) -> None:
        steps = self.folder.checkpoint_steps()
        if self._restore and steps:
            with self._reading_mirror():
                head = Lineage.of(self.folder.checkpoint(steps[-1]))
                self._restore.fetch_lost(head, self._config.checkpoint.keep_best)

    @contextmanager
    def _reading_mirror(self) -> Iterator[None]:
        """A run that has a checkpoint of its own goes on through an outage."""
        assert self.mirror
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            if not self.folder.checkpoint_steps():
                raise RunError(
                    f"The mirror {mirror_of(self._config)} cannot be read: {told(error)}. It may hold this run, so the "
                    "run does not start over. Try again, check the URL and your credentials, or set "
                    "checkpoint.mirror=null."
                ) from None
            self._restore = None
            self.mirror.note_outage(error)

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
            self._look_at_mirror(url, may_resume)
        if self._resume.lower() not in ("auto", "never") and not self._has_gone_to_named():
            return self._named_checkpoint(verify)
        if self._restore:
            with self._reading_mirror():
                if newest := self._restore.newest(verify):
                    return newest
        newest = self._store.newest_whole(verify)
        self._check_nothing_is_lost(newest)
        return newest

    def _look_at_mirror(self, url: str, may_resume: bool) -> None:
        name = str(self._config.name)
        # Each has a connection of its own, since the mirror works in a thread.
        self.mirror = Mirror(RemoteRun(url, self.folder.config), name, self._config.checkpoint, self.folder)
        self._restore = restore = Restore(RemoteRun(url, self.folder.config), name, self.folder)
        self.mirror.damaged = restore.damaged
        with self._reading_mirror():
            restore.look()
        if restore.has_checkpoints() and not may_resume:
            raise InputError(
                f"The mirror {url} already holds a run, and train.resume is never. "
                "Give a new checkpoint.mirror, or set train.resume=auto to continue it."
            )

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
        mirrored = self._restore.identity if self._restore else {}
        noted = (mirrored | read_object(folder.identity)).get("resumed_from") == named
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
        folder = self.folder
        path = Path(self._resume).absolute()
        self._goes_to_named = True
        if self._restore and self._is_own(path) and not path.exists():
            with self._reading_mirror():
                if fetched := self._restore.fetch_unseen(path.name):
                    return fetched
        verified(path, verify)
        half_copied = read_object(folder.identity).get("parent", {}).get("checkpoint") == str(path)
        has_checkpoints = folder.checkpoint_steps() or (self._restore and self._restore.has_checkpoints())
        if has_checkpoints and not (self._is_own(path) or half_copied):
            raise InputError(
                f"{folder.path} has checkpoints of its own. Give a new run_dir to go on from {self._resume}."
            )
        return path

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.parent.resolve() == self.folder.checkpoints.resolve()

    def _go_on_from(self, source: Path, step: int) -> None:
        """Make `source` this folder's newest checkpoint, with the curve and the checkpoints that led to it."""
        attempts = Attempts(self.folder)
        if not self._is_own(source):
            keep_as_private(self.folder.checkpoints, [source])
            attempts.branch_from(source, self._config.checkpoint.keep_best)
        elif source.name == self.folder.checkpoint(step).name:
            attempts.go_back_to(step)
        else:
            attempts.take_up(source)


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
