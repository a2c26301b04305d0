"""One launch of a run, from a checked config to a result."""

import gc
from contextlib import ExitStack
from time import monotonic
from typing import Any

from runner.config.external.accelerate import check_process_count
from runner.config.schema import Config
from runner.runtime import console, environment
from runner.runtime.clock import Clock
from runner.runtime.errors import BuildAgain, InputError
from runner.runtime.stopping import catching_signals
from runner.setup.build import BuiltRun, build_run
from runner.setup.changes import keep_earlier_best
from runner.setup.fitting_size import fitting_size
from runner.setup.folder import LockedRunFolder
from runner.setup.hints import add_hint
from runner.setup.listeners import attach_listeners
from runner.setup.objects import GivenObjects
from runner.setup.session import enter_session
from runner.trainer.result import Result
from runner.trainer.trainer import Trainer


def launch(config: Config, given: GivenObjects, debug: bool, started_ago: float = 0.0) -> Result:
    """Join the other processes, lock the run folder, build a `Trainer` and run it. Collective.

    Args:
        config: Already checked.
        given: The objects that were handed to `fit`.
        debug: Whether to make a few steps in this process alone, in a temporary folder.
        started_ago: The seconds that the process has spent on starting, which count against `train.max_minutes`.
    """
    began = monotonic() - started_ago
    clock = Clock(started_ago)
    with ExitStack() as stack:
        if not debug:
            check_process_count()
            stack.enter_context(catching_signals())
        if config.guard.hang_seconds:  # NCCL would end the processes that are left before they have saved
            stack.enter_context(environment.setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        config, world = enter_session(config, stack, debug)
        locked = stack.enter_context(LockedRunFolder(config, world))
        while True:
            size = None  # of a micro-batch, once it is known
            try:
                is_searched = config.data.micro_batch_size == "auto" and not locked.checkpoint
                found_size = fitting_size(config, given, world, locked) if is_searched else None
                with ExitStack() as undo:
                    built = build_run(config, given, world, locked, clock, undo, found_size)
                    size = built.data.micro_batch_size
                    result = _train(built, given, locked, debug, undo)
                break
            except BuildAgain:
                del built
                clock = Clock(before=monotonic() - began)
                locked.find_newest()
            except Exception as error:
                add_hint(error, config.train, size)
                raise
            gc.collect()  # the device may have room for only one task
    world.on_main(locked.check_mirrored)  # nobody goes on before rank zero has written all and let go of the folder
    return result


def _train(built: BuiltRun, given: GivenObjects, locked: LockedRunFolder, debug: bool, undo: ExitStack) -> Result:
    trainer = built.trainer
    world = trainer.world
    summary = world.on_main(lambda: _summary_if_finished(built, locked))
    if summary:
        world.on_main(locked.keep_finished)
        console.say(
            f"{trainer.folder.path} finished at step {trainer.state.progress.step}. There is nothing to do. "
            "For a new run, give another name or run_dir."
        )
        trainer.checkpointer.check_best_is_kept()
        trainer.state.attributes.reapply()
        return _result(trainer, "finished", summary["metrics"])

    attach_listeners(built, given, debug, undo)
    # Until here, a refusal has left the run folder as it was.
    locked.commit(trainer.config, trainer.state.progress)
    if built.checkpoint and trainer.validation.started_afresh and world.is_main:
        keep_earlier_best(built.checkpoint, trainer.folder, trainer.config.checkpoint.keep_best)
    trainer.checkpointer.check_best_is_kept()
    trainer.fit()
    return _result(trainer, trainer.status, trainer.logger.latest)


def _summary_if_finished(built: BuiltRun, locked: LockedRunFolder) -> dict[str, Any] | None:
    """Return the summary of a run that has nothing left to do. It raises if that was for other inputs."""
    trainer = built.trainer
    summary = trainer.folder.read_summary()
    if not (built.checkpoint and trainer.is_at_end() and summary.get("status") == "finished"):
        return None
    if built.changes.stale_result:
        advice = "For a result with these, give a new name or run_dir. `lockstep eval` measures it on other data."
        raise InputError("\n".join([*built.changes.stale_result, f"That run has finished. {advice}"]))
    if summary.get("step") != trainer.state.progress.step or locked.is_from_mirror:
        return None
    return summary


def _result(trainer: Trainer, status: str, metrics: dict[str, float]) -> Result:
    if status == "finished":
        trainer.state.optimizer_modes.eval()  # so that the task is left with the weights to use
    loss = trainer.validation.scores.loss
    return Result(
        status=status,
        step=trainer.state.progress.step,
        run_dir=trainer.folder.path,
        metrics=dict(metrics),
        best=trainer.validation.best(),
        last_loss=loss.get("last"),
        best_loss=loss.get("best"),
        best_epoch=loss.get("best_epoch"),
        task=trainer.state.task,
        fingerprint=trainer.checkpointer.fingerprints.latest,
    )
