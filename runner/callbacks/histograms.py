"""Histograms of the parameters and of their gradients before clipping."""

from functools import partial

import torch
from torch import Tensor

from runner.callbacks.trackers.tracker import Trackers
from runner.distributed.strategy import Strategy
from runner.runtime.events import Callback
from runner.trainer.run import Run
from runner.trainer.step import TrainStep

_BINS = 64


class Histograms(Callback):
    """Sends them to the trackers once in `every` steps."""

    def __init__(self, every: int, strategy: Strategy, train_step: TrainStep, trackers: Trackers) -> None:
        self._every, self._strategy, self._train_step, self._trackers = every, strategy, train_step, trackers

    def before_run(self, run: Run) -> None:
        self._train_step.register_gradient_hook(partial(self._send, run))

    def _send(self, run: Run, loss_scale: Tensor | None) -> None:
        if (run.step + 1) % self._every == 0:
            for name, value, gradient in self._strategy.gather_gradients():
                self._log(f"gradients/{name}", gradient if loss_scale is None else gradient / loss_scale, run)
                self._log(f"parameters/{name}", value, run)

    def _log(self, name: str, tensor: Tensor, run: Run) -> None:
        if run.is_main:
            values = tensor.to_dense().float().flatten().cpu()
            counts, edges = torch.histogram(values[values.isfinite()], _BINS)
            self._trackers.log_histogram(name, counts.tolist(), edges.tolist(), run.step + 1)
