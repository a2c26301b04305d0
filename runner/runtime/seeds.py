"""Randomness is derived: every generator's seed is a function of the run's seed and a place in the run.

These numbers are part of the checkpoint format. Changing them would change what a resumed run learns.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

_MASK = 2**64 - 1


class Purpose(IntEnum):
    """What a seed is for. No two purposes share their random numbers."""

    SHUFFLE = 1
    SAMPLE = 2
    COLLATE = 3
    FORWARD = 4
    STREAM = 5
    UPDATE = 6
    EVALUATION = 7
    HANDLER = 8


def mix(key: int, number: int) -> int:
    """One step of SplitMix64: 64 well-stirred bits from a key and a number."""
    value = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def derive(key: int, *numbers: int) -> int:
    """The seed for one place in a run, which `numbers` describe."""
    for number in numbers:
        key = mix(key, number)
    return key


class HostGenerator(NamedTuple):
    """One of the global generators: how to seed it, and how to draw from it."""

    seed: Callable[[int], object]
    draw: Callable[[], float]


# torch takes the low half of a seed and NumPy gets the high one: with the same half their streams would be twins.
GENERATORS = (
    HostGenerator(torch.default_generator.manual_seed, lambda: float(torch.rand((), dtype=torch.float64).numpy())),
    HostGenerator(lambda seed: np.random.seed(seed >> 32), np.random.random),
    HostGenerator(random.seed, random.random),
)


def seed_host(seed: int) -> None:
    """Seed the global generators of torch (on the CPU), NumPy and `random`."""
    for generator in GENERATORS:
        generator.seed(seed)


def seed_host_and_device(seed: int, device: torch.device) -> None:
    """Seed the host's generators and this device's. `torch.manual_seed` takes ten times as long."""
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_everything(seed: int) -> None:
    """Before building a task or a dataset, so that it is the one that a plain script with this seed would get."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the caller's random numbers as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.cuda.set_rng_state_all(on_gpus)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
