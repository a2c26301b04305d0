"""Randomness is derived: every generator's seed is a function of the run's seed and a place in the run.

These numbers are part of the checkpoint format. Changing them would change what a resumed run learns.
"""

import random
import zlib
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
    """Return 64 well-mixed bits from a key and a number. This is one step of SplitMix64."""
    value = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def derive(key: int, *numbers: int) -> int:
    """Return the seed for one place in a run, which `numbers` describe, such as a purpose and a step."""
    for number in numbers:
        key = mix(key, number)
    return key


class HostGenerator(NamedTuple):
    """A random generator on the CPU: a function that seeds it, and one that draws a number from it."""

    seed: Callable[[int], object]
    draw: Callable[[], float]


def _draw_from_torch() -> float:
    return float(torch.rand((), dtype=torch.float64).numpy())


def _seed_numpy(seed: int) -> None:
    # torch takes the low half of a seed, so NumPy gets the high one. With the same half, they would draw the same bits.
    np.random.seed(seed >> 32)


# The global generators of torch, NumPy and Python.
GENERATORS = (
    HostGenerator(seed=torch.default_generator.manual_seed, draw=_draw_from_torch),
    HostGenerator(seed=_seed_numpy, draw=np.random.random),
    HostGenerator(seed=random.seed, draw=random.random),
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
    """Seed all generators as a plain script would, so that a task or dataset built next equals that script's."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put the global generators back in their present state at the end of a `with` block."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    cuda_states = []
    if torch.cuda.is_initialized():
        cuda_states = torch.cuda.get_rng_state_all()
    try:
        yield
    finally:
        torch.cuda.set_rng_state_all(cuda_states)
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def seed_handlers(event: str, seed: int, step: int, device: torch.device) -> None:
    """Seed what the user's handlers of an event draw at this step."""
    seed_host_and_device(derive(seed, Purpose.HANDLER, zlib.crc32(event.encode()), step), device)
