"""Histograms of the parameters and of their gradients before clipping."""

import torch
from torch import Tensor

from runner.callbacks.trackers.tracker import Trackers
from runner.distributed.engine import Engine
from runner.distributed.observer import Observer
from runner.runtime.events import Callback
from runner.trainer.run import Run

_BINS = 64


class Histograms(Callback, Observer):
    """Sends a histogram of each parameter and of its gradient to the trackers, once in `every` steps."""

    def __init__(self, every: int, engine: Engine, trackers: Trackers) -> None:
        self._every = every
        self._engine = engine
        self._trackers = trackers

    def before_run(self, run: Run) -> None:
        self._run = run
        self._engine.observers.append(self)

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        step = self._run.step + 1  # the one under way
        if step % self._every != 0:
            return
        for name, parameter, gradient in self._engine.gradients.gather_gradients():  # collective
            if not self._run.is_main:
                continue
            if loss_scale is not None:
                gradient = gradient / loss_scale
            self._log(f"gradients/{name}", gradient, step)
            self._log(f"parameters/{name}", parameter, step)

    def _log(self, name: str, tensor: Tensor, step: int) -> None:
        values = tensor.to_dense().float().flatten().cpu()
        counts, edges = torch.histogram(values[values.isfinite()], _BINS)
        self._trackers.log_histogram(name, counts.tolist(), edges.tolist(), step)
