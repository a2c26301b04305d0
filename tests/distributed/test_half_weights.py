"""Under bf16, sharded weights travel in 16 bits and are let go of, and the arithmetic stays that of ddp."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import runner
from tests.support import toys
from tests.support.language_models import causal_lm, token_rows
from tests.support.memory import allocated_bytes
from tests.support.runs import assert_close, assert_same_run, curve, weights

pytestmark = pytest.mark.slow

WIDTH, DEPTH = 512, 24
BF16 = {"data": {"batch_size": 2, "micro_batch_size": 1}, "optimizer": {"name": "SGD", "lr": 0.1}}
# Stage 3's own limits would let it keep all of so small a model.
SMALL_LIMITS = "{zero_optimization: {stage3_max_live_parameters: 600000, stage3_max_reuse_distance: 0}}"


class Raw(nn.Module):
    """A matrix that no known layer owns, used through a view."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return x @ self.matrix.T


class Pointwise(nn.Conv1d):
    def forward(self, x):
        return super().forward(x[..., None])[..., 0]


LAYERS = {"linear": lambda: nn.Linear(WIDTH, WIDTH, False), "conv": lambda: Pointwise(WIDTH, WIDTH, 1), "raw": Raw}


class Deep(runner.Task):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), LAYERS[kind]()) for _ in range(DEPTH))
        self.held = []

    def forward(self, batch):
        before, x = allocated_bytes(), batch[0]
        for block in self.blocks:
            x = x + block(x) / DEPTH
        self.held.append(allocated_bytes() - before)
        return x.square().mean()


class Gathers(TorchDispatchMode, runner.Callback):
    """The bytes that the all-gathers of the sixth step deliver. By then zero3's prefetching has settled."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def before_step(self, run):
        if run.step == 5:
            self.__enter__()

    def after_step(self, run):
        if run.step == 6:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "allgather" in function.name():
            self.bytes += sum(each.nbytes for each in torch.utils._pytree.tree_leaves(args[0]))
        return function(*args, **(kwargs or {}))


def layout(strategy):
    limits = [f"train.deepspeed={SMALL_LIMITS}"] * (strategy == "zero3")
    return [f"train.strategy={strategy}", f"name={strategy}", "train.precision=bf16", "train.steps=3", *limits]


@pytest.mark.parametrize("kind", LAYERS)
def test_no_rank_holds_the_model_and_the_result_is_that_of_ddp(on, kind):
    data = TensorDataset(torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(0)))

    def train(strategy):
        task, gathers = Deep(kind), Gathers()
        overrides = [*layout(strategy), "train.steps=6", "train.allow_stateful_forward=true"]  # for `held`
        runner.fit(toys.bare(**BF16), overrides=overrides, task=task, train=data, callbacks=[gathers])
        return max(task.held[2:]) / (DEPTH * WIDTH**2), gathers.bytes / (DEPTH * WIDTH**2) / 2

    assert on(2, lambda: train("ddp"))[0][0] > 2, "autocast's copies show in this measure"
    for strategy in ("fsdp", "zero3"):
        for held, gathered in on(2, lambda strategy=strategy: train(strategy)):
            assert held < 1, strategy
            assert gathered == pytest.approx(4 if kind == "raw" else 2, rel=0.1), strategy
        assert_close(weights(f"runs/{strategy}"), weights("runs/ddp"), 1e-6)


class Routed(runner.Task):
    """A large tied table, a scalar, and a layer that insists on fp32, as the router of a mixture of experts does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.router = nn.Embedding(2100, 64), nn.Linear(64, 2100)
        self.blocks = nn.Sequential(toys.Block(64, 0.1), toys.Block(64, 0.1))
        self.head, self.gain = nn.Linear(64, 2100, bias=False), nn.Parameter(torch.tensor(0.1))
        self.head.weight = self.table.weight

    def forward(self, batch):
        x = self.blocks(self.table(batch[0]))
        with torch.autocast("cpu", enabled=False):
            routes = self.router(x)
        assert x.dtype == routes.dtype == self.blocks[0].norm.weight.dtype == torch.float32
        return nn.functional.cross_entropy(self.gain * self.head(x) + routes, batch[0].flip(0))


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_what_autocast_leaves_in_fp32_stays_so_and_resumes_are_exact(fit_on, strategy):
    config, data = toys.bare(data={"batch_size": 9, "micro_batch_size": 3}), TensorDataset(torch.arange(27))

    def fit(*overrides, stop=99):
        given = {"task": Routed(), "train": data, "val": data, "callbacks": [toys.interrupt_at(stop)]}
        return fit_on(2, config, *overrides, "train.steps=6", **given).run_dir

    unbroken = fit(*layout(strategy))
    assert curve(unbroken) == pytest.approx(curve(fit(*layout("ddp"))), rel=2**-8)
    fit(*layout(strategy), "name=resumed", stop=2)
    assert_same_run(fit(*layout(strategy), "name=resumed"), unbroken)


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 1), ("ddp", 2), ("zero2", 2)])
def test_a_lora_base_is_held_in_bf16_with_the_same_result_and_is_given_back(on, strategy, processes):
    def train(name, save_frozen):
        task, seen = causal_lm(lora={"r": 2, "target_modules": ["q_proj"]}), set()
        task.save_frozen = save_frozen
        layer = task.model.get_base_model().model.layers[0].mlp.up_proj
        before = layer.weight.clone()
        watch = runner.on("after_step", lambda run: seen.add(layer.weight.dtype))
        overrides = [*layout(strategy), f"name={name}"]
        runner.fit(toys.bare(**BF16), overrides=overrides, task=task, train=token_rows(6), callbacks=[watch])
        return seen, torch.equal(layer.weight, before) and layer.weight.dtype == torch.float32

    assert on(processes, lambda: train("halved", False))[0] == ({torch.bfloat16}, True)
    assert on(processes, lambda: train("whole", True))[0] == ({torch.float32}, True)
    halved, whole = weights("runs/halved"), weights("runs/whole")
    assert_close(halved, {name: whole[name] for name in halved}, 0)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_transformers_model_under_fsdp_follows_ddp(fit_on, family):
    def fit(strategy):
        task = causal_lm(family, hidden_size=128, intermediate_size=256, words=1100)
        return curve(fit_on(2, toys.bare(**BF16), *layout(strategy), task=task, train=token_rows(6)).run_dir)

    assert fit("fsdp") == pytest.approx(fit("ddp"), rel=2**-8)
