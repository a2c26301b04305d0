"""Calls the hooks of a LightningModule and of its callbacks, at the points of a run where Lightning would."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.callbacks.lightning.effects import Effects
from runner.callbacks.lightning.readers import BATCH_HOOKS
from runner.callbacks.lightning.saved_state import SavedState
from runner.callbacks.lightning.sums import Call
from runner.callbacks.lightning.totals import Totals
from runner.callbacks.lightning.updates import Updates
from runner.checkpoint.format import Checkpoint
from runner.data.nested import map_leaves, tensors_in
from runner.distributed.engine import Engine
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.attributes import content_of, is_storable
from runner.runtime.copies import has_same_values, sample_of
from runner.runtime.errors import InputError
from runner.runtime.events import Event
from runner.runtime.progress import Progress
from runner.runtime.seeds import seed_handlers, seed_host_and_device
from runner.runtime.torch_internals import version_of
from runner.tasks import Lightning
from runner.tasks.lightning.checkpoint_hooks import KEPT_AS
from runner.tasks.lightning.logs import warn_once
from runner.tasks.lightning.names import WORDS, is_from_lightning, names_used
from runner.tasks.outputs import Term
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.run import Run
from runner.trainer.state import TrainState
from runner.trainer.task_hooks import TaskHooks

_START_HOOKS = ("on_fit_start", "on_train_start")
_READ_NO_BATCH = ("ModelCheckpoint", "WeightAveraging", "Timer")


def hooks_for(task: nn.Module, engine: Engine, world: World) -> TaskHooks:
    """Return the hooks of a task. They do nothing, unless it is a `Lightning`."""
    if isinstance(task, Lightning):
        return LightningHooks(task, engine, world)
    return TaskHooks()


class LightningHooks(TaskHooks, Observer):
    """Calls the hooks, and passes on what they log.

    Every process calls every hook. Those of a training batch come once for each step.
    """

    def __init__(self, task: Lightning, engine: Engine, world: World) -> None:
        self._host = task.host
        self._situation = task.host.situation
        self._logs = task.host.logs
        self._engine = engine
        self._world = world
        self._effects = Effects(task.host, world, self._try_step)
        self._updates = Updates(task.host, engine, world)
        self._saved = SavedState(task.host, self._effects, world)
        self._totals = Totals(task.host, world)
        self._situation.link = self._updates
        self._host.around_step = self._around_step
        self.stepper = self._updates.stepper
        self.is_validation_due = self._is_validation_due
        self.reads_first_weights = task.host.has(*_START_HOOKS)
        self._has_started = False
        self._ends_epoch = False
        self._first_of_group: int | None = None  # the number of the first of an evaluation's whole batches

    def close(self) -> None:
        self._effects.close()
        self._host.close()

    # The module's steps

    @contextmanager
    def _around_step(self, batch: Any) -> Iterator[None]:
        situation = self._situation
        micro = self._engine.current
        situation.step_samples = micro.weight if micro else None
        situation.is_batch_cut = self._engine.is_batch_cut
        if micro and situation.split == "train":
            situation.batch_number = self._batch_number(micro.index // situation.former.processes)
        elif micro and self._first_of_group is not None:
            situation.batch_number = self._first_of_group + micro.index
        call = Call(situation.split, batch, situation.batch_number, situation.set_number)
        with self._effects.of_step(call, micro.index if micro else None), self._updates.around_training_step():
            yield

    def _batch_number(self, accumulated: int, steps_back: int = 0) -> int:
        """Return Lightning's `batch_idx` for the batch that follows this many others in a step."""
        situation = self._situation
        accumulation = situation.former.accumulation
        number = (situation.progress.step_in_epoch - steps_back) * accumulation + min(accumulated, accumulation - 1)
        return int(number if accumulation == 1 else min(number, (situation.batches_per_epoch or math.inf) - 1))

    def _try_step(self, call: Call) -> Any:
        """Return the loss of a step that leaves nothing behind. Collective."""
        situation = self._situation
        losses = []

        def step(batch: Any) -> None:
            seed_host_and_device(0, self._world.device)
            losses.append(self._host.loss_and_metrics(call.split, batch)["loss"].detach())

        earlier = situation.split, situation.batch_number, situation.set_number
        situation.split, _, situation.batch_number, situation.set_number = call
        try:
            self._engine.try_out(step, call.batch)
        finally:
            situation.split, situation.batch_number, situation.set_number = earlier
        return losses[0]

    # Training

    def before_resume(self, checkpoint: Checkpoint) -> None:
        """Call the hooks of a run's start as its first launch did. The checkpoint then replaces what they have set.

        Lightning calls them after `on_load_checkpoint`, which some rely on, so that is called before them too.
        """
        self._has_started = True
        if not self.reads_first_weights:
            return
        if f"state/{KEPT_AS}" in checkpoint:
            self._saved.load_state_dict(checkpoint[f"state/{KEPT_AS}"])
        with self._as_handler(Event.BEFORE_RUN, step=0):
            self._fire(*_START_HOOKS)

    def listen(self, run: Run, state: TrainState, logger: MetricsLogger, writes_files: bool) -> None:
        """Attach to a run, before its callbacks."""
        self._run = run
        self._logger = logger
        self._situation.run = run
        self._updates.writes_files = writes_files
        state.keep(KEPT_AS, self._saved)
        state.other_eval_weights = self._saved.other_weights
        names = names_used(BATCH_HOOKS, [self._host.module, *self._host.callbacks])
        self._measures_each_step = bool(names & {"callback_metrics", "logged_metrics"})
        self._engine.observers.append(self)
        run.on("before_run", self._before_run)
        run.on("before_epoch", self._before_epoch)
        run.on("before_step", self._before_step)
        run.on("after_step", self._after_step)
        run.on("after_eval", self._pass_on)
        run.on("after_epoch", self._after_epoch)
        run.on("before_save", lambda _: self._effects.collect("train"), is_builtin=True)
        run.on("on_exception", lambda _: self._host.fire("on_exception", run.exception), is_builtin=True)

    def _before_run(self, run: Run) -> None:
        for module in self._host.in_eval_mode:  # as Lightning leaves them
            module.training = False
        if self._has_started:
            self._go_on_in_epoch()
        else:
            self._fire(*_START_HOOKS)
        self._effects.begin("train")
        self._host.trainer.refuse_changed_settings()
        self._pass_on(run)

    def _go_on_in_epoch(self) -> None:
        """Call `on_train_epoch_start` again where it has made, in an earlier launch, what no checkpoint holds."""
        host = self._host
        averagers = [each for each in host.callbacks if is_from_lightning(each, "StochasticWeightAveraging")]
        host.fire("on_train_epoch_start", owners=averagers)
        missing = [name for name in self._saved.made_by_epoch if not hasattr(host.module, name)]
        if missing and not self._situation.progress.between_epochs:
            console.warn(
                f"on_train_epoch_start is called again for this epoch, since it makes the module's {missing[0]}."
            )
            host.call("on_train_epoch_start")

    def _before_epoch(self, run: Run) -> None:
        attributes = vars(self._host.module)
        names_before = set(attributes)
        self._host.fire("on_train_epoch_start")
        # Checkpoints have those that can be stored.
        self._saved.made_by_epoch += [
            name for name in attributes.keys() - names_before if not is_storable(attributes[name])
        ]
        self._effects.begin("train")
        self._host.trainer.refuse_changed_settings()
        self._pass_on(run)

    def _before_step(self, run: Run) -> None:
        host = self._host
        self._situation.batch_number = self._batch_number(0)
        self._logs.of_step = {}
        self._logs.step_means = []
        self._situation.is_in_batch = True
        host.training_result = None
        host.trainer.refuse_other_optimizers()
        if host.has("on_train_batch_start"):
            self._start_batch(run)
            self._pass_on(run)

    def _start_batch(self, run: Run) -> None:
        first, *others = run.batch or [None]
        before = _stamps(first)
        answer = self._host.fire("on_train_batch_start", first, self._situation.batch_number)
        ends_epoch = isinstance(answer, int) and answer == -1
        ending, changing = self._world.sum([float(ends_epoch), float(bool(others) and _stamps(first) != before)])
        if changing:
            raise InputError(
                "on_train_batch_start changes the batch, and is given only one of its micro-batches. Make the change "
                "in on_after_batch_transfer, which gets each."
            )
        self._ends_epoch = bool(ending)

    def monitored(self, name: str) -> float | None:
        return self._totals.watched(name)

    def ends_epoch_here(self) -> bool:
        return self._ends_epoch

    def optimizers_begin(self, terms: list[Term]) -> None:
        self._situation.batch_number = self._batch_number(self._situation.former.accumulation)

    def _after_step(self, run: Run) -> None:
        host = self._host
        self._effects.end_batch("train", self._engine.is_batch_cut and self._situation.former.batches == 1)
        is_last = self._situation.progress.epoch_done or run.step == run.total_steps
        if self._measures_each_step or self._logger.is_due(run.step) or is_last:
            self._totals.of_step()
            self._totals.read_step_means()
        if host.has("on_train_batch_end"):
            number = self._batch_number(self._situation.former.accumulation, steps_back=1)
            self._situation.batch_number = number
            returned = host.training_result if isinstance(host.training_result, Mapping) else {}
            outputs = dict(run.outputs) | map_leaves(Tensor.detach, dict(returned))
            host.training_result = None
            # A run whose handlers read the batch here cannot be saved in the middle of them.
            is_read = not all(is_from_lightning(each, *_READ_NO_BATCH) for each in host.listeners("on_train_batch_end"))
            host.fire("on_train_batch_end", outputs, next(iter(run.batch), None) if is_read else None, number)
        self._situation.is_in_batch = False
        self._pass_on(run)

    def _after_epoch(self, run: Run) -> None:
        host = self._host
        self._effects.collect("train")
        self._logs.measured = self._logger.epoch_means()
        self._situation.is_in_batch = False
        self._totals.of_epoch("train")
        owners = host.listeners("on_train_epoch_end")
        watchers = [each for each in owners if is_from_lightning(each, "EarlyStopping", "Checkpoint")]
        host.fire("on_train_epoch_end", owners=[each for each in owners if each not in watchers])
        self._totals.end_epoch("train")
        host.fire("on_train_epoch_end", owners=watchers)
        self._pass_on(run)

    def end_training(self) -> bool:
        run = self._run
        with self._as_handler(Event.AFTER_RUN, run.step):
            if not self._situation.progress.epoch_done:  # Lightning ends an epoch that is cut short
                self._after_epoch(run)
            self._situation.shown_epoch = run.epoch + 1
            has_new_weights = self._changes_weights("on_train_end", "on_fit_end")
        run.log(self._logs.take_logged())
        return has_new_weights

    def _pass_on(self, run: Run) -> None:
        """Give the run what hooks have logged, and end it if they have asked for that."""
        run.log(self._logs.take_logged())
        trainer = self._host.trainer
        situation = self._situation
        max_steps = getattr(self._host.users_trainer, "max_steps", -1)
        if situation.optimizer_steps is not None and situation.global_step >= max_steps == run.config.train.steps:
            run.stop()
        if trainer.should_stop:
            epochs = run.epoch + situation.progress.epoch_done
            if epochs >= (trainer.min_epochs or 0) and situation.global_step >= (trainer.min_steps or 0):
                run.stop()

    # Validation, the test and predictions

    def _is_validation_due(self, progress: Progress) -> bool:
        """Return whether the user's Trainer would have validated within the step that has just been made."""
        trainer = self._host.trainer
        every_epochs = trainer.check_val_every_n_epoch
        if every_epochs and (progress.epoch + 1) % every_epochs:
            return False
        interval = trainer.val_check_interval
        in_epoch = self._situation.batches_per_epoch
        if isinstance(interval, float):
            if interval == 1 or not in_epoch:
                return progress.epoch_done
            interval = max(1, int(interval * in_epoch))
        accumulation = self._situation.former.accumulation
        before = (progress.step_in_epoch - 1) * accumulation
        after = min(before + accumulation, in_epoch or math.inf)
        if not every_epochs:  # it counts on through the epochs
            earlier = progress.epoch * in_epoch if in_epoch else (progress.step - progress.step_in_epoch) * accumulation
            before, after = earlier + before, earlier + after
        return bool(after // interval > before // interval)

    @contextmanager
    def trying(self, split: str) -> Iterator[None]:
        self._situation.split = split
        try:
            yield
        finally:
            self._logs.torchmetrics.pop(split, None)
            self._logs.of_epoch.pop(split, None)
            self._situation.split = "train"
            self._situation.set_number = None

    @contextmanager
    def during(self, split: str, metrics: dict[str, float]) -> Iterator[None]:
        word = WORDS[split]
        host = self._host
        self._effects.collect("train")
        self._totals.read_step_means()
        if split == "val" and (self._engine.gradients.is_manual or host.has("on_validation_model_zero_grad")):
            host.call("on_validation_model_zero_grad")
        with self.trying(split):
            self._begin_evaluation(f"on_{word}_model_eval", f"on_{word}_start", f"on_{word}_epoch_start")
            self._effects.begin(split)
            yield
            self._effects.collect(split)
            self._logs.measured = metrics
            self._totals.of_epoch(split)
            self._fire_with_weights(f"on_{word}_epoch_end")
            self._totals.end_epoch(split)
            self._saved.has_lent_weights = False
            self.is_state_whole = True
            self._fire_with_weights(f"on_{word}_end")
        metrics.update(self._logs.take_logged())
        if math.isnan(metrics.get("val/loss", 0)) and self._situation.config.eval.monitor == "val/loss":
            warn_once("Validation gives no val_loss, or NaN, so no checkpoint is the best. Set eval.monitor.")

    def _begin_evaluation(self, *hooks: str) -> None:
        """Call an evaluation's first hooks. If they put other weights in, as an average's do, it cannot be left."""
        if not self._host.has(*hooks):
            return
        before = self._sample_weights()
        self._fire_with_weights(*hooks)
        if any(self._world.gather(not has_same_values(before, self._sample_weights()))):
            self._saved.has_lent_weights = True
            self.is_state_whole = False

    @contextmanager
    def batch(self, set_number: int | None, number: int, group_size: int) -> Iterator[None]:
        self._situation.set_number = set_number
        self._situation.batch_number = number * group_size
        self._first_of_group = number * group_size if group_size > 1 else None
        yield
        self._effects.end_batch(self._situation.split)

    # Calling hooks

    def _as_handler(self, event: Event, step: int) -> AbstractContextManager[Any]:
        """Return the context for hooks that are called outside an event, and are to draw as in this one."""
        seed_handlers(event, self._situation.config.seed, step, self._world.device)
        return self._engine.sharding.around_handler

    def _fire(self, *hooks: str) -> None:
        for hook in hooks:
            self._host.fire(hook)

    def _fire_with_weights(self, *hooks: str) -> None:
        """Call hooks so that they can run the model even if it is sharded, as they often do to draw samples."""
        with torch.no_grad():
            for hook in hooks:
                owners = self._host.listeners(hook)
                writers = [
                    each for each in owners if is_from_lightning(each, "Checkpoint")
                ]  # they gather it themselves
                others = [each for each in owners if each not in writers]
                if others and self._engine.sharding.shards_weights:
                    self._engine.infer(lambda pair: self._host.fire(pair[0], owners=pair[1]), (hook, others))
                else:
                    self._host.fire(hook, owners=others)
                self._host.fire(hook, owners=writers)

    def _local_weights(self) -> list[Tensor]:
        weights = map(self._engine.sharding.local, self._engine.model.parameters.values())
        return [weight for weight in weights if weight.layout == torch.strided]

    def _sample_weights(self) -> Tensor:
        return torch.cat([sample_of(weight) for weight in self._local_weights()])

    def _changes_weights(self, *hooks: str) -> bool:
        """Call hooks, and return whether they have changed a weight. Collective."""
        if not self._host.has(*hooks):
            return False
        before = [content_of(weight.data) for weight in self._local_weights()]
        self._fire(*hooks)
        return any(self._world.gather(before != [content_of(weight.data) for weight in self._local_weights()]))


def _stamps(batch: Any) -> list[tuple[int, int]]:
    return [(id(tensor), version_of(tensor)) for tensor in tensors_in(batch)]
