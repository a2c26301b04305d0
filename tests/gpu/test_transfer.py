"""Copies to the GPU."""

import threading

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.gpus import needs_real_kernels


class Boxed:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        self.tensor = self.tensor.to(device)
        return self


class Watching(runner.Task):
    def __init__(self, look):
        super().__init__()
        self.scale, self.look, self.seen = nn.Parameter(torch.ones(1)), look, []

    def forward(self, batch):
        self.seen.append(self.look(batch))
        return self.scale.square().sum()


def fit(device, look, batches, *overrides, callbacks=()):
    task = Watching(look)
    config = toys.bare(train={"epochs": 1}, log={"every_steps": 100, "peak_tflops": 0})
    runner.fit(config, overrides=[device, *overrides], task=task, train=batches, callbacks=callbacks)
    return task.seen


@pytest.mark.parametrize("workers", [0, 1])
def test_layouts_and_values_arrive_as_they_were(device, workers):
    images = torch.rand(4, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    batch = {"images": images, "slice": torch.rand(4, 9)[:, ::3], "boxed": Boxed(torch.arange(4))}
    batch["packed"] = nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    (seen,) = fit(device, lambda batch: batch, [batch], f"data.workers={workers}")
    assert seen["images"].is_contiguous(memory_format=torch.channels_last)
    for key in batch.keys() - {"boxed", "packed"}:
        assert seen[key].is_cuda and torch.equal(seen[key].cpu(), batch[key])
    assert seen["boxed"].tensor.is_cuda and seen["boxed"].tensor.tolist() == [0, 1, 2, 3]
    assert seen["packed"].data.is_cuda and seen["packed"].batch_sizes.is_cpu and batch["boxed"].tensor.is_cpu


@needs_real_kernels("sparse tensors")
def test_sparse_tensors_arrive_as_they_were(device):
    batch = {"csr": torch.eye(4).to_sparse_csr(), "coo": torch.eye(4).to_sparse()}
    (seen,) = fit(device, lambda batch: batch, [batch])
    for key, sent in batch.items():
        assert seen[key].is_cuda and seen[key].layout == sent.layout
        assert torch.equal(seen[key].cpu().to_dense(), sent.to_dense())


def test_objects_move_without_a_wait(device, waits_forbidden):
    encoding = pytest.importorskip("transformers").BatchEncoding
    batches = [[encoding({"ids": torch.full((2, 3), step)}), Boxed(torch.ones(2) * step)] for step in range(10)]
    look = lambda batch: batch[0]["ids"].sum() + batch[1].tensor.sum()  # noqa: E731
    assert torch.stack(fit(device, look, batches, callbacks=waits_forbidden)).tolist() == list(range(0, 80, 8))


def test_pinning_is_not_done_by_the_training_thread(device, monkeypatch):
    threads, real = set(), torch.empty_like

    def empty_like(tensor, **options):
        threads.update([threading.current_thread()] * options.get("pin_memory", False))
        return real(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", empty_like)
    fit(device, len, [torch.ones(2, 3) for _ in range(3)])
    assert threads and threading.main_thread() not in threads


def test_only_a_few_of_a_steps_micro_batches_are_on_the_gpu_at_once(device):
    before = torch.cuda.memory_allocated()
    batches = [torch.ones(2**22) for _ in range(16)]  # 16 MB each
    held = fit(device, lambda batch: torch.cuda.memory_allocated() - before, batches, "data.batches_per_step=16")
    assert max(held) < 4 * 2**24


def test_a_handler_changes_the_batch_that_the_task_gets(device):
    double = runner.on("before_step", lambda run: run.batch[0].mul_(2))
    assert fit(device, lambda batch: batch.sum().item(), [torch.ones(3)], callbacks=[double]) == [6]
