"""The random number generators that a dataset, a stream or a collate function keeps for itself.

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
from runner.runtime.attributes import GENERATORS
from runner.runtime.seeds import HostGenerator, mix

_GLOBAL_GENERATORS = (
    torch.default_generator,
    np.random.random.__self__,  # type: ignore[attr-defined]
    random.random.__self__,  # type: ignore[attr-defined]
)


class UserGenerators:
    """Finds the generators in a user's object, and seeds each differently. Those that start out equal stay equal.

    Args:
        root: A dataset, a stream or a collate function.
        name: Its config key. A generator's seed follows from its path, which starts with this name.
        is_stream: Whether `root` is a stream. A generator may then decide the order of the samples, so one that the
            user has seeded is left alone, unless it belongs to a transform.
    """

    def __init__(self, root: Any, name: str, is_stream: bool = False) -> None:
        self.found: list[HostGenerator] = []
        self._root = root
        self._name = name
        self._is_stream = is_stream
        self._known: list[Any] = []
        self.search()

    def search(self) -> None:
        """Look through the object, and add the generators that are new to the end of `found`."""
        salt_by_state: dict[bytes, int] = {}
        for held in contents(self._root, self._name):
            generator = held.value
            if not self._should_seed(held) or self._is_known(generator):
                continue
            # An image's transform and its mask's are often kept in step by equal seeds.
            salt = salt_by_state.setdefault(_state_of(generator), zlib.crc32(held.path.encode()))
            self._known.append(generator)
            self.found.append(HostGenerator(seed=partial(_seed, generator, salt), draw=partial(_draw, generator)))

    def seed(self, seed: int) -> None:
        """Seed all the generators that were found."""
        for generator in self.found:
            generator.seed(seed)

    def _is_known(self, generator: Any) -> bool:
        return any(generator is known for known in (*_GLOBAL_GENERATORS, *self._known))

    def _should_seed(self, held: Held) -> bool:
        kind = type(held.value)  # `isinstance` would ask a lazy proxy for its class, and so wake it
        if not issubclass(kind, GENERATORS) or issubclass(kind, random.SystemRandom):
            return False
        if not self._is_stream or held.in_transform:
            return True
        # A `datasets` stream has drawn its shards' order already, so a seed would come too late.
        return is_unseeded(held.value) and "ex_iterable" not in held.path


def is_unseeded(value: Any) -> bool:
    """Return whether `value` is a NumPy generator whose seed came from the operating system.

    Other kinds of generator do not tell.
    """
    if library_of(value) != "numpy" or not isinstance(value, np.random.Generator):
        return False
    seed_sequence = getattr(value.bit_generator, "seed_seq", None)
    entropy = getattr(seed_sequence, "entropy", None)
    # NumPy takes 128 bits from the operating system, and people choose far shorter seeds.
    return isinstance(entropy, int) and 96 < entropy.bit_length() <= 128


def _seed(generator: Any, salt: int, seed: int) -> None:
    seed = mix(seed, salt)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed >> 32)
    else:
        _seed_bit_generator(generator.bit_generator, seed)


def _seed_bit_generator(bit_generator: Any, seed: int) -> None:
    kind = type(bit_generator)
    if kind is not np.random.PCG64:
        bit_generator.state = kind(seed).state
        return
    # This is NumPy's default kind. Writing its state is much quicker than making a new one.
    state = (seed << 64) | mix(seed, 0)
    increment = (mix(seed, 1) << 1) | 1
    bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment},
        "has_uint32": 0,
        "uinteger": 0,
    }


def _draw(generator: Any) -> float:
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator, device=generator.device).item()
    return float(generator.random())


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator.get_state())
