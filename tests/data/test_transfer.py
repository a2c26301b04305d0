"""When micro-batches go to the device, and how. The copies themselves need a GPU: see tests/gpu."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import BatchEncoding

import runner
from runner.data import transfer
from tests.support import toys


@pytest.fixture
def pins(monkeypatch):
    """A CPU has no page-locked memory, so the request for it is noted and left out."""
    asked, real = [], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda like, pin_memory: asked.append(pin_memory) or real(like))
    return asked


def test_pinning_keeps_the_memory_format_drops_gaps_and_leaves_sparse_tensors(pins):
    images = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    batch = {"images": images, "column": torch.rand(5, 9)[:, 0], "csr": torch.eye(3).to_sparse_csr()}
    encoding = BatchEncoding({"ids": (ids := torch.arange(3))})
    fields, encoded = transfer.pinned([batch, encoding])
    assert pins == [True] * 3
    assert (fields["images"].stride(), fields["column"].stride()) == (images.stride(), (1,))
    assert fields["csr"] is batch["csr"] and torch.equal(fields["images"], images)
    assert isinstance(encoded, BatchEncoding) and encoded["ids"] is not ids and encoding["ids"] is ids


def test_an_objects_own_copies_are_made_without_blocking(pins):
    class Copies(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.Tensor.to:
                return func(*args, **(kwargs or {}))
            waits.append(not kwargs.get("non_blocking"))
            return func(args[0], "meta")

    waits, encoding = [], BatchEncoding({"ids": torch.arange(3), "mask": torch.ones(3)})
    with Copies():
        moved = transfer.moved_without_waiting(encoding, torch.device("cuda", 0))
    assert (waits, pins) == ([False] * 2, [True] * 2)
    assert moved["ids"].is_meta and encoding["ids"].is_cpu


def test_a_micro_batch_is_copied_only_when_its_turn_comes(monkeypatch):
    order, task = [], toys.supervised()
    monkeypatch.setattr(transfer.Transfer, "one_by_one", lambda _, items: (order.append("copy") or x for x in items))
    task.register_forward_hook(lambda *_: order.append("forward"))
    config = toys.bare(data={"batch_size": 6, "micro_batch_size": 2}, train={"steps": 1})
    runner.fit(config, task=task, train=toys.points(6), val=toys.points(4))
    assert order == ["copy", "forward"] * 5
