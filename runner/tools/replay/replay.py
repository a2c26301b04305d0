"""Training from the checkpoint before a step up to the line that covers it, in a scratch folder."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from runner.callbacks.trackers.tracker import Trackers
from runner.config.external.reconcile import reconcile
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.data.shards import ShardSampler
from runner.distributed.numerics import numerics
from runner.distributed.world import World, process_count
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import RunFolder
from runner.setup.check import check_code, is_lightning
from runner.setup.folder import LockedRunFolder
from runner.setup.listeners import attach_users_own
from runner.setup.objects import GivenObjects
from runner.tools.replay import findings
from runner.tools.replay.examiner import Examiner, Quit
from runner.tools.replay.record import Line, Record, gaps, is_training
from runner.trainer.run import Run
from runner.trainer.sync import Interrupted
from runner.trainer.trainer import Trainer

_NEVER = 10**9


def replay(run_dir: Path, step: int, overrides: Sequence[str], stop_in: int | None = None) -> Exit:
    """Replay `step`, and print what was found. `stop_in` is the micro-batch to run in the debugger."""
    record = Record(RunFolder.existing(run_dir), step)
    config = reconcile(_as_replayed(record.config(overrides, check_code), overrides), process_count())
    with ExitStack() as stack:
        world = stack.enter_context(World.joined(config.train, config.guard))
        source = world.on_main(record.checkpoint)
        scratch = world.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-replay-")))
        stack.enter_context(in_project(config))
        stack.enter_context(numerics(config.train, world.device))
        apart = {"run_dir": str(Path(scratch, "run")), "train.resume": str(source or "auto")}
        locked = stack.enter_context(LockedRunFolder(config.replacing(apart), world))
        return _Replay(config, GivenObjects(), world, locked, Clock(), stack).examine(record, stop_in)


def _as_replayed(config: Config, overrides: Sequence[str]) -> Config:
    with in_project(config):
        has_data = config.data.train is not None or is_lightning(config, GivenObjects())
    if config.task is None or not has_data:
        raise InputError(
            f"The task or the data of {config.run_dir} was handed to runner.fit, so the config cannot build it again. "
            "Name it, as in task._target_=... and data.train._target_=..."
        )
    changes: dict[str, Any] = {
        "checkpoint": {"every_minutes": _NEVER, "keep_best": 0},
        "train.max_minutes": None,
        "guard.max_skipped": _NEVER,
        "log.peak_tflops": None,
    }
    if process_count() == 1 and not any("train.strategy" in each for each in overrides):
        changes |= {"train.strategy": "ddp", "train.deepspeed": None, "train.offload": "none", "train.shard_size": None}
    return config.replacing(changes)


class _Reached(Exception):
    """The last step to replay has been made."""


class _Replay(Trainer):
    """The task's handlers and the user's callbacks run, since they may change the training. Trackers do not."""

    def examine(self, record: Record, stop_in: int | None) -> Exit:
        first, step = self.progress.step, record.step
        if self.total_steps and step > self.total_steps and not self.config.train.tokens:
            raise InputError(f"{record.folder.path} has {self.total_steps} steps. Give a --step up to that.")
        recorded = self.world.on_main(lambda: record.lines(after=first))
        logged_at = {line["step"] for line in recorded if is_training(line)}
        self._last, self.logger.is_due = max(step, *logged_at, 0), logged_at.__contains__
        self._lines: list[Line] = []
        examiner = self.strategy.probe = Examiner(self.strategy, self.progress, step, stop_in)
        self.train_step.register_gradient_hook(examiner.on_gradients)
        self.trackers = Trackers([])
        attach_users_own(self)
        self.run.on("on_log", self._note_line)
        console.say(findings.opening(first + 1, self._last, self.checkpoint, self.world, self.config))
        try:
            self._begin_run()
            with suppress(_Reached), self.clock.during("steps"):
                self._loop()
        except (Interrupted, Quit):
            return Exit.INTERRUPTED
        if self.progress.step < step:
            raise InputError(f"{record.folder.path} ends at step {self.progress.step}. Give a --step up to that.")
        if stop_in is not None and not examiner.has_stopped:
            console.warn(f"Step {step} runs no micro-batch {stop_in}, so there was nowhere to stop.")
        return self._conclude(record, recorded, examiner)

    def _conclude(self, record: Record, recorded: list[Line], examiner: Examiner) -> Exit:
        updates = findings.pooled(self.world.gather(examiner.updates))
        covered = max(
            (line["step"] for line in recorded if is_training(line) and line["step"] < record.step), default=0
        )
        ranks = None if isinstance(self.train_loader.sampler, ShardSampler) else record.launch.get("processes")
        exact = self.config.train.exact and all("fingerprint" in line for line in recorded if is_training(line))
        verdict = findings.Verdict(list(gaps(recorded, self._lines, exact)), exact, self.config.train.precision)
        sections = [
            findings.steps([each for each in updates if each.step > covered], record.step),
            *findings.step_in_detail([each for each in updates if each.step == record.step], record.step, ranks),
            verdict.told(record, self.world.device),
        ]
        console.say("".join(f"\n{each}\n" for each in sections if each).rstrip())
        return Exit.DONE if self.world.broadcast(verdict.holds) else Exit.FAILED

    def _note_line(self, run: Run) -> None:
        self._lines.append({**run.line, **({"fingerprint": self.logger.fingerprint} if is_training(run.line) else {})})

    def _after_step(self) -> None:
        super()._after_step()
        if self.progress.step >= self._last:
            raise _Reached
