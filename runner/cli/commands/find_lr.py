"""`lockstep find-lr`: train with a rate that grows at every step, and see where the loss stops falling."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.cli.commands.trial import run_trial
from runner.cli.report.page import Array, Chart, Mark, Series, render
from runner.config.schema import Config
from runner.runtime.errors import InputError, RunError
from runner.runtime.events import Callback
from runner.runtime.own_files import check_own_page
from runner.runtime.run_folder import read_lines, write_atomically

if TYPE_CHECKING:
    from runner.trainer.run import Run

_SMOOTHING_STEPS = 9
_SAFETY_FACTOR = 10  # the loss is lowest where training is already near its limit


def find_lr(config: Config, lowest: float, highest: float, steps: int, processes: int | None, output: Path) -> float:
    """Run the range test, plot it in `output`, and return the suggested peak rate."""
    if config.optimizers or not 0 < lowest < highest:
        raise InputError("find-lr needs a config with one optimizer, and 0 < --lowest < --highest.")
    check_own_page(output)

    changes = _range_test_settings(config, lowest, highest, steps)
    with tempfile.TemporaryDirectory(prefix="lockstep-find-lr-") as scratch:
        folder = run_trial(config, Path(scratch, "trial"), steps, processes, changes)
        lines = [line for line in read_lines(folder.metrics) if line.get("train/loss") is not None]
    if len(lines) <= _SMOOTHING_STEPS:
        raise RunError("The loss was not finite for long enough to tell anything. Give a lower --lowest.")

    rates = np.array([line["train/lr"] for line in lines])
    losses = _smooth(np.array([line["train/loss"] for line in lines]))
    peak = rates[losses.argmin()] / _SAFETY_FACTOR
    suggestion = float(f"{peak:.1e}")
    write_atomically(output, _plot(config, rates, losses, suggestion))
    return suggestion


def _range_test_settings(config: Config, lowest: float, highest: float, steps: int) -> dict[str, Any]:
    """Return the config changes that make the rate grow from `lowest` to `highest` by a constant factor."""
    optimizer = config.plain()["optimizer"]
    for group in optimizer["groups"]:  # groups keep their ratio to the main rate
        if "lr" in group:
            group["lr"] *= lowest / optimizer.get("lr", 1e-3)
    optimizer["lr"] = lowest
    return {
        "optimizer": optimizer,
        "schedule": {"name": "ExponentialLR", "gamma": (highest / lowest) ** (1 / (steps - 1)), "interval": "step"},
        "data.val": None,
        "eval": {},
        "guard.spike_factor": None,
        "callbacks": [{"_target_": f"{__name__}.StopWhenDiverged"}],
    }


def _smooth(losses: Array) -> Array:
    """Return the centred moving average of the losses."""
    padded = np.pad(losses, _SMOOTHING_STEPS // 2, "edge")
    window = np.ones(_SMOOTHING_STEPS) / _SMOOTHING_STEPS
    return np.convolve(padded, window, "valid")


def _plot(config: Config, rates: Array, losses: Array, suggestion: float) -> str:
    """Return the HTML page with the range test's curve."""
    # Without a ceiling, the diverged end would flatten the rest of the curve.
    ceiling = losses[0] + 0.5 * (losses[0] - losses.min())
    chart = Chart(
        "Loss against learning rate",
        [Series(0, rates, np.minimum(losses, ceiling))],
        [Mark(suggestion, "suggestion", "suggested peak")],
        log_x=True,
    )
    note = (
        f"Suggested peak for OneCycle: optimizer.lr={suggestion:g}, a tenth of the rate at which the loss was lowest."
    )
    return render(title=f"Learning rate range test: {config.name}", charts=[chart], note=note)


class StopWhenDiverged(Callback):
    """Interrupts the range test once the loss has risen far above where it began."""

    def __init__(self) -> None:
        self._first_loss = math.nan
        self._lowest_loss = math.inf

    def after_step(self, run: "Run") -> None:
        loss = run.metrics["train/loss"]
        if run.step == 1:
            self._first_loss = loss
        self._lowest_loss = min(self._lowest_loss, loss)

        scale = max(abs(self._first_loss), self._first_loss - self._lowest_loss)
        is_in_range = loss <= self._first_loss + 3 * scale  # which a NaN is not
        if run.step > 10 and not is_in_range:
            run.interrupt()
