"""`train.precision: fp8`, which a CPU emulates."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import runner
from runner.distributed.model.fp8 import why_no_fp8
from tests.support import parallel, toys
from tests.support.runs import assert_close, assert_same_run, curve


def net():
    torch.manual_seed(0)
    return runner.tasks.Supervised(nn.Sequential(nn.Linear(5, 32), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 3)))


def test_it_is_torchaos_own_training_and_gives_the_task_back():
    from torchao import float8

    config = toys.bare(
        data={"batch_size": 20, "shuffle": False},
        train={"steps": 3, "precision": "fp8"},
        optimizer={"name": "SGD", "lr": 0.1},
        schedule={"name": "constant"},
    )
    trained = runner.fit(config, task=net(), train=toys.points(60)).task
    assert [type(layer) for layer in trained.model] == [nn.Linear, nn.Linear, nn.Tanh, nn.Linear]

    task = net()
    settings = replace(float8.Float8LinearConfig.from_recipe_name("rowwise"), emulate=True, pad_inner_dim=True)
    float8.convert_to_float8_training(task.model, module_filter_fn=lambda _, name: name == "1", config=settings)
    optimizer = torch.optim.SGD(task.parameters(), 0.1)
    for x, y in torch.utils.data.DataLoader(toys.points(60), 20):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(task.model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(trained.state_dict(), task.state_dict(), 1e-6)
    in_bf16 = runner.fit(
        config | {"name": "bf16"}, overrides=["train.precision=bf16"], task=net(), train=toys.points(60)
    )
    assert not torch.allclose(in_bf16.task.model[1].weight, trained.model[1].weight, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_exact_run_has_the_same_bits_under_fsdp(fit_on):
    alone = runner.fit(parallel.config("llama", name="alone", precision="fp8", exact=True))
    sharded = fit_on(2, parallel.config("llama", precision="fp8", exact=True, strategy="fsdp"))
    assert_same_run(sharded.run_dir, alone.run_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [{"strategy": "fsdp", "parallel": {"context": 2}}, {"parallel": {"tensor": 2}}, {"strategy": "zero2"}]
)
def test_it_combines_with_the_layouts(fit_on, train):
    alone = runner.fit(parallel.config("llama", name="alone", precision="fp8"))
    split = fit_on(2, parallel.config("llama", precision="fp8", **train))
    assert curve(split.run_dir) == pytest.approx(curve(alone.run_dir), abs=0.02)


def test_it_is_refused_on_an_older_gpu_and_where_it_would_change_nothing(monkeypatch):
    with pytest.raises(runner.InputError, match="fp8 would change nothing"):
        runner.fit(toys.noisy(), overrides=["train.precision=fp8"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    for capability, is_refused in (((8, 0), True), ((9, 0), False)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, capability=capability: capability)
        assert bool(why_no_fp8(torch.device("cuda"))) == is_refused
