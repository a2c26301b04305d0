"""The device's memory: what a run takes, and what `lockstep plan` says that it will."""

import gc
from contextlib import closing

import pytest
import torch
from torch import nn

import runner
from runner.config.load import load_config
from runner.runtime.torch_internals import operator_named
from runner.tools.plan import as_on_gpu
from runner.tools.plan.planner import Planner
from tests.support import toys
from tests.support.gpus import over_nccl, skip_unless_possible
from tests.support.language_models import causal_lm
from tests.support.parallel import MIXTURE

MB = 2**20
SHORT = ["train.steps=2", "data.val=null", "data.workers=0", "log.wandb.mode=disabled", "log.peak_tflops=0"]


def peak_of(config, overrides):
    """Bytes, over those that were in use before the run."""
    while gc.collect():  # what an earlier run has left
        pass
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    runner.fit(config, overrides=overrides)
    return torch.cuda.max_memory_allocated() - before


def planned(config, overrides, processes):
    with closing(Planner(load_config(config, overrides), processes)) as planner:
        estimate = planner.estimate({})
    assert estimate.untraced is None
    return estimate.memory.total()


def gpt():
    return "gpt", ["task.sample_bytes=0", "data.batch_size=16", "data.micro_batch_size=4"]


def llama():
    pytest.importorskip("transformers", reason="needs the hf extra")
    causal_lm(words=1000, hidden_size=64, intermediate_size=192).model.save_pretrained("llama")
    rows = {"_target_": "tests.support.language_models.token_rows", "count": 32, "length": 128, "words": 1000}
    task = {"_target_": "runner.hf.CausalLM", "model": "llama"}
    return toys.bare(task=task, data={"train": rows, "batch_size": 16, "micro_batch_size": 4}), []


@over_nccl
@pytest.mark.parametrize(
    ("kind", "strategy"), [("context", "fsdp"), ("tensor", "ddp"), ("expert", "ddp"), ("expert", "fsdp")]
)
def test_the_plan_knows_each_kind_of_parallelism(on, device, kind, strategy):
    config, overrides = llama()
    if kind == "expert":
        sizes = {"words": 1000, "hidden_size": 64, **MIXTURE, "num_experts": 8, "moe_intermediate_size": 128}
        causal_lm("Qwen3Moe", **sizes).model.save_pretrained("llama")
    overrides += [*SHORT, device, "train.precision=bf16", f"train.strategy={strategy}", f"train.parallel.{kind}=2"]
    peak = max(on(2, lambda: peak_of(config, overrides)))
    assert planned(config, overrides, 2) / MB == pytest.approx(peak / MB, rel=0.1)


@pytest.mark.parametrize(
    ("processes", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp"), (2, "zero1"), (2, "zero2"), (2, "zero3")]
)
@pytest.mark.parametrize("job", [gpt, llama])
def test_the_plan_is_within_a_tenth_of_the_peak(on, device, job, processes, strategy):
    skip_unless_possible(strategy, processes)
    config, overrides = job()
    overrides += [*SHORT, device, "train.precision=bf16", f"train.strategy={strategy}"]
    peak = max(on(processes, lambda: peak_of(config, overrides)))
    assert planned(config, overrides, processes) == pytest.approx(peak, rel=0.1)


class Remembering(runner.Task):
    """It has a buffer of 32 MB, which each forward call changes."""

    def __init__(self):
        super().__init__()
        self.model = nn.Linear(5, 1)
        self.register_buffer("queue", torch.zeros(8 * MB))

    def forward(self, batch):
        self.queue[:5] += batch[0][0]
        return self.model(batch[0]).square().mean()


@pytest.mark.parametrize(("processes", "exact", "copies"), [(1, False, 2), (2, False, 2), (2, True, 3)])
def test_a_buffer_is_held_twice_or_in_an_exact_run_three_times(on, device, processes, exact, copies):
    data = {"train": {"_target_": "tests.support.toys.points", "count": 32}, "batch_size": 8, "micro_batch_size": 2}
    config = toys.bare(task={"_target_": f"{__name__}.Remembering"}, data=data)
    overrides = [*SHORT, device, f"train.exact={exact}", "train.allow_stateful_forward=true"]
    peak = max(on(processes, lambda: peak_of(config, overrides)))
    assert peak < (copies + 0.25) * 32 * MB
    assert planned(config, overrides, processes) == pytest.approx(peak, rel=0.1)


def test_the_plan_has_the_types_of_cudas_autocast():
    def types(device):
        x = torch.rand(2, 4, 3, 3, dtype=torch.bfloat16, device=device)
        results = {}
        with torch.autocast(device, torch.bfloat16):
            for name in as_on_gpu.FP32_ON_CUDA:
                if len(operator_named(name)._schema.arguments) == 1:
                    results[name] = operator_named(name)(x)
            results |= {
                "power": x**2,
                "softmax": x.softmax(1),
                "sum": x.sum(1),
                "norm": x.norm(dim=1),
                "layer norm": nn.functional.layer_norm(x, [3]),
                "rms norm": nn.functional.rms_norm(x, [3]),
                "group norm": nn.functional.group_norm(x, 2),
                "upsampling": nn.functional.interpolate(x, scale_factor=2),
                "padding": nn.functional.pad(x, [1] * 4, "reflect"),
                "gelu": nn.functional.gelu(x),
            }
        return {name: result.dtype for name, result in results.items()}

    with as_on_gpu.as_on_gpu():
        traced = types("cpu")
    assert traced == types("cuda") != types("cpu")


@pytest.mark.parametrize(("strategy", "bytes_per_parameter"), [("ddp", 4), ("fsdp", 4), ("zero1", 4), ("zero2", 2)])
def test_what_an_exact_run_adds_is_planned_and_at_most_four_bytes_a_parameter(
    on, device, strategy, bytes_per_parameter
):
    skip_unless_possible(strategy, 2)
    config, overrides = gpt()
    overrides += [*SHORT, device, f"train.strategy={strategy}", "task.model={width: 256, layers: 8}"]
    usual = max(on(2, lambda: peak_of(config, [*overrides, "name=usual"])))
    overrides.append("train.exact=true")
    exact = max(on(2, lambda: peak_of(config, overrides)))
    parameters = sum(each.numel() for each in runner.load_task("runs/gpt").parameters())
    maxima = 16 * 512  # each bucket's few largest elements take a whole block of the allocator
    assert exact - usual <= bytes_per_parameter * parameters + maxima
    assert planned(config, overrides, 2) == pytest.approx(exact, rel=0.1)
