"""Building a model outside the process's memory."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from runner.distributed.model.low_memory import weights_outside_memory

STATUS = Path("/proc/self/status")


def anonymous_mb():
    ctypes.CDLL(None).malloc_trim(0)  # what earlier tests freed would be used again, unseen
    return int(re.search(r"RssAnon:\s+(\d+)", STATUS.read_text())[1]) / 1024


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3072, 3072) for _ in range(6))), torch.rand(1)  # 216 MB


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's account of memory")
@pytest.mark.parametrize("keep_values", [True, False])
def test_the_weights_take_no_memory_and_the_random_numbers_are_the_usual_ones(keep_values):
    before = anonymous_mb()
    with weights_outside_memory(0, keep_values):
        model, next_draw = build()
    assert anonymous_mb() - before < 20
    usual, usual_draw = build()
    assert anonymous_mb() - before > 200
    assert next_draw == usual_draw
    assert torch.equal(model[0].weight, usual[0].weight) == keep_values
