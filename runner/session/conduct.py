"""One launch, from a config to a result."""

from contextlib import ExitStack, suppress
from typing import Any

from runner import console
from runner.assembly.claim import Claim
from runner.assembly.objects import Given
from runner.assembly.parts import Parts
from runner.assembly.restore import restore
from runner.backends.numerics import numerics
from runner.backends.world import World, process_count
from runner.checkpoint.entries import within
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import weights_in
from runner.checkpoint.weights import write_weights
from runner.clock import Clock
from runner.config.debug import for_debugging
from runner.config.schema import Config
from runner.config.targets import surroundings
from runner.events import Event
from runner.launch_settings.accelerate import check_process_count
from runner.launch_settings.reconcile import reconcile
from runner.result import Result
from runner.run import Run
from runner.seeds import generators_restored
from runner.session.advice import add_advice
from runner.session.listeners import attach_listeners
from runner.stopping import catching_signals
from runner.training.agreement import Interrupted
from runner.training.validation import UnknownMetric


def conduct(config: Config, given: Given, debug: bool, started_ago: float = 0.0) -> Result:
    clock = Clock(started_ago)
    with ExitStack() as stack:
        stack.enter_context(surroundings(config))
        stack.enter_context(generators_restored())
        if not debug:
            check_process_count()
            stack.enter_context(catching_signals())
        config = reconcile(config, 1 if debug else process_count())
        config = for_debugging(config) if debug else config
        world = World.join(config, alone=debug)
        stack.enter_context(numerics(config))
        claim = stack.enter_context(Claim(config, world))
        try:
            parts = Parts(config, given, world, claim, clock, stack)
            restore(parts)
            if summary := world.on_main(lambda: _summary_if_finished(parts)):
                console.say(
                    f"{parts.folder.path} finished at step {parts.progress.step}. There is nothing to do. "
                    "For a new run, give another name."
                )
                parts.journal.latest = summary["metrics"]
                return _result(parts, "finished")
            run = attach_listeners(parts, given, debug, stack)
            claim.commit(parts.config, parts.progress.step)
            _see_through(parts, run)
        except Exception as error:
            add_advice(error, config)
            raise
        result = _result(parts, run.status)
    world.barrier()  # nobody goes on before rank zero has written all and let go of the folder
    return result


def _see_through(parts: Parts, run: Run) -> None:
    try:
        parts.events.fire(Event.BEFORE_RUN)
        try:
            with parts.clock.during("steps"):
                parts.loop.run()
            _finish(parts)
            run.status = "finished"
        except Interrupted:
            parts.saver.save_now()
            run.status = "interrupted"
        except UnknownMetric:
            parts.saver.save_now()
            raise
        parts.events.fire(Event.AFTER_RUN)
        parts.journal.flush()
    except BaseException as error:
        run.status, run.exception = "failed", error
        with suppress(Exception):  # the first error is the one to show
            parts.events.fire(Event.ON_EXCEPTION)
        raise


def _finish(parts: Parts) -> None:
    parts.journal.log_training()  # these two are left to do only after an early stop
    parts.validation.run_if_due(is_last=True)
    parts.saver.save_now()
    parts.saver.save_final_weights()
    if parts.test_feeds:
        _test_best(parts)
    parts.journal.flush()


def _test_best(parts: Parts) -> None:
    folder, last_step = parts.folder, parts.progress.step
    kept = parts.world.on_main(folder.checkpoint_steps)
    best_step = next((step for step in parts.validation.ranked_steps() if step in kept), last_step)
    best, last = folder.checkpoint(best_step), folder.checkpoint(last_step)
    console.say(f"Testing {best.name}.")
    write_weights(parts.backend, weights_in(Checkpoint(best)), best)
    try:
        parts.journal.log(parts.evaluator.measure("test", parts.test_feeds))
    finally:
        write_weights(parts.backend, within(Checkpoint(last), "model/"), last)


def _summary_if_finished(parts: Parts) -> dict[str, Any] | None:
    summary, progress = parts.folder.read_summary(), parts.progress
    at_end = progress.stopped_early or parts.feed.exhausted(progress)
    finished = summary.get("status") == "finished" and summary.get("step") == progress.step
    return summary if parts.checkpoint and at_end and finished else None


def _result(parts: Parts, status: str) -> Result:
    loss = parts.validation.record.loss
    return Result(
        status=status,
        step=parts.progress.step,
        run_dir=parts.folder.path,
        metrics=dict(parts.journal.latest),
        best=parts.validation.best(),
        last_loss=loss.get("last"),
        best_loss=loss.get("best"),
        best_epoch=loss.get("best_epoch"),
        task=parts.task,
    )
