"""Processes and micro-batches that use different parameters, or one parameter in several backward passes."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.distributed.world import World
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

pytestmark = pytest.mark.slow

ADAMW = {"lr": 0.02, "weight_decay": 0.5, "eps": 1e-4}
CONFIG = toys.bare(
    data={"batch_size": 4, "micro_batch_size": 1, "shuffle": False},
    train={"epochs": 1},
    optimizer=ADAMW,
    schedule={"name": "constant"},
)
OFFLOAD = "train.offload=optimizer"
SMALL_BUCKETS = "train.deepspeed={zero_optimization: {reduce_bucket_size: 30}}"


def samples():
    """The last batch is one sample. The second uses one way only, and the third is the first to use way 2."""
    ways = [0, 1, 1, 0, 1, 1, 1, 1, 2, 0, 1, 2, 0, 0, 2, 1, 0]
    return TensorDataset(toys.points(17).tensors[0], torch.tensor(ways))


def plain(task, data, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(task.parameters(), **ADAMW)
    for batch in DataLoader(range(len(data)), batch_size=4):
        optimizer.zero_grad()
        for index in batch:
            (task(toys.whole([data[index]])) / len(batch)).backward()
        optimizer.step()
    return task.state_dict()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, way):
        return self.experts[way](x).tanh()


class Heads(runner.Task):
    """It chooses among blocks of two shapes, and among experts within a block. The last head is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.layers = nn.Linear(5, 5), nn.ModuleList([Experts()])
        self.heads = nn.ModuleList(nn.Linear(5, width) for width in (1, 1, 3, 1))

    def forward(self, batch):
        x, (way,) = batch
        return (self.heads[way](self.layers[0](self.body(x), way)) - way).square().mean()


@pytest.mark.parametrize(
    ("processes", "strategy", "overrides"),
    [
        *((2, strategy, []) for strategy in ("ddp", "zero1", "zero2", "fsdp")),
        *((3, strategy, []) for strategy in ("ddp", "fsdp")),
        (3, "zero2", [SMALL_BUCKETS]),
        (2, "zero2", [OFFLOAD]),
        (1, "zero3", []),
    ],
)
def test_heads_and_experts_train_and_validate_as_in_plain_torch(fit_on, processes, strategy, overrides):
    task, data = Heads(), samples()
    result = fit_on(processes, CONFIG, f"train.strategy={strategy}", *overrides, task=Heads(), train=data, val=data)
    assert_close(weights(result.run_dir), plain(task, data))
    loss = sum(task(batch).item() for batch in DataLoader(data)) / len(data)
    assert result.metrics["val/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("strategy", "precision"), [("zero2", "fp32"), ("fsdp", "fp32"), ("fsdp", "bf16")])
def test_heads_resume_bit_for_bit(fit_on, strategy, precision):
    def fit(name, *callbacks):
        overrides = f"name={name}", f"train.strategy={strategy}", f"train.precision={precision}"
        return fit_on(3, CONFIG, *overrides, task=Heads(), train=samples(), callbacks=callbacks)

    assert fit("cut", runner.on("after_step", lambda run: run.interrupt(), once=2)).status == "interrupted"
    assert_same_run(fit("cut").run_dir, fit("whole").run_dir)


@pytest.mark.parametrize("agreeing_steps", [0, 3])
@pytest.mark.parametrize("way", [1, 2])
def test_zero3_stops_on_every_process_before_a_wrong_update(on, agreeing_steps, way):
    def fit():
        steps = []
        data = TensorDataset(torch.ones(16, 5), torch.tensor([0] * (4 * agreeing_steps) + [0, way] * 8)[:16])
        count = runner.on("after_step", lambda run: steps.append(run.step))
        with pytest.raises(runner.InputError, match=r"same parameters.*Use train.strategy=fsdp"):
            runner.fit(CONFIG, overrides=["train.strategy=zero3"], task=Heads(), train=data, callbacks=[count])
        return len(steps)

    assert on(2, fit) == [agreeing_steps] * 2


def test_zero3_takes_processes_that_change_their_way_together(fit_on):
    data = TensorDataset(toys.points(16).tensors[0], torch.tensor([0, 0, 0, 0, 0, 2, 1, 0]).repeat_interleave(2))
    result = fit_on(2, CONFIG, "train.strategy=zero3", task=Heads(), train=data)
    assert_close(weights(result.run_dir), plain(Heads(), data))


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp"])
def test_steps_that_go_alike_need_no_negotiation(on, strategy):
    def gathers():
        calls, counts, gather = [], [], World.gather
        count = runner.on("after_step", lambda run: counts.append(len(calls)))
        overrides = [f"train.strategy={strategy}", "train.steps=6", "data.batch_size=4", "data.micro_batch_size=1"]
        task = runner.tasks.Supervised(nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 3)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "gather", lambda *args: calls.append(None) or gather(*args))
            config = toys.bare(log={"every_steps": 9})
            runner.fit(config, overrides=overrides, task=task, train=toys.points(24), callbacks=[count])
        return counts[4] - counts[2]

    assert on(2, gathers) == [0, 0]


class Mixtral(runner.Task):
    def __init__(self):
        super().__init__()
        from transformers import MixtralConfig, MixtralForCausalLM

        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 8}
        self.model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, experts_implementation="eager"))

    def forward(self, batch):
        return self.model(batch[0], labels=batch[0], use_cache=False).loss


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp"])
def test_a_transformers_mixture_of_experts_trains_as_in_plain_torch(fit_on, strategy):
    data = TensorDataset(toys.Sentences(12).tokens[:, :3])
    result = fit_on(2, CONFIG, f"train.strategy={strategy}", task=Mixtral(), train=data)
    assert_close(weights(result.run_dir), plain(Mixtral(), data))


class Looped(runner.Task):
    """One layer, used within reentrant checkpoints as often as the sample says, and once more outside them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers = nn.Linear(5, 5), nn.ModuleList([nn.Linear(5, 5)])

    def forward(self, batch):
        x = self.first(batch[0])
        for _ in range(batch[1][0]):
            x = checkpoint(self.layers[0], x, use_reentrant=True).tanh()
        return self.layers[0](x).square().mean()


@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        *((strategy, []) for strategy in ("ddp", "zero1", "zero2", "zero3", "fsdp")),
        *((strategy, [OFFLOAD]) for strategy in ("zero1", "zero2", "zero3")),
        ("zero2", [SMALL_BUCKETS]),
    ],
)
def test_a_reentrant_checkpoint_around_a_layer_that_is_used_again(fit_on, strategy, overrides):
    loops = [2] * 13 if strategy == "zero3" else [0, 0, 0, 0, 0, 0, 0, 2, 1, 2, 2, 0, 2]
    data = TensorDataset(toys.points(13).tensors[0], torch.tensor(loops))
    result = fit_on(2, CONFIG, f"train.strategy={strategy}", *overrides, task=Looped(), train=data)
    assert_close(weights(result.run_dir), plain(Looped(), data))


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.5})])
def test_zero_leaves_unused_parameters_alone_with_other_optimizers(fit_on, name, options):
    task, options = Heads(), {"lr": 0.02, "weight_decay": 0.5, **options}
    config = CONFIG | {"optimizer": {"name": name, **options}}
    result = fit_on(2, config, "train.strategy=zero1", task=Heads(), train=samples())
    assert_close(
        weights(result.run_dir), plain(task, samples(), getattr(torch.optim, name)(task.parameters(), **options))
    )
