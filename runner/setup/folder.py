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
from runner.checkpoint.remote import RemoteRun, describe_error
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
    """Holds the config's run folder for one launch, and finds the checkpoint that the launch goes on from.

    It is a context manager, and entering it is collective. Only rank zero has the lock and the mirror.

    Attributes:
        folder: The run folder.
        checkpoint: The checkpoint to go on from, or None for a new run.
        mirror: The run's backup, if it has one and this is rank zero.
        tokens: The names by which a request to stop may mean this launch.
    """

    def __init__(self, config: Config, world: World) -> None:
        self.folder = RunFolder(run_dir_of(config))
        self.checkpoint: Checkpoint | None = None
        self.mirror: Mirror | None = None
        job = environment.job()
        self.tokens = environment.job_tokens(job) if job else [secrets.token_hex(8)]

        self._config = config
        self._world = world
        self._resume = config.train.resume
        self._store = CheckpointStore(self.folder)
        self._lock: RunLock | None = None
        self._restore: Restore | None = None
        self._created: list[Path] = []  # the folders that this launch made, the innermost first
        self._goes_to_named = False  # whether this is the launch in which the path in train.resume applies
        self._progress: Progress | None = None  # once the launch is accepted
        self._mirror_lacks: str | None = None  # once the launch has ended

    def __enter__(self) -> Self:
        try:
            self._world.on_main(self._take)
            self._check_visible_to_all()
            self._open(with_shared_checksums(self._world, self._find_checkpoint))
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def find_newest(self) -> None:
        """Take the newest checkpoint, for another launch in this process. Collective."""
        path = with_shared_checksums(self._world, self._store.newest_whole)
        self._goes_to_named = False
        self._restore = None
        self._open(path)

    def _open(self, path: Path | None) -> None:
        self.checkpoint = Checkpoint(path, self._world.device) if path else None

    @property
    def is_branching(self) -> bool:
        """Whether the checkpoint to go on from is another run's, and not this run's own or a backup of it."""
        if not self.checkpoint or self._is_own(self.checkpoint.folder):
            return False
        return bool(self.checkpoint["about"]["config"]["run_dir"] != self._config.run_dir)

    @property
    def is_from_mirror(self) -> bool:
        """Whether the checkpoint to go on from is a download that the folder does not have yet."""
        if not self.checkpoint:
            return False
        return self.checkpoint.folder.name.startswith(FETCHED)

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.parent.resolve() == self.folder.checkpoints.resolve()

    # Taking the folder

    def _take(self) -> None:
        path = self.folder.path
        with self.folder.writing():
            self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            own_files.check_own(self.folder)
            self._lock = RunLock(self.folder)
            if not self._has_finished():  # a finished run must stay just as it is
                self._lock.announce(self.tokens[0])

    def _has_finished(self) -> bool:
        return self.folder.read_summary().get("status") == "finished"

    def _check_visible_to_all(self) -> None:
        """Raise unless every machine sees a file that rank zero makes in the run folder. Collective."""
        world = self._world
        is_one_machine = world.size == 1 or environment.local_world_size() in (None, world.size)
        if is_one_machine:
            return
        token = world.broadcast(secrets.token_hex(8))
        probe = self.folder.path / f".probe-{token}"
        world.on_main(probe.touch)
        blind_host = None if _appears_soon(probe) else socket.gethostname()
        blind_hosts = {host for host in world.gather(blind_host) if host}
        world.on_main(probe.unlink)
        if blind_hosts:
            raise InputError(
                f"The run folder {self.folder.path} is not visible on {', '.join(sorted(blind_hosts))}. "
                "Put run_dir on a file system that all nodes share."
            )

    # Finding the checkpoint, on rank zero

    def _find_checkpoint(self, verify: Verify) -> Path | None:
        self._store.recover()
        mode = self._resume.lower()
        may_resume = mode != "never" or _is_same_command_again()
        if not may_resume:
            self._check_unused()
        url = mirror_of(self._config)
        if url:
            self._look_at_mirror(url, may_resume)

        if mode not in ("auto", "never"):
            if not self._has_gone_to_named():
                return self._named_checkpoint(verify)
            console.say(
                f"This run has already gone on from {self._resume}, so it continues from its newest checkpoint. "
                "`lockstep rewind` goes back again."
            )
        if self._restore:
            with self._reading_mirror():
                newest = self._restore.newest(verify)
                if newest:
                    return newest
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

    def _look_at_mirror(self, url: str, may_resume: bool) -> None:
        name = str(self._config.name)
        # Each has a connection of its own, since the mirror works in a thread.
        self.mirror = Mirror(RemoteRun(url, self.folder.config), name, self._config.checkpoint, self.folder)
        restore = Restore(RemoteRun(url, self.folder.config), name, self.folder)
        self._restore = restore
        self.mirror.damaged = restore.damaged
        with self._reading_mirror():
            restore.look()
        if restore.has_checkpoints() and not may_resume:
            raise InputError(
                f"The mirror {url} already holds a run, and train.resume is never. "
                "Give a new checkpoint.mirror, or set train.resume=auto to continue it."
            )

    @contextmanager
    def _reading_mirror(self) -> Iterator[None]:
        """Handle an outage of the mirror: a run that has a checkpoint of its own goes on, and any other is refused."""
        assert self.mirror
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            if not self.folder.checkpoint_steps():
                raise RunError(
                    f"The mirror {mirror_of(self._config)} cannot be read: {describe_error(error)}. It may hold this "
                    "run, so the run does not start over. Try again, check the URL and your credentials, or set "
                    "checkpoint.mirror=null."
                ) from None
            self._restore = None
            self.mirror.note_outage(error)

    def _has_gone_to_named(self) -> bool:
        """Return whether an earlier launch went to the checkpoint in train.resume.

        A run goes there only once. Else every requeue would undo the work since.
        """
        folder = self.folder
        identity = folder.read_identity()
        if self._restore:
            identity = self._restore.identity | identity
        if identity.get("resumed_from") == self._resume:
            return True
        if not folder.checkpoint_steps():
            return False
        return any(line.get("resume") == self._resume for line in read_lines(folder.history))

    def _named_checkpoint(self, verify: Verify) -> Path:
        """Return the checkpoint in train.resume. One of the run's own is fetched if only the mirror has it."""
        folder = self.folder
        path = Path(self._resume).absolute()
        self._goes_to_named = True
        if self._restore and self._is_own(path) and not path.exists():
            with self._reading_mirror():
                fetched = self._restore.fetch_hidden(path.name)
                if fetched:
                    return fetched
        verified(path, verify)

        parent = folder.read_identity().get("parent", {})
        is_half_copied = parent.get("checkpoint") == str(path)  # by a launch that was killed as it branched
        if self._has_any_checkpoint() and not (self._is_own(path) or is_half_copied):
            raise InputError(
                f"{folder.path} has checkpoints of its own. Give a new run_dir to go on from {self._resume}."
            )
        return path

    def _has_any_checkpoint(self) -> bool:
        if self._restore and self._restore.has_checkpoints():
            return True
        return bool(self.folder.checkpoint_steps())

    def _check_nothing_is_lost(self, newest: Path | None) -> None:
        """Refuse to start over where a run has lost all of its checkpoints, and warn if it has lost its newest."""
        folder = self.folder
        steps = []
        for line in read_lines(folder.history):
            if line.get("event") in ("start", "save", "rewind"):
                steps.append(line.get("step", 0))
        has_saved = folder.read_identity().get("has_saved") or any(steps)
        has_ended = folder.read_summary().get("status") in ("finished", "interrupted")
        if newest is None and (has_saved or has_ended):
            caution = ""
            if any(folder.path.glob("model*.safetensors")):
                caution = ", which still holds the final weights"
            raise InputError(
                f"{folder.path} holds a run whose checkpoints are gone from {folder.checkpoints}. Put them back, or "
                f"name one elsewhere in train.resume. To start over, give a new run_dir, or delete this one{caution}."
            )
        if steps and steps[-1] > max(folder.checkpoint_steps(), default=0):
            console.warn(f"{folder.checkpoint(steps[-1])} is gone, so the run goes on from an earlier checkpoint.")

    # Accepting the launch

    def commit(self, config: Config, progress: Progress) -> None:
        """Accept the launch, which goes on from `progress`. Only from here on is the folder changed. Collective."""
        self._progress = progress
        moved_to = self._world.on_main(lambda: self._commit(config, progress.step))
        if self.checkpoint and moved_to:
            self.checkpoint.open(moved_to)

    def _commit(self, config: Config, step: int) -> Path | None:
        """Make the folder that of a run at `step`. Return where the checkpoint is now, if it came from the mirror."""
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

    def _check_not_meant_as_branch(self, name: str | None) -> None:
        """Refuse a new name with one of the run's own checkpoints, since the run would go back in place.

        A new name chooses a new folder only if the config has no `run_dir`, and a run's own config has one.
        """
        checkpoint = self.checkpoint
        if not (checkpoint and self._goes_to_named and self._is_own(checkpoint.folder)):
            return
        if checkpoint["about"]["config"]["name"] != name:
            raise InputError(
                f"name is {name}, but run_dir is still {self.folder.path}, which would go back to "
                f"{checkpoint.folder.name} in place. For a branch, give a new run_dir too. "
                "To go back in place, use `lockstep rewind`."
            )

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

    def _apply_mirror(self, checkpoint: Path | None) -> None:
        """Bring the folder in line with the mirror, and note the mirror's URL, from which other commands fetch."""
        if self._restore:
            self._restore.apply(checkpoint)
        url = mirror_of(self._config)
        if url != self.folder.read_identity().get("mirror"):
            self.folder.update_identity(mirror=url)

    def _fetch_lost(self) -> None:
        steps = self.folder.checkpoint_steps()
        if self._restore and steps:
            with self._reading_mirror():
                head = Lineage.of(self.folder.checkpoint(steps[-1]))
                self._restore.fetch_lost(head, self._config.checkpoint.keep_best)

    # Letting go

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._lock:
            return
        try:
            if self._restore:
                self._restore.discard()
            failed_in_training = isinstance(error, Exception) and self._has_trained()
            if self.mirror and (error is None or failed_in_training):
                self._close_mirror(self.mirror, has_failed=error is not None)
        finally:
            if self.mirror:
                self.mirror.abandon()
            self._lock.release()
        if error and self._created and not self._is_worth_keeping(error):
            own_files.remove_unused(self.folder, self._created)

    def check_mirrored(self) -> None:
        """After the launch, raise if the run has finished and its mirror lacks some of it."""
        if self._mirror_lacks:
            raise RunError(f"The run has finished, and is whole in {self.folder.path}. {self._mirror_lacks}")

    def _close_mirror(self, mirror: Mirror, has_failed: bool) -> None:
        """Wait for the mirror to catch up, and tell of what it still lacks."""
        seconds = self._config.checkpoint.mirror_seconds
        is_finished = not has_failed and self._has_finished()
        # A job that is to requeue itself must end before its time limit, and a failed run may be due a restart.
        if has_failed or (environment.job() and not is_finished):
            seconds = min(seconds, self._config.slurm.warning_seconds / 3)
        lack = mirror.close(seconds)
        if is_finished:
            self._mirror_lacks = lack
        elif lack:
            console.warn(lack)

    def _has_trained(self) -> bool:
        return self._progress is not None and self._progress.step > 0

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """Return whether a new folder stays after an error. It goes if the launch was refused before its first step."""
        has_crashed = self.folder.summary.exists() and not isinstance(error, InputError)
        return has_crashed or self._has_trained()


def _is_same_command_again() -> bool:
    """Return whether this launch is a restart by the launcher or a requeue by SLURM."""
    if environment.restart_count():
        return True
    return bool(environment.job() and environment.requeue_count())


def _appears_soon(path: Path) -> bool:
    """Wait a little for a file that another machine has made, and return whether it is there."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            list(path.parent.iterdir())  # refreshes what NFS has cached
    return path.exists()


def _mend_small_files(folder: RunFolder) -> None:
    """Drop what is torn, and warn of it. None of these files decides alone what the run does, and all come back."""
    for path in (folder.identity, folder.summary, folder.job):
        if path.exists() and not read_object(path):
            console.warn(f"{path} is torn, so what it held is lost. The run goes by its checkpoints.")
            path.unlink()
    if not folder.history.exists():
        return
    lines = folder.history.read_bytes().splitlines(keepends=True)
    whole_lines = [line for line in lines if parse_line(line)]
    if len(whole_lines) < len(lines):
        console.warn(f"{folder.history} has a torn line, which is left out. The run goes by its checkpoints.")
        write_atomically(folder.history, b"".join(whole_lines))
