"""The random number generators that a dataset or a collate function keeps for itself.

How they are seeded is part of the checkpoint format, like the other derived seeds.
"""

import pickle
import random
import zlib
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.data.contents import Held, contents, library_of
from runner.runtime.seeds import HostGenerator, mix

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


class OwnGenerators:
    """Finds the generators in `root`, and seeds each differently. Those that start out equal stay equal.

    Args:
        root: A dataset, a stream or a collate function.
        name: Its config key.
        is_stream: Then a generator may decide the order, and one that the user has seeded is left alone, unless it
            belongs to a transform.
    """

    def __init__(self, root: Any, name: str, is_stream: bool = False) -> None:
        self._root, self._name, self._is_stream = root, name, is_stream
        self._known: list[Any] = []
        self.each: list[HostGenerator] = []
        self.search()

    def search(self) -> None:
        """Add those that are new."""
        salts: dict[bytes, int] = {}
        for held in contents(self._root, self._name):
            if self._is_to_be_seeded(held) and not any(held.value is other for other in (*_GLOBAL, *self._known)):
                # An image's transform and its mask's are often kept in step by equal seeds.
                salt = salts.setdefault(_state(held.value), zlib.crc32(held.path.encode()))
                self._known.append(held.value)
                self.each.append(HostGenerator(partial(_seed, held.value, salt), partial(_draw, held.value)))

    def seed(self, seed: int) -> None:
        for generator in self.each:
            generator.seed(seed)

    def _is_to_be_seeded(self, held: Held) -> bool:
        if not isinstance(held.value, _KINDS) or isinstance(held.value, random.SystemRandom):
            return False
        # A `datasets` stream has drawn its shards' order already, so a seed would come too late.
        is_mendable = is_unseeded(held.value) and "ex_iterable" not in held.path
        return not self._is_stream or held.in_callable or is_mendable


def is_unseeded(value: Any) -> bool:
    """Whether it is a NumPy generator whose seed came from the operating system. Other kinds do not tell."""
    if library_of(value) != "numpy" or not isinstance(value, np.random.Generator):
        return False
    entropy = getattr(getattr(value.bit_generator, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and 96 < entropy.bit_length() <= 128


def _seed(generator: Any, salt: int, seed: int) -> None:
    seed = mix(seed, salt)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed >> 32)
    elif type(bits := generator.bit_generator) is np.random.PCG64:  # the default, and much quicker than a new one
        state: Any = {"state": seed << 64 | mix(seed, 0), "inc": mix(seed, 1) << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(seed).state


def _draw(generator: Any) -> float:
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator, device=generator.device).item()
    return float(generator.random())


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())
