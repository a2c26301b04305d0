"""Histograms of the parameters and of their gradients before clipping."""

import torch
from torch import Tensor

from runner.backends.base import Backend
from runner.events import Callback
from runner.run import Run
from runner.trackers.base import Trackers
from runner.training.update import Updater

_BINS = 64


class Histograms(Callback):
    def __init__(self, every: int, backend: Backend, updater: Updater, trackers: Trackers) -> None:
        self._every, self._backend, self._updater, self._trackers = every, backend, updater, trackers

    def before_step(self, run: Run) -> None:
        step = run.step + 1
        self._updater.inspect_gradients = (lambda scale: self._send(step, scale)) if step % self._every == 0 else None

    def _send(self, step: int, loss_scale: Tensor | None) -> None:
        backend = self._backend
        for name, parameter in backend.parameters.items():
            if parameter.requires_grad and (gradient := backend.read_gradient(parameter)) is not None:
                self._log(f"gradients/{name}", gradient if loss_scale is None else gradient / loss_scale, step)
                self._log(f"parameters/{name}", backend.read(parameter), step)

    def _log(self, name: str, tensor: Tensor, step: int) -> None:
        if self._backend.world.is_main:
            values = tensor.to_dense().float().flatten().cpu()
            counts, edges = torch.histogram(values[values.isfinite()], _BINS)
            self._trackers.log_histogram(name, counts.tolist(), edges.tolist(), step)
