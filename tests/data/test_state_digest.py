"""A digest of an object follows all of its content, and nothing else."""

import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.data.state_digest import state_digest


def digest(value):
    return state_digest(value, lambda part: part)


def one_changed(array, value):
    array[777] = value
    return array


def cycle(value):
    node = SimpleNamespace(value=value)
    node.next = node
    return node


@pytest.mark.parametrize(
    "make",
    [
        lambda value: one_changed([{"text": "a"}] * 1000, {"text": str(value)}),
        lambda value: [([1], [2])[index] for index in (0, 1, value)],
        lambda value: one_changed(torch.zeros(100_000, 2, dtype=torch.bfloat16), value)[:, 1],
        lambda value: one_changed(np.zeros(1000, object), value),
        lambda value: [torch.tensor(value), torch.empty(0), np.array(1.0), torch.eye(2).to_sparse()],
        lambda value: functools.partial(round, ndigits=value),
        lambda value: lambda sample, scale=value: sample * scale,
        lambda value: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(value)),
        cycle,
    ],
)
def test_any_value_counts(make):
    assert digest(make(0)) == digest(make(0)) != digest(make(1))


def test_a_named_file_counts_and_a_generator_equals_nothing():
    np.save("a.npy", np.arange(9))
    mapped = np.load("a.npy", mmap_mode="r")
    assert digest(mapped[:3]) == digest(mapped[:3]) != digest(mapped[3:6])
    before = digest(["a.npy"])
    Path("a.npy").unlink()
    np.save("a.npy", np.arange(10))
    assert digest(["a.npy"]) != before
    assert digest(number for number in [1]) != digest(number for number in [1])
