"""How often the host waits for the device in a step that has no log line. Each wait leaves the device idle."""

import pytest
import torch

import runner
from tests.support import toys
from tests.support.gpus import skip_unless_possible, waits_in_a_step
from tests.support.language_models import causal_lm, padded_rows, token_rows


def count(on, processes, *overrides, micro_batches=4, task=None, train=None):
    data = {"batch_size": 2 * processes * micro_batches, "micro_batch_size": 2}
    config = toys.bare(data=data, train={"clip_grad_norm": 1, "precision": "bf16"}, name=f"of{micro_batches}")
    objects = {"task": task or toys.supervised(batchnorm=True), "train": train or toys.points(400)}
    waits = max(on(processes, lambda: waits_in_a_step(config, overrides, **objects)), key=len)
    print(*waits, sep="\n")
    return len(waits)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("settings", ["train.precision=fp32", "train.precision=fp16"])
def test_ddp_and_fsdp_never_wait(on, device, processes, strategy, settings):
    if torch.cuda.device_count() < processes:
        pytest.skip("gloo, which carries the tensors of a shared GPU, waits for them")
    assert count(on, processes, device, f"train.strategy={strategy}", settings, "train.ema_decay=0.9") == 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_exact_run_waits_once_to_learn_whether_its_grid_has_suited(on, device, strategy):
    assert count(on, min(2, torch.cuda.device_count()), device, f"train.strategy={strategy}", "train.exact=true") == 1


def test_an_optimizer_that_is_not_fused_waits_once(on, device):
    assert count(on, 1, device, "optimizer.name=RMSprop") == 1


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
def test_zero_waits_no_more_often_with_many_micro_batches_than_with_one(on, device, strategy):
    processes = min(2, torch.cuda.device_count())
    skip_unless_possible(strategy, processes)
    one, many = (count(on, processes, device, f"train.strategy={strategy}", micro_batches=n) for n in (1, 6))
    assert many == one <= 3


@pytest.mark.parametrize("rows", ["whole", "padded", "packed"])
def test_a_causal_lm_never_waits(on, device, rows):
    pytest.importorskip("transformers", reason="needs the hf extra")
    train = token_rows(64) if rows == "whole" else padded_rows(64, packed=rows == "packed")
    assert count(on, 1, device, task=causal_lm(), train=train) == 0


def test_a_wait_in_the_task_is_counted_for_each_micro_batch(on, device):
    class Curious(runner.tasks.Supervised):
        def forward(self, batch):
            outputs = super().forward(batch)
            outputs["loss"].item()
            return outputs

    assert count(on, 1, device, task=Curious(toys.net())) == 4
