"""One launch of a run: the loop runs until the run ends or is asked to stop."""

import gc
from contextlib import ExitStack, closing, suppress
from time import monotonic
from typing import Any

import torch

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import weights_in
from runner.config.external.accelerate import check_process_count
from runner.config.external.reconcile import reconcile
from runner.config.load import for_debugging
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.data.batch import SyncedBatch
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.numerics import numerics
from runner.distributed.world import World, process_count
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.events import Event
from runner.runtime.seeds import generators_restored
from runner.runtime.stopping import catching_signals
from runner.setup.changes import keep_earlier_best
from runner.setup.first_forward import shape_like
from runner.setup.folder import LockedRunFolder
from runner.setup.listeners import attach_listeners
from runner.setup.messages import add_hint
from runner.setup.objects import GivenObjects
from runner.setup.parts import Parts
from runner.setup.ranks import check_same_config
from runner.trainer.fingerprints import Drifted
from runner.trainer.result import Result
from runner.trainer.sync import AgreedError, Interrupted, Request

_CPU = torch.device("cpu")


def train(config: Config, given: GivenObjects, debug: bool, started_ago: float = 0.0) -> Result:
    """Join the other processes, lock the run folder, and run a `Trainer`.

    Args:
        config: Already checked.
        given: The objects that were handed to `fit`.
        debug: Whether to make a few steps in this process alone, in a temporary folder.
        started_ago: The seconds that the process has spent on starting, which count against `train.max_minutes`.
    """
    clock, began = Clock(started_ago), monotonic() - started_ago
    with ExitStack() as stack:
        stack.enter_context(in_project(config))
        stack.enter_context(generators_restored())
        if not debug:
            check_process_count()
            stack.enter_context(catching_signals())
        config = reconcile(config, 1 if debug else process_count())
        config = for_debugging(config) if debug else config
        world = stack.enter_context(World.joined(config.train, config.guard, alone=debug))
        check_same_config(config, world)
        stack.enter_context(numerics(config.train, world.device))
        locked = stack.enter_context(LockedRunFolder(config, world))
        while True:
            try:
                with ExitStack() as launch:
                    result = Trainer(config, given, world, locked, clock, launch).fit(debug)
                break
            except Drifted:
                clock = Clock(before=monotonic() - began)
                locked.find_newest()
            except Exception as error:
                add_hint(error, config.train.strategy)
                raise
            gc.collect()  # the device may have room for only one task
    world.on_main(locked.check_mirrored)  # nobody goes on before rank zero has written all and let go of the folder
    return result


