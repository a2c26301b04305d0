"""What the strategies send and hold, beyond the result."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import runner
from runner.distributed.model.buffers import Buffers
from tests.support import toys


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **(kwargs or {}))


def calls_of_step_three(task, data, *overrides):
    calls = Calls()
    handlers = [
        runner.on("before_step", lambda run: calls.__enter__(), once=3),
        runner.on("after_step", lambda run: calls.__exit__(None, None, None), once=3),
    ]
    config = toys.bare(data={"batch_size": 2}, train={"steps": 3}, optimizer={"name": "SGD"})
    config["checkpoint"] = {"keep_best": 0}
    runner.fit(config, overrides=overrides, task=task, train=data, callbacks=handlers)
    return calls.names


def test_fsdp_gathers_each_block_twice_and_the_rest_once(on):
    names = on(2, lambda: calls_of_step_three(toys.Language(), [*toys.Sentences(3)] * 2, "train.strategy=fsdp"))[0]
    assert sum("allgather" in name for name in names) == 2 * 2 + 1


@pytest.mark.parametrize("strategy", ["zero1", "zero2"])
def test_zero_reduces_while_the_backward_pass_goes_on(on, strategy):
    def calls():
        task = runner.tasks.Supervised(nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))))
        small = "train.deepspeed={zero_optimization: {reduce_bucket_size: 40}}"
        return calls_of_step_three(task, toys.points(6), f"train.strategy={strategy}", small)

    names = on(2, calls)[0]
    products = [index for index, name in enumerate(names) if name == "aten::mm"]
    assert any("reduce" in name and "c10d" in name for name in names[products[0] : products[-1]])


def test_zero3_gathers_the_next_layer_while_a_large_one_runs(on):
    def states():
        model, seen = nn.Sequential(nn.Linear(2900, 2900), nn.Linear(2900, 64)), []  # the first is beyond a bucket
        watch = runner.on(
            "before_step",
            lambda run: model[0].register_forward_pre_hook(
                lambda *_: seen.append(next(model[1].parameters()).ds_status.name)
            ),
            once=3,
        )
        config = toys.bare(data={"batch_size": 2}, train={"steps": 3, "strategy": "zero3"}, optimizer={"name": "SGD"})
        data = TensorDataset(torch.ones(6, 2900), torch.arange(6))
        runner.fit(config, task=runner.tasks.Supervised(model), train=data, callbacks=[watch])
        return seen, nn.functional.linear is torch._C._nn.linear

    assert on(2, states)[0] == (["INFLIGHT"], True)


def test_ddp_accumulates_in_its_buckets(on):
    def storages():
        task, seen = toys.supervised(), []

        def count(*_):
            gradients = [each.grad for each in task.parameters() if each.grad is not None]
            seen.append(len({each.untyped_storage().data_ptr() for each in gradients}))

        task.register_forward_pre_hook(count)
        config = toys.bare(data={"batch_size": 8, "micro_batch_size": 2}, train={"steps": 2})
        runner.fit(config, task=task, train=toys.points(16))
        return seen[-1]

    assert on(2, storages) == [1, 1], "before the last micro-batch, all four gradients were in one bucket"


def test_buffers_are_written_back_with_one_call_for_each_type():
    norms = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(20)))
    with Calls() as calls, Buffers(norms).preserved():
        norms(torch.randn(4, 3))
        calls.names.clear()
    assert [name for name in calls.names if "copy" in name] == ["aten::_foreach_copy_"] * 2
    assert all(norm.num_batches_tracked == 0 and not norm.running_mean.any() for norm in norms)
