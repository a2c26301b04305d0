"""`lockstep plan`."""

import re
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.config.load import load_config
from runner.tools.plan.ledger import Kind
from runner.tools.plan.planner import Planner
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.memory import added_peak_mb, most_allocated_mb
from tests.support.runs import written

MB = 2**20


def layers(width, depth=6):
    return nn.Sequential(
        nn.Linear(8, width),
        *(Block(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU()) for _ in range(depth)),
        nn.Linear(width, 8),
    )


class Block(nn.Sequential):
    pass


def rows(length):
    return TensorDataset(*torch.zeros(2, 64, length, 8))


def mlp(width, length, batch_size=8, **train):
    model = {"_target_": f"{__name__}.layers", "width": width}
    return toys.bare(
        task={"_target_": "runner.tasks.Supervised", "model": model, "loss": "mse"},
        data={"train": {"_target_": f"{__name__}.rows", "length": length}, "batch_size": batch_size},
        train={"steps": 3, **train},
    )


def planned(config, processes, *overrides):
    with closing(Planner(load_config(config, overrides), processes)) as planner:
        return planner.estimate({})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "extra"), [("ddp", "seed=0"), ("fsdp", "seed=0"), ("fsdp", "train.activation_checkpointing=Block")]
)
def test_the_peak_is_near_that_of_real_processes(on, strategy, extra):
    config, overrides = mlp(768, 512, strategy=strategy), [extra, "data.micro_batch_size=2"]

    def real_peak():
        runner.fit(mlp(8, 2, strategy=strategy), overrides=[*overrides, "name=warm"])
        with most_allocated_mb() as most:
            runner.fit(config, overrides=[*overrides, "checkpoint.background=false"])
        return most[0]

    assert planned(config, 2, *overrides).memory.total() / MB == pytest.approx(max(on(2, real_peak)), rel=0.15)


def test_a_model_of_50_gb_takes_no_memory_and_its_state_is_counted():
    count = 12 * (2**15 + 1) * 2**15
    with added_peak_mb() as added:
        memory = planned(mlp(2**15, 4, 64, strategy="fsdp", shard_size=8, ema_decay=0.9), 64).memory
    assert added[0] < 300
    shares = {kind: memory[kind] / (4 * count / 8) for kind in (Kind.WEIGHTS, Kind.OPTIMIZER, Kind.AVERAGE)}
    assert shares == pytest.approx({Kind.WEIGHTS: 1, Kind.OPTIMIZER: 2, Kind.AVERAGE: 1}, rel=1e-3)


@pytest.mark.parametrize(
    ("length", "memory", "advice"),
    [
        (1024, 500, r"data\.micro_batch_size=\d"),
        (4096, 500, r"train\.activation_checkpointing=Block data\.micro_batch_size=\d"),
        (1, 150, r"train\.strategy=fsdp"),
    ],
)
def test_the_least_change_is_named_and_fits(capsys, length, memory, advice):
    def fits(*overrides):
        with closing(Planner(load_config(mlp(1024, length, 64), overrides), 8)) as planner:
            return planner.report(memory * MB)

    assert not fits()
    assert fits(*re.search(f"With ({advice}) it takes", capsys.readouterr().out)[1].split())


class Choosy(runner.tasks.Supervised):
    def forward(self, batch):
        loss = self.model(batch[0]).mean()
        return loss if loss > 0 else -loss


def test_a_model_that_cannot_be_traced_gets_the_arithmetic_and_the_command_its_status():
    config = mlp(1024, 4)
    config = written(config | {"task": config["task"] | {"_target_": f"{__name__}.Choosy"}})
    output = lockstep("plan", config, "--processes=4", "--memory=16M", code=1)
    assert "could not be traced, so this is arithmetic, without activations" in output
    assert re.search(r"peak memory +192 MiB\n.*sent in a step +72.2 MiB.*checkpoint +144 MiB", output, re.DOTALL)
    assert "Ask for more or larger GPUs" in output
    assert "such as 80G" in lockstep("plan", config, "--memory=80", code=2)


def test_a_pretrained_model_with_lora_and_padding_is_traced():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).bfloat16().save_pretrained("llama")
    task = {"_target_": "runner.hf.CausalLM", "model": "llama", "lora": {"r": 2}}
    data = {"train": {"_target_": f"{__name__}.padded"}, "batch_size": 4}
    for strategy in ("ddp", "fsdp"):
        config = toys.bare(task=task, data=data, train={"steps": 1, "device": "auto", "precision": "bf16"})
        found = planned(config, 2, f"train.strategy={strategy}")
        assert found.untraced is None
        assert found.memory[Kind.OPTIMIZER] < found.memory[Kind.WEIGHTS] / 10 and found.memory[Kind.ACTIVATIONS]


def padded():
    return [{"input_ids": torch.arange(40), "attention_mask": (torch.arange(40) < 30 + n).long()} for n in range(8)]