class Trainer(Parts):
    """Runs the loop over a launch's parts."""

    def fit(self, debug: bool) -> Result:
        """Train to the end, or until the processes agree to stop."""
        if summary := self.world.on_main(self._summary_if_finished):
            self.world.on_main(self._locked.keep_finished)
            console.say(
                f"{self.folder.path} finished at step {self.progress.step}. There is nothing to do. "
                "For a new run, give another name or run_dir."
            )
            self.checkpointer.check_best_is_kept()
            self._settings.start()
            return self._result("finished", summary["metrics"])
        self.trackers = attach_listeners(self, self._given.callbacks, debug, self._stack)
        self._commit()
        self.checkpointer.check_best_is_kept()
        try:
            self._begin_run()
            self.status = self._train_and_test()
            self.events.fire(Event.AFTER_RUN)
            self.logger.flush()
        except BaseException as error:
            self.status, self.exception = "failed", error
            with suppress(Exception):  # the first error is the one to show
                self.events.fire(Event.ON_EXCEPTION)
            raise
        return self._result(self.status, self.logger.latest)

    # The loop

    def _begin_run(self) -> None:
        self.events.fire(Event.BEFORE_RUN)
        for switches in (self.strategy.freezing, self._modes, self._settings):
            switches.start()
        self.check_test_sets()

    def _loop(self) -> None:
        self._after_step()  # the last launch may have been stopped in the middle of a validation
        with closing(self.train_loader.starting_at(self.progress)) as batches:
            while not self.train_loader.exhausted(self.progress) and not self.progress.stopped_early:
                begins_epoch = self.progress.between_epochs
                if begins_epoch:  # its handlers may change the data, so they come before the batch is read
                    self.sync.sync()
                    if self._is_asked_to_stop():
                        break
                    self._begin_epoch()
                self.batch = self.sync.sync_batch(next(batches))  # the step's one collective on the host
                if not begins_epoch and self._is_asked_to_stop():
                    break
                self._step(self.batch)
                self._after_step()

    def _is_asked_to_stop(self) -> bool:
        """Whether the last sync ends the run as finished. It raises `Interrupted` if it ends only the launch."""
        self.progress.stopped_early |= self.sync.consume(Request.FINISH)
        self.sync.raise_if_interrupted()
        return self.progress.stopped_early

    def _begin_epoch(self) -> None:
        self.progress.begin_epoch()
        self.train_loader.set_epoch(self.progress.epoch)
        self._fire_between_epochs(Event.BEFORE_EPOCH)

    def _fire_between_epochs(self, event: Event) -> None:
        """A resume does not fire it again, so what its handlers change is noted."""
        with self.train_loader.watching(), self._settings.watching():
            self.events.fire(event)

    def _step(self, batch: SyncedBatch) -> None:
        progress, own = self.progress, batch.local
        self._follow_token_budget(batch.weight)
        self.events.fire(Event.BEFORE_STEP)
        self.train_step(batch)
        progress.advance(own.samples, batch.weight, own.cursor, self.train_loader.ends_epoch(own, progress))
        self.logger.after_step(is_last=self.train_loader.exhausted(progress))
        self.events.fire(Event.AFTER_STEP)

    def _after_step(self) -> None:
        if self.progress.settled:
            return
        self._validate_if_due(is_last=self.train_loader.exhausted(self.progress))
        self.progress.stopped_early |= self.sync.consume(Request.FINISH)  # which validation's syncs may have brought
        self.schedules.advance(self.progress, self.validation.monitored)
        if self.progress.epoch_done:
            self._fire_between_epochs(Event.AFTER_EPOCH)
        self.progress.settled = True
        self.logger.flush()
        self.checkpointer.save_if_due()

    def _validate_if_due(self, is_last: bool) -> None:
        if not self.validation.is_due(is_last):
            return
        if self._val_loaders:
            self.checkpointer.save_before_first_validation()
        with self._modes.validating():
            self.validation.run()

    # How a launch ends

    def _train_and_test(self) -> str:
        try:
            with self.clock.during("steps"):
                self._loop()
            self._finish()
        except Interrupted:
            self.checkpointer.save_now()
            return "interrupted"
        except Exception as error:
            if isinstance(error, AgreedError) or (self.world.size == 1 and self.validation.is_under_way):
                with suppress(Exception):  # the first error is the one to show
                    self.checkpointer.save_now()
            raise
        return "finished"

    def _finish(self) -> None:
        # After an early stop, the last training line and the last validation are still to do.
        self.logger.log_training()
        self._validate_if_due(is_last=True)
        self.checkpointer.save_now()
        self.checkpointer.save_final_weights()
        if self._test_loaders:
            self._test_best()
        self.logger.flush()

    def _test_best(self) -> None:
        device = self.world.device
        last = Checkpoint(self.folder.checkpoint(self.progress.step), device)
        ranked = self.validation.ranked_steps()
        path = with_shared_checksums(
            self.world, lambda verify: store.best_whole(self.folder, ranked, last.folder, verify)
        )
        console.say(f"Testing {path.name}.")
        best = Checkpoint(path, device)
        shape_like(self.task, best, device)
        self.strategy.load_state_dict(weights_in(best), path)
        try:
            with self._settings.as_in(best):
                self.logger.log(self.evaluator.measure("test", self._test_loaders))
        finally:
            shape_like(self.task, last, device)
            self.strategy.load_state_dict(within(last.unread, "model/"), last.folder)

    def _commit(self) -> None:
        self._locked.commit(self.config, self.progress)
        if self.checkpoint and self.validation.started_afresh and self.world.is_main:
            keep_earlier_best(self.checkpoint, self.folder, self.config.checkpoint.keep_best)

    def _summary_if_finished(self) -> dict[str, Any] | None:
        """Return the summary of a run that has nothing left to do. It raises if that was for other inputs."""
        summary, progress = self.folder.read_summary(), self.progress
        at_end = progress.stopped_early or self.train_loader.exhausted(progress)
        if not (self.checkpoint and at_end and summary.get("status") == "finished"):
            return None
        if self._changes.stale_result:
            advice = "For a result with these, give a new name or run_dir. `lockstep eval` measures it on other data."
            raise InputError("\n".join([*self._changes.stale_result, f"That run has finished. {advice}"]))
        return summary if summary.get("step") == progress.step and not self._locked.is_from_mirror else None

    def _result(self, status: str, metrics: dict[str, float]) -> Result:
        if status == "finished":
            self._optimizer_modes.eval()  # so that the task is left with the weights to use
        loss = self.validation.record.loss
        return Result(
            status=status,
            step=self.progress.step,
            run_dir=self.folder.path,
            metrics=dict(metrics),
            best=self.validation.best(),
            last_loss=loss.get("last"),
            best_loss=loss.get("best"),
            best_epoch=loss.get("best_epoch"),
            task=self.task,
            fingerprint=self.fingerprints.latest,
        )
