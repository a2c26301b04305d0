"""Every layout gives the model that a plain torch loop gives."""

import math

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.runs import assert_close, curve, history, json_lines, weights

SHARDED = ["zero1", "zero2", "zero3", "fsdp"]
LAYOUTS = [("ddp", 1), ("ddp", 2), ("ddp", 3), *((each, count) for each in SHARDED for count in (1, 2, 3))]


@pytest.mark.parametrize(("strategy", "processes"), LAYOUTS)
def test_weights_and_metrics_match_plain_torch(fit_on, strategy, processes):
    task, steps = toys.plain_language()
    result = fit_on(processes, toys.language(), f"train.strategy={strategy}")

    assert_close(weights(result.run_dir), task.state_dict())
    for name, expected in zip(("loss", "lr", "grad_norm"), zip(*steps, strict=True), strict=True):
        assert curve(result.run_dir, f"train/{name}") == pytest.approx(expected, rel=1e-5)
    assert max(norm for *_, norm in steps) > 1, "clipping took part"
    for name, expected in task(toys.whole(toys.Sentences(13, seed=1))).items():
        assert result.metrics[f"val/{name}"] == pytest.approx(expected.item(), rel=1e-5)
    (start,) = history(result.run_dir, "start")
    assert (start["strategy"], start["processes"]) == (strategy, processes)


@pytest.mark.parametrize(
    ("processes", "overrides"),
    [
        (2, ["data.micro_batch_size=null"]),
        (3, ["data.micro_batch_size=1"]),
        (2, ["train.strategy=zero2", "train.offload=optimizer"]),
        (2, ["train.strategy=zero1", "train.offload=optimizer", "data.micro_batch_size=null"]),
        (2, ["train.strategy=zero3", "train.offload=all"]),
    ],
)
def test_other_cuts_and_offload_match_plain_torch(fit_on, processes, overrides):
    assert_close(weights(fit_on(processes, toys.language(), *overrides).run_dir), toys.plain_language()[0].state_dict())


@pytest.mark.parametrize(("processes", "strategy"), [(1, "ddp"), (3, "zero2"), (3, "fsdp")])
def test_dummies_and_the_flop_count_leave_the_batch_alone(fit_on, processes, strategy):
    overrides = "task._target_=tests.support.toys.Consuming", f"train.strategy={strategy}", "log.peak_tflops=1"
    result = fit_on(processes, toys.language(), *overrides)
    assert_close(weights(result.run_dir), toys.plain_language()[0].state_dict())
    assert json_lines(result.run_dir / "metrics.jsonl")[0]["perf/mfu"] > 0


def test_shuffling_augmentation_and_dropout_ignore_processes_and_workers(fit_on):
    config = toys.noisy(batchnorm=False)
    alone = weights(runner.fit(config).run_dir)
    assert_close(weights(runner.fit(config, overrides=["data.workers=2", "name=workers"]).run_dir), alone, 0)
    often = ["log.every_steps=1", "eval.every_steps=1", "checkpoint.every_steps=1", "name=often"]
    assert_close(weights(runner.fit(config, overrides=often).run_dir), alone, 0)
    for processes, strategy, workers in [(2, "ddp", 1), (3, "ddp", 0), (2, "zero3", 0), (3, "fsdp", 0)]:
        overrides = f"train.strategy={strategy}", f"data.workers={workers}", f"name={strategy}{processes}"
        assert_close(weights(fit_on(processes, config, *overrides).run_dir), alone)
    other_seed = weights(runner.fit(config, overrides=["seed=1", "name=other"]).run_dir)
    assert not torch.allclose(other_seed["model.0.weight"], alone["model.0.weight"], atol=1e-2)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_activation_checkpointing_keeps_the_dropout_masks(fit_on, on, strategy):
    config = toys.language(task={"_target_": "tests.support.toys.Language", "dropout": 0.3})
    expected = weights(runner.fit(config, overrides=["name=plain"]).run_dir)

    def count_block_passes():
        passes = []

        def watch(run):
            run.task.blocks[0].norm.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))

        overrides = [f"train.strategy={strategy}", "train.activation_checkpointing=Block"]
        runner.fit(config, overrides=overrides, callbacks=[runner.on("before_run", watch)])
        return sum(passes)

    assert on(2, count_block_passes)[0] == 2 * 4 * (2 + 2 + 1), "each of rank zero's passes ran twice"
    assert_close(weights("runs/run"), expected)


