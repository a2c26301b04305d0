"""When a LightningModule's hooks are called."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from runner.callbacks.lightning.effects import Effects
from runner.checkpoint.format import check_storable
from runner.data.contents import PLAIN
from runner.distributed.engine import Engine
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.tasks import Lightning
from runner.tasks.lightning.host import KEPT_AS
from runner.tasks.lightning.names import WORDS, hooks_not_called, overrides
from runner.tasks.lightning.stand_in import warn_once
from runner.trainer.evaluator import EvaluationHooks
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.metrics.whole_set import scalars
from runner.trainer.run import Run
from runner.trainer.state import TrainState


def hooks_for(task: nn.Module, engine: Engine, world: World) -> EvaluationHooks:
    """They do nothing, unless the task is a `Lightning`."""
    return LightningHooks(task, engine, world) if isinstance(task, Lightning) else EvaluationHooks()


class LightningHooks(EvaluationHooks):
    """Every process calls every hook. Those of a training batch come once for each step."""

    def __init__(self, task: Lightning, engine: Engine, world: World) -> None:
        self._host, self._module, self._engine, self._world = task.host, task.model, engine, world
        self._effects = Effects(task.model, world)
        self._host.around_step = self._around_step
        ends = {split: [f"on_{word}_epoch_end", f"on_{word}_end"] for split, word in WORDS.items()}
        ends["train"] += [*ends["val"], "on_validation_start", "on_validation_epoch_start"]  # which often report it
        self._collected = {split for split in ends if any(overrides(self._module, each) for each in ends[split])}
        self._made_by_epoch: list[str] = []  # the attributes that on_train_epoch_start has added
        self._missed_steps = False  # of this epoch, in an earlier launch

    def close(self) -> None:
        self._effects.close()
        self._host.close()

    @contextmanager
    def _around_step(self) -> Iterator[float | None]:
        micro, split = self._engine.current, self._host.split
        with self._effects.of_step(split, micro.index if micro else None, split in self._collected):
            yield micro.weight if micro else None

    # Training

    def listen(self, run: Run, state: TrainState, logger: MetricsLogger) -> None:
        """Attach to a run, before its callbacks."""
        self._host.run = run
        self._logger = logger
        state.keep(KEPT_AS, self)
        for event in ("before_run", "before_epoch", "before_step", "after_step", "after_epoch", "after_run"):
            run.on(event, getattr(self, f"_{event}"))

    def state_dict(self) -> dict[str, Any]:
        """What `on_save_checkpoint` adds, and the DataModule's state."""
        host, kept = self._host, {}
        extras = host.extras({"epoch": host.run.epoch, "global_step": host.run.step})
        for key, value in extras.items():
            with suppress(InputError):
                check_storable([(key, value)])
                kept[key] = value
        if left_out := [key for key in extras if key not in kept]:
            warn_once(
                f"on_save_checkpoint adds {', '.join(left_out)}, which a checkpoint cannot hold without pickle. "
                "A resume takes those from the module as it is built."
            )
        own = None if host.datamodule is None else host.datamodule.state_dict()
        return {"checkpoint": kept, "left_out": left_out, "datamodule": own, "made_by_epoch": self._made_by_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._host.load_state_dict(state)
        self._made_by_epoch = state["made_by_epoch"]

    def _before_run(self, run: Run) -> None:
        for owner in (self._module, self._host.datamodule):
            if hooks := hooks_not_called(owner):
                console.warn(
                    f"Lockstep does not call {type(owner).__name__}.{', '.join(hooks)}. If the result depends on "
                    "that, use the config or a callback in its place."
                )
        for module in self._host.in_eval_mode:  # as Lightning leaves them
            module.training = False
        self._missed_steps = 0 < run.step_in_epoch != run.steps_per_epoch
        self._call("on_fit_start", "on_train_start")
        if self._missed_steps and (
            missing := [each for each in self._made_by_epoch if not hasattr(self._module, each)]
        ):
            console.warn(
                f"on_train_epoch_start is called again for this epoch, since it makes the module's {missing[0]}."
            )
            self._call("on_train_epoch_start")
        self._hand_over(run)

    def _before_epoch(self, run: Run) -> None:
        self._missed_steps = False
        before = set(vars(self._module))
        self._call("on_train_epoch_start")
        # Checkpoints have the numbers and texts.
        self._made_by_epoch += [
            name for name, each in vars(self._module).items() if name not in before and type(each) not in PLAIN
        ]
        self._hand_over(run)

    def _before_step(self, run: Run) -> None:
        self._host.batch_number = run.step_in_epoch
        if overrides(self._module, "on_train_batch_start"):
            if self._host.call("on_train_batch_start", next(iter(run.batch), None), run.step_in_epoch) == -1:
                warn_once("on_train_batch_start returned -1, which does not end the epoch here. Use data.limit_train.")
            self._hand_over(run)

    def _after_step(self, run: Run) -> None:
        self._effects.end_batch()
        if overrides(self._module, "on_train_batch_end"):
            self._host.call("on_train_batch_end", dict(run.outputs), next(iter(run.batch), None), run.step_in_epoch - 1)
            self._hand_over(run)

    def _after_epoch(self, run: Run) -> None:
        self._effects.collect_lists("train")
        has_lists = overrides(self._module, "on_train_epoch_end") and any(
            each for each in vars(self._module).values() if type(each) is list
        )
        if self._missed_steps and (has_lists or self._host.logged_metrics.get("train")):
            console.warn(
                "The module's own lists and metrics of this training epoch have only the steps since the resume."
            )
        self._host.measured = self._logger.epoch_means()
        self._call("on_train_epoch_end")
        self._compute_metrics("train")
        self._hand_over(run)

    def _after_run(self, run: Run) -> None:
        if run.status == "finished":
            self._call("on_train_end", "on_fit_end")
            self._hand_over(run)

    def _hand_over(self, run: Run) -> None:
        run.log(self._taken())

    def _taken(self) -> dict[str, float]:
        logged, self._host.logged, self._host.measured = self._host.logged, {}, {}
        return {name: float(value) for name, value in logged.items()}

    def _call(self, *hooks: str) -> None:
        for hook in hooks:
            if overrides(self._module, hook):
                self._host.call(hook)

    def _compute_metrics(self, split: str) -> None:
        """Log and reset the torchmetrics that the module has logged, as Lightning does at an epoch's end."""
        gathered = self._world.gather(self._host.logged_metrics.pop(split, {}))
        noted = {name: each for own in gathered for name, each in own.items()}
        metrics: dict[str, Any] = {name: self._module.get_submodule(path) for name, (path, _) in noted.items()}
        for name, (_, is_logged) in noted.items():
            self._host.logged |= scalars(f"{split}/{name}", metrics[name].compute()) if is_logged else {}
        for metric in metrics.values():
            metric.reset()

    # Validation, the test and predictions

    @contextmanager
    def trying(self, split: str) -> Iterator[None]:
        self._host.split = split
        try:
            yield
        finally:
            self._host.logged_metrics.pop(split, None)
            self._host.split, self._host.set_number = "train", None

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
        metrics |= self._taken()
        if math.isnan(metrics.get("val/loss", 0)) and self._host.config.eval.monitor == "val/loss":
            warn_once("Validation gives no val_loss, or NaN, so no checkpoint is the best. Set eval.monitor.")

    def _call_with_weights(self, *hooks: str) -> None:
        """These hooks often run the model, to draw samples."""
        with torch.no_grad():
            if self._engine.sharding.shards_weights and any(overrides(self._module, each) for each in hooks):
                self._engine.infer(lambda _: self._call(*hooks), None)
            else:
                self._call(*hooks)

    @contextmanager
    def batch(self, set_number: int | None, number: int) -> Iterator[None]:
        self._host.set_number, self._host.batch_number = set_number, number
        yield
        self._effects.end_batch()
