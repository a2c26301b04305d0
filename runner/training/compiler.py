"""`torch.compile` for the functions that an update calls, each compiled once."""

import inspect
from typing import Any

import torch

from runner.backends.base import Forward


class Compiler:
    def __init__(self, setting: bool | str) -> None:
        self._enabled, self._mode = bool(setting), setting if isinstance(setting, str) else "default"
        self._compiled: dict[Forward, Forward] = {}

    def __call__(self, function: Forward) -> Forward:
        if not self._enabled:
            return function
        if function in self._compiled:
            return self._compiled[function]
        compiled: Forward = torch.compile(function, options=_options(self._mode))
        # A lambda is a new object in each step, so it is left to torch's own cache, which goes by its code.
        if not inspect.isfunction(function):
            self._compiled[function] = compiled
        return compiled


def _options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options  # which torch.compile's documentation points to

    # Inductor's own random numbers would give other dropout masks than the same config gets in debug mode.
    return {**list_mode_options(mode), "fallback_random": True}
