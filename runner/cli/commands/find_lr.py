"""`lockstep find-lr`: train with a rate that grows at every step, and see where the loss stops falling."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.cli.commands.trial import run_trial
from runner.cli.report.page import Chart, Mark, Series, render
from runner.config.schema import Config
from runner.runtime.errors import InputError, RunError
from runner.runtime.events import Callback
from runner.runtime.own_files import check_own_page
from runner.runtime.run_folder import read_lines, write_atomically

if TYPE_CHECKING:
    from runner.trainer.run import Run

_SMOOTHING = 9  # steps, centred
_MARGIN = 10  # the loss is lowest where training is already near its limit


def find_lr(config: Config, lowest: float, highest: float, steps: int, processes: int | None, output: Path) -> float:
    """Run the range test, plot it in `output`, and return the suggested peak rate."""
    if config.optimizers or not 0 < lowest < highest:
        raise InputError("find-lr needs a config with one optimizer, and 0 < --lowest < --highest.")
    check_own_page(output)
    optimizer = config.plain()["optimizer"]
    for group in optimizer["groups"]:  # groups keep their ratio to the main rate
        if "lr" in group:
            group["lr"] *= lowest / optimizer.get("lr", 1e-3)
    changes: dict[str, Any] = {
        "optimizer": optimizer | {"lr": lowest},
        "schedule": {"name": "ExponentialLR", "gamma": (highest / lowest) ** (1 / (steps - 1))},
        **{"train.steps": steps, "train.epochs": None, "data.val": None, "eval": {}, "guard.spike_factor": None},
        "train.tokens": None,
        "callbacks": [{"_target_": f"{__name__}.StopWhenDiverged"}],
    }
    with tempfile.TemporaryDirectory(prefix="lockstep-find-lr-") as scratch:
        folder = run_trial(config, Path(scratch, "trial"), processes, changes)
        lines = [line for line in read_lines(folder.metrics) if line.get("train/loss") is not None]
    if len(lines) <= _SMOOTHING:
        raise RunError("The loss was not finite for long enough to tell anything. Give a lower --lowest.")
    rates, losses = (np.array([line[key] for line in lines]) for key in ("train/lr", "train/loss"))
    smooth = np.convolve(np.pad(losses, _SMOOTHING // 2, "edge"), np.ones(_SMOOTHING) / _SMOOTHING, "valid")
    suggestion = float(f"{rates[smooth.argmin()] / _MARGIN:.1e}")
    shown = np.minimum(smooth, smooth[0] + 0.5 * (smooth[0] - smooth.min()))
    chart = Chart(
        "Loss against learning rate",
        [Series(0, rates, shown)],
        [Mark(suggestion, "suggestion", "suggested peak")],
        log_x=True,
    )
    note = (
        f"Suggested peak for OneCycle: optimizer.lr={suggestion:g}, a tenth of the rate at which the loss was lowest."
    )
    write_atomically(output, render(title=f"Learning rate range test: {config.name}", charts=[chart], note=note))
    return suggestion


class StopWhenDiverged(Callback):
    """Interrupts the range test once the loss has risen far above where it began."""

    def __init__(self) -> None:
        self._lowest, self._first = math.inf, math.nan

    def after_step(self, run: "Run") -> None:
        loss = run.metrics["train/loss"]
        self._lowest, self._first = min(self._lowest, loss), loss if run.step == 1 else self._first
        if run.step > 10 and not loss <= self._first + 3 * max(abs(self._first), self._first - self._lowest):
            run.interrupt()
