"""Training from the checkpoint before a step up to the line that covers it, in a scratch folder."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from runner.callbacks.completions import describe
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.config.values import step_range
from runner.data.shards import ShardSampler
from runner.distributed.join import process_count
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import RunFolder
from runner.setup.build import BuiltRun, build_run
from runner.setup.check import check_code, is_lightning
from runner.setup.folder import LockedRunFolder
from runner.setup.listeners import attach_only_users
from runner.setup.objects import GivenObjects
from runner.setup.session import enter_session, for_these_processes
from runner.tools.replay import findings
from runner.tools.replay.examiner import Examiner, Quit
from runner.tools.replay.record import Line, RecordedStep, gaps, is_training
from runner.trainer.run import Run
from runner.trainer.sync import Interrupted
from runner.trainer.trainer import Trainer

_NEVER = 10**9


def replay(run_dir: Path, step: int, overrides: Sequence[str], stop_in: int | None = None) -> Exit:
    """Replay `step`, and print what was found. `stop_in` is the micro-batch to run in the debugger."""
    record = RecordedStep(RunFolder.existing(run_dir), step)
    callers_folder = Path.cwd()
    with ExitStack() as stack:
        config, world = enter_session(_as_replayed(record.config(overrides, check_code), overrides), stack)
        with chdir(callers_folder):
            source = world.on_main(record.checkpoint)
        scratch = world.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-replay-")))
        elsewhere = {"run_dir": str(Path(scratch, "run")), "train.resume": str(source or "auto")}
        locked = stack.enter_context(LockedRunFolder(config.replacing(elsewhere), world))
        return _examine(build_run(config, GivenObjects(), world, locked, Clock(), stack), record, stop_in)


def _as_replayed(config: Config, overrides: Sequence[str]) -> Config:
    """Return the run's config, with nothing that would save or stop on the way."""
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
        "guard.max_skipped_share": 1,
        "log.peak_tflops": None,
    }
    if process_count() == 1 and not any("train.strategy" in override for override in overrides):
        changes |= {"train.strategy": "ddp", "train.deepspeed": None, "train.offload": "none", "train.shard_size": None}
    return for_these_processes(config).replacing(changes)


def _examine(built: BuiltRun, record: RecordedStep, stop_in: int | None) -> Exit:
    """Make the steps again. The task's handlers and the user's callbacks run, since they may change the training."""
    trainer = built.trainer
    state = trainer.state
    total_steps = state.length.total_steps
    if total_steps and record.step > total_steps and not state.length.is_estimated:
        raise InputError(f"{record.folder.path} has {total_steps} steps. Give a --step up to that.")

    first_step = state.progress.step + 1
    recorded = trainer.world.on_main(lambda: record.lines(after=state.progress.step))
    logged_steps = {line["step"] for line in recorded if is_training(line)}
    last_step = max([record.step, *logged_steps])
    trainer.logger.is_due = logged_steps.__contains__
    examiner = Examiner(state.engine, state.progress, record.step, stop_in)
    state.engine.observers.append(examiner)
    trainer.train_step.skip_steps += map(step_range, record.folder.read_summary().get("rolled_back", []))
    replayed: list[Line] = []

    def note_line(run: Run) -> None:
        line: dict[str, Any] = dict(run.line)
        if is_training(line):
            line["fingerprint"] = trainer.logger.fingerprint
        replayed.append(line)

    attach_only_users(built).on("on_log", note_line)
    console.say(findings.opening(first_step, last_step, built.checkpoint, trainer.world, trainer.config))
    try:
        trainer.begin()
        trainer.run_steps(until=last_step)
    except (Interrupted, Quit):
        return Exit.INTERRUPTED

    if state.progress.step < record.step:
        raise InputError(f"{record.folder.path} ends at step {state.progress.step}. Give a --step up to that.")
    if stop_in is not None and not examiner.has_stopped:
        console.warn(f"Step {record.step} runs no micro-batch {stop_in}, so there was nowhere to stop.")
    return _report(trainer, record, first_step, recorded, replayed, examiner)


def _report(
    trainer: Trainer,
    record: RecordedStep,
    first_step: int,
    recorded: list[Line],
    replayed: list[Line],
    examiner: Examiner,
) -> Exit:
    """Print the findings, and return whether the replay matched the run's own lines. Collective."""
    world = trainer.world
    train = trainer.config.train
    training_lines = [line for line in recorded if is_training(line)]
    last_line_before = max((line["step"] for line in training_lines if line["step"] < record.step), default=0)
    is_split_alike = record.launch.get("parallel", "") == str(train.parallel)
    is_exact = train.exact and is_split_alike and all("fingerprint" in line for line in training_lines)
    added_in_order = is_exact and record.may_have_added_in_order(first_step)
    is_exact = is_exact and not added_in_order
    verdict = findings.Verdict(list(gaps(recorded, replayed, is_exact)), is_exact, train.precision, added_in_order)

    updates = findings.pooled(world.gather(examiner.updates)[:: world.data.stride])
    of_line = [update for update in updates if update.step > last_line_before]
    of_step = [update for update in updates if update.step == record.step]
    processes = None if isinstance(trainer.loader.sampler, ShardSampler) else record.launch.get("processes")
    completions = sorted(item for of_rank in world.gather(examiner.completions) for item in of_rank.items())
    sections = [
        findings.steps(of_line, record.step),
        *findings.step_in_detail(of_step, record.step, processes),
        *(f"Rewards and answers of micro-batch {number}:\n{describe(answers)}" for number, answers in completions),
        verdict.told(record, world.device),
    ]
    console.say("".join(f"\n{section}\n" for section in sections if section).rstrip())
    return Exit.DONE if world.broadcast(verdict.holds) else Exit.FAILED
