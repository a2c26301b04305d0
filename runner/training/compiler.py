"""`torch.compile` for the functions that an update calls, each compiled once."""

import inspect

import torch

from runner.backends.base import Forward


class Compiler:
    def __init__(self, setting: bool | str) -> None:
        self._enabled, self._mode = bool(setting), setting if isinstance(setting, str) else None
        self._compiled: dict[Forward, Forward] = {}

    def __call__(self, function: Forward) -> Forward:
        if not self._enabled:
            return function
        if function in self._compiled:
            return self._compiled[function]
        compiled: Forward = torch.compile(function, mode=self._mode)
        # A lambda is a new object in each step, so it is left to torch's own cache, which goes by its code.
        if not inspect.isfunction(function):
            self._compiled[function] = compiled
        return compiled
