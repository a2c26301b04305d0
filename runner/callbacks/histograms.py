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
    """Sends them to the trackers once in `every` steps."""

    def __init__(self, every: int, engine: Engine, trackers: Trackers) -> None:
        self._every = every
        self._engine = engine
        self._trackers = trackers

    def before_run(self, run: Run) -> None:
        self._run = run
        self._engine.observers.append(self)

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        run = self._run
        if (run.step + 1) % self._every == 0:
            for name, value, gradient in self._engine.gradients.gather_gradients():
                self._log(f"gradients/{name}", gradient if loss_scale is None else gradient / loss_scale, run)
                self._log(f"parameters/{name}", value, run)

    def _log(self, name: str, tensor: Tensor, run: Run) -> None:
        if run.is_main:
            values = tensor.to_dense().float().flatten().cpu()
            counts, edges = torch.histogram(values[values.isfinite()], _BINS)
            self._trackers.log_histogram(name, counts.tolist(), edges.tolist(), run.step + 1)
