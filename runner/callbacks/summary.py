"""summary.json: where a run stands, for people and for `lockstep status`."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from time import monotonic
from typing import Any

from runner.config.values import joined_steps
from runner.runtime.events import Callback
from runner.runtime.run_folder import read_lines, read_object
from runner.trainer.run import Run
from runner.trainer.trainer import Trainer

_REFRESH_SECONDS = 1.0


class Summary(Callback):
    """Rewrites summary.json about once a second, from a thread of its own."""

    def __init__(self, trainer: Trainer) -> None:
        self._folder = trainer.folder
        self._validation = trainer.validation
        self._skips = trainer.logger.skips
        self._account = trainer.logger.throughput.account
        self._sync = trainer.sync
        self._going_back = trainer.going_back
        self._fingerprints = trainer.checkpointer.fingerprints
        self._length = trainer.state.length
        self._restarts = 0
        self._parent: dict[str, Any] | None = None
        self._due_at = 0.0
        self._writer = ThreadPoolExecutor(1, "lockstep-summary")  # a shared file system may take seconds to answer
        self._queued: list[Future[None]] = []

    def before_run(self, run: Run) -> None:
        self._parent = read_object(self._folder.identity).get("parent")
        self._restarts = self._count_restarts()
        self._refresh(run)
        self._flush()

    def after_step(self, run: Run) -> None:
        if monotonic() >= self._due_at:
            self._refresh(run)

    def before_save(self, run: Run) -> None:
        self._refresh(run)

    def on_log(self, run: Run) -> None:
        if run.status != "running":  # logged by a handler of after_run
            self._refresh(run)
            self._flush()

    def after_run(self, run: Run) -> None:
        self._flush()
        if run.is_main:
            self._folder.write_summary(self.of(run))

    def on_exception(self, run: Run) -> None:
        self._flush()
        # Any rank may write it: rank zero could be waiting for this one until it is killed.
        if run.status == "pruned" and run.is_main:  # with all that it has measured
            self._folder.write_summary(self.of(run))
        self._folder.mark_failed(f"{type(run.exception).__name__}: {run.exception}", run.status)

    def close(self) -> None:
        self._writer.shutdown()

    def _count_restarts(self) -> int:
        """Return the number of launches before this one, by the history or the last summary, whichever knows more."""
        starts = [line for line in read_lines(self._folder.history) if line.get("event") == "start"]
        by_history = len(starts) - 1  # it has this launch's start too
        by_summary = self._folder.read_summary().get("restarts", -1) + 1
        return int(max(by_history, by_summary))

    def _refresh(self, run: Run) -> None:
        """Queue a write of the summary, in place of any that has not begun."""
        self._due_at = monotonic() + _REFRESH_SECONDS
        if not run.is_main:
            return
        for write in self._queued:
            write.cancel()
        self._queued = [write for write in self._queued if not write.done()]
        self._queued.append(self._writer.submit(self._write, self.of(run)))

    def _write(self, summary: dict[str, Any]) -> None:
        with suppress(OSError):  # a full disk is reported by the saves
            self._folder.write_summary(summary, durable=False)

    def _flush(self) -> None:
        wait(self._queued)

    def of(self, run: Run) -> dict[str, Any]:
        """Return the summary of the run as it stands."""
        fingerprint = self._fingerprints.latest
        return {
            "status": run.status,
            "signalled": self._sync.signalled,
            "step": run.step,
            "epoch": run.epoch,
            "total_steps": run.total_steps,
            "work_left": self._length.work_left(),
            "best": self._validation.best(),
            "monitor": self._validation.monitor,
            "metrics": dict(run.metrics),
            "fingerprint": fingerprint,
            "fingerprint_step": self._fingerprints.step if fingerprint else None,
            "skipped": self._skips.count,
            "rolled_back": joined_steps(self._going_back.rolled_back),
            "restarts": self._restarts,
            "parent": self._parent,
            "seconds": {phase: round(seconds, 3) for phase, seconds in self._account.seconds().items()},
            "goodput": round(self._account.goodput(), 4),
        }
