"""Calls a LightningModule's hooks, at the points of a run where Lightning would."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner.callbacks.lightning.effects import Effects
from runner.checkpoint.format import check_storable
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.attributes import is_storable
from runner.runtime.errors import InputError
from runner.tasks import Lightning
from runner.tasks.lightning.host import KEPT_AS
from runner.tasks.lightning.names import WORDS, overrides
from runner.tasks.lightning.stand_in import warn_once
from runner.trainer.evaluator import EvaluationHooks
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.whole_set import scalars
from runner.trainer.run import Run
from runner.trainer.state import TrainState


def hooks_for(task: nn.Module, engine: Engine, world: World) -> EvaluationHooks:
    """Return the hooks of a task. They do nothing, unless it is a `Lightning`."""
    if isinstance(task, Lightning):
        return LightningHooks(task, engine, world)
    return EvaluationHooks()


class LightningHooks(EvaluationHooks):
    """Calls the hooks of a LightningModule, and passes on what they log.

    Every process calls every hook. Those of a training batch come once for each step.
    """

    def __init__(self, task: Lightning, engine: Engine, world: World) -> None:
        self._host = task.host
        self._module = task.model
        self._engine = engine
        self._world = world
        self._effects = Effects(task.model, world)
        self._host.around_step = self._around_step
        self._read_at_end = self._names_in_end_hooks()
        self._made_by_epoch: list[str] = []  # the attributes that on_train_epoch_start has added

    def close(self) -> None:
        self._effects.close()
        self._host.close()

    def _names_in_end_hooks(self) -> dict[str, set[str]]:
        """Return, for each split with a hook that may read what its steps have collected, the names in those hooks."""
        end_hooks = {split: [f"on_{word}_epoch_end", f"on_{word}_end"] for split, word in WORDS.items()}
        # Validation's hooks often report on training too.
        end_hooks["train"] += [*end_hooks["val"], "on_validation_start", "on_validation_epoch_start"]
        names: dict[str, set[str]] = {}
        for split, hooks in end_hooks.items():
            for hook in hooks:
                if overrides(self._module, hook):
                    code = getattr(inspect.unwrap(getattr(self._module, hook)), "__code__", None)
                    names.setdefault(split, set()).update(code.co_names if code else ())
        return names

    @contextmanager
    def _around_step(self) -> Iterator[float | None]:
        """Surround a call of a method such as `training_step`. It yields the micro-batch's weight, if there is one."""
        micro = self._engine.current
        split = self._host.split
        index = micro.index if micro else None
        weight = micro.weight if micro else None
        self._host.is_batch_cut = micro is not None and self._engine.is_batch_cut
        with self._effects.of_step(split, index, self._read_at_end.get(split)):
            yield weight

    # Checkpoints

    def defer_state(self, copier: object) -> Callable[[], dict[str, Any]]:
        return self.state_dict  # `on_save_checkpoint` is called only if there is a save

    def state_dict(self) -> dict[str, Any]:
        """Return what `on_save_checkpoint` adds, and the DataModule's state."""
        host = self._host
        extras = host.extras({"epoch": host.run.epoch, "global_step": host.run.step})
        kept = {}
        left_out = []
        for key, value in extras.items():
            try:
                check_storable([(key, value)])
            except InputError:
                left_out.append(key)
            else:
                kept[key] = value
        if left_out:
            warn_once(
                f"on_save_checkpoint adds {', '.join(left_out)}, which a checkpoint cannot hold without pickle. "
                "A resume takes those from the module as it is built."
            )

        datamodule_state = None
        if host.datamodule is not None:
            datamodule_state = host.datamodule.state_dict()
        return {
            "checkpoint": kept,
            "left_out": left_out,
            "datamodule": datamodule_state,
            "made_by_epoch": self._made_by_epoch,
            "metrics": self._effects.metric_states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._host.load_state_dict(state)
        self._made_by_epoch = state["made_by_epoch"]
        self._effects.load_metric_states(state.get("metrics", []))

    # Training

    def listen(self, run: Run, state: TrainState, logger: MetricsLogger) -> None:
        """Attach to a run, before its callbacks."""
        self._host.run = run
        self._logger = logger
        state.keep(KEPT_AS, self)
        run.on("before_run", self._before_run)
        run.on("before_epoch", self._before_epoch)
        run.on("before_step", self._before_step)
        run.on("after_step", self._after_step)
        run.on("after_epoch", self._after_epoch)
        run.on("before_save", lambda _: self._effects.collect_lists("train"), is_builtin=True)
        run.on("after_run", self._after_run)

    def _before_run(self, run: Run) -> None:
        for module in self._host.in_eval_mode:  # as Lightning leaves them
            module.training = False
        self._call("on_fit_start", "on_train_start")
        if run.step_in_epoch > 0 and run.step_in_epoch != run.steps_per_epoch:
            self._remake_epoch_attributes()
        self._pass_on_logged(run)

    def _remake_epoch_attributes(self) -> None:
        """Call `on_train_epoch_start` again, if the module lacks an attribute that it made in an earlier launch."""
        missing = [name for name in self._made_by_epoch if not hasattr(self._module, name)]
        if missing:
            console.warn(
                f"on_train_epoch_start is called again for this epoch, since it makes the module's {missing[0]}."
            )
            self._call("on_train_epoch_start")

    def _before_epoch(self, run: Run) -> None:
        names_before = set(vars(self._module))
        self._call("on_train_epoch_start")
        for name, value in vars(self._module).items():
            if name not in names_before and not is_storable(value):  # checkpoints have the others
                self._made_by_epoch.append(name)
        self._pass_on_logged(run)

    def _before_step(self, run: Run) -> None:
        self._host.batch_number = run.step_in_epoch
        if not overrides(self._module, "on_train_batch_start"):
            return
        first_micro_batch = next(iter(run.batch), None)
        answer = self._host.call("on_train_batch_start", first_micro_batch, run.step_in_epoch)
        if answer == -1:
            raise InputError("on_train_batch_start returned -1, which cannot end the epoch here. Use data.limit_train.")
        self._pass_on_logged(run)

    def _after_step(self, run: Run) -> None:
        self._effects.end_batch()
        if not overrides(self._module, "on_train_batch_end"):
            return
        outputs = dict(run.outputs)
        first_micro_batch = next(iter(run.batch), None)
        self._host.call("on_train_batch_end", outputs, first_micro_batch, run.step_in_epoch - 1)
        self._pass_on_logged(run)

    def _after_epoch(self, run: Run) -> None:
        self._effects.collect_lists("train")
        self._host.measured = self._logger.epoch_means()
        self._call("on_train_epoch_end")
        self._compute_metrics("train")
        self._pass_on_logged(run)

    def _after_run(self, run: Run) -> None:
        if run.status == "finished":
            self._call("on_train_end", "on_fit_end")
            self._pass_on_logged(run)

    # Validation, the test and predictions

    @contextmanager
    def trying(self, split: str) -> Iterator[None]:
        self._host.split = split
        try:
            yield
        finally:
            self._host.logged_metrics.pop(split, None)
            self._host.split = "train"
            self._host.set_number = None

    @contextmanager
    def during(self, split: str, metrics: dict[str, float]) -> Iterator[None]:
        word = WORDS[split]
        self._effects.collect_lists("train")
        with self.trying(split):
            self._call_with_weights(f"on_{word}_model_eval", f"on_{word}_start", f"on_{word}_epoch_start")
            yield
            self._effects.collect_lists(split)
            self._host.measured = metrics
            self._call_with_weights(f"on_{word}_epoch_end")
            self._compute_metrics(split)
            self._call_with_weights(f"on_{word}_end")
        metrics.update(self._take_logged())
        if math.isnan(metrics.get("val/loss", 0)) and self._host.config.eval.monitor == "val/loss":
            warn_once("Validation gives no val_loss, or NaN, so no checkpoint is the best. Set eval.monitor.")

    @contextmanager
    def batch(self, set_number: int | None, number: int) -> Iterator[None]:
        self._host.set_number = set_number
        self._host.batch_number = number
        yield
        self._effects.end_batch()

    # Calling hooks

    def _overrides_any(self, *hooks: str) -> bool:
        return any(overrides(self._module, hook) for hook in hooks)

    def _call(self, *hooks: str) -> None:
        for hook in hooks:
            if overrides(self._module, hook):
                self._host.call(hook)

    def _call_with_weights(self, *hooks: str) -> None:
        """Call hooks so that they can run the model even if it is sharded, as they often do to draw samples."""
        with torch.no_grad():
            if self._engine.sharding.shards_weights and self._overrides_any(*hooks):
                self._engine.infer(lambda _: self._call(*hooks), None)
            else:
                self._call(*hooks)

    # What hooks log

    def _pass_on_logged(self, run: Run) -> None:
        run.log(self._take_logged())

    def _take_logged(self) -> dict[str, float]:
        """Return the values that hooks have logged since the last call, and forget them."""
        logged = self._host.logged
        self._host.logged = {}
        self._host.measured = {}
        return {name: float(value) for name, value in logged.items()}

    def _compute_metrics(self, split: str) -> None:
        """Log and reset the torchmetrics that the module has logged, as Lightning does when epochs end. Collective."""
        noted: dict[str, tuple[str, bool]] = {}  # by name: the metric's path in the module, and whether to log it
        for noted_by_rank in self._world.gather(self._host.logged_metrics.pop(split, {})):
            noted.update(noted_by_rank)
        metrics: dict[str, Any] = {name: self._module.get_submodule(path) for name, (path, _) in noted.items()}
        for name, (_, is_logged) in noted.items():
            if is_logged:
                self._host.logged.update(scalars(f"{split}/{name}", metrics[name].compute()))
        for metric in metrics.values():
            metric.reset()