def test_activation_checkpointing_counts_a_batch_once_in_batchnorm():
    expected = weights(runner.fit(toys.noisy(name="plain")).run_dir)
    result = runner.fit(toys.noisy(), overrides=["train.activation_checkpointing=Sequential"])
    assert_close(weights(result.run_dir), expected, 0)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_autocast_over_fp32_weights(on, strategy, precision):
    def train():
        seen = set()

        def watch(run):
            run.task.model[0].register_forward_hook(lambda _, inputs, output: seen.add((inputs[0].dtype, output.dtype)))

        overrides = [f"train.strategy={strategy}", f"train.precision={precision}", "train.epochs=10"]
        runner.fit(toys.noisy(), overrides=overrides, callbacks=[runner.on("before_run", watch)])
        return seen

    assert on(2, train)[0] == {(torch.float32, {"bf16": torch.bfloat16, "fp16": torch.float16}[precision])}
    assert {each.dtype for each in weights("runs/run").values()} == {torch.float32, torch.int64}
    exact = curve(runner.fit(toys.noisy(name="exact"), overrides=["train.epochs=10"]).run_dir)
    assert curve("runs/run") == pytest.approx(exact, abs=0.05)
    assert exact[-1] < 0.8 * exact[0]


class Overflowing(runner.Task):
    """Its gradient is 4, which overflows fp16 at the scales 2^16, 2^15 and 2^14."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.linear.weight)

    def forward(self, batch):
        return 4 * self.linear(batch[0]).float().mean()


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 1), ("ddp", 2), ("zero2", 2), ("fsdp", 2)])
def test_fp16_skips_overflows_and_halves_the_scale(fit_on, strategy, processes):
    config = toys.bare(
        data={"batch_size": processes},
        train={"steps": 5, "precision": "fp16", "strategy": strategy},
        optimizer={"name": "SGD", "lr": 0.01},
        schedule={"name": "constant"},
    )
    result = fit_on(processes, config, task=Overflowing(), train=torch.utils.data.TensorDataset(torch.ones(6, 1)))
    assert [skip["step"] for skip in history(result.run_dir, "skip")] == [1, 2, 3]
    assert weights(result.run_dir)["linear.weight"].item() == pytest.approx(1 - 2 * 0.01 * 4)
    assert result.metrics["train/grad_norm"] == 4


def test_a_batch_with_every_label_masked_changes_nothing(fit_on):
    data = torch.utils.data.Subset(toys.Sentences(23), [0, 1, 2, 3, 4, 5])
    config = toys.bare(data={"batch_size": 3, "shuffle": False}, schedule={"name": "constant"})
    task = toys.Language()
    one = weights(fit_on(2, config, "train.steps=1", "name=one", task=task, train=data).run_dir)
    result = fit_on(2, config, "train.steps=2", "train.strategy=zero2", task=task, train=data)
    assert_close(weights(result.run_dir), one)
    assert math.isfinite(result.last_loss)


def test_sparse_gradients_train_on_two_processes(fit_on):
    torch.manual_seed(0)
    task = runner.tasks.Supervised(nn.Embedding(9, 3, sparse=True))
    data = torch.utils.data.TensorDataset(torch.arange(9), torch.arange(9) % 3)
    config = toys.bare(
        data={"batch_size": 4}, train={"epochs": 3, "clip_grad_norm": 0.1}, optimizer={"name": "SparseAdam"}
    )
    alone, together = (weights(fit_on(n, config, f"name=on{n}", task=task, train=data).run_dir) for n in (1, 2))
    assert_close(together, alone)
    assert not torch.equal(alone["model.weight"], task.model.weight)


@pytest.mark.parametrize(("strategy", "optimizer"), [("zero2", "Adafactor"), ("zero2", "LBFGS"), ("fsdp", "LBFGS")])
def test_sharding_refuses_an_optimizer_that_is_not_elementwise(fit_on, strategy, optimizer):
    with pytest.raises(runner.InputError, match=f"{optimizer} is not element-wise"):
        fit_on(2, toys.noisy(optimizer={"name": optimizer}), f"train.strategy={strategy}")


def test_sync_batchnorm_is_refused_on_a_cpu(fit_on):
    with pytest.raises(runner.InputError, match="needs GPUs"):
        fit_on(2, toys.noisy(), "train.sync_batchnorm=true")


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_weights_built_outside_memory_are_the_usual_ones(fit_on, strategy):
    config = toys.language(task={"_target_": "tests.support.toys.Language", "width": 160}, optimizer={"name": "SGD"})
    expected = weights(runner.fit(config, overrides=["name=plain"]).run_dir)
    assert_close(weights(fit_on(2, config, f"train.strategy={strategy}", "train.init_memory_mb=0").run_dir), expected)
