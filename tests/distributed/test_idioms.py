"""What other people's modules do with their parameters, under the strategies that replace or flatten those."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is")


class Layer(nn.Module):
    """A linear layer, other members, and a function in place of `forward`."""

    def __init__(self, function=lambda self, x: self.linear(x), **members):
        super().__init__()
        self.function, self.linear = function, nn.Linear(7, 7)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def with_hooks_and_attributes():
    layer = Layer(lambda self, x: self.linear(x) * self.linear.weight.gain)
    layer.linear.weight.gain = 2
    layer.linear.weight.register_hook(lambda gradient: gradient * (torch.arange(7) < 4))
    layer.linear.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad * 0))
    return layer


def with_an_empty_parameter():
    return Layer(lambda self, x: self.linear(x.to(self.anchor.device)), anchor=nn.Parameter(torch.empty(0)))


def with_integers():
    order = nn.Parameter(torch.randperm(7), requires_grad=False)
    return Layer(lambda self, x: self.linear(x)[..., self.order], order=order)


def with_an_expanded_buffer():
    layer = Layer(lambda self, x: self.linear(x) + self.table[0])
    layer.register_buffer("table", torch.arange(7.0).expand(3, 7))
    return layer


def transposed():
    layer = Layer()
    layer.linear.weight = nn.Parameter(layer.linear.weight.detach().t())
    return layer


def scripted():
    return torch.jit.script(nn.Linear(7, 7))


def mapped():
    return Layer(lambda self, x: torch.vmap(self.linear)(x[:, 0])[:, None] + x)


def fit(make, name, *overrides, stop=99, callbacks=()):
    torch.manual_seed(0)
    task, config = toys.Language(), toys.language(task=None, name=name)
    task.blocks[1] = make()
    runner.fit(config, overrides=overrides, task=task, callbacks=[*callbacks, toys.interrupt_at(stop)])


@pytest.mark.parametrize(
    ("make", "strategies", "exact_ones"),
    [
        (with_hooks_and_attributes, ["fsdp"], ["fsdp"]),
        (with_an_empty_parameter, ["ddp", "zero2", "fsdp"], ["zero2", "fsdp"]),
        (with_integers, ["fsdp"], ["fsdp"]),
        (with_an_expanded_buffer, ["ddp"], []),
        (transposed, ["zero2", "zero3"], []),
        (scripted, ["ddp", "zero2", "fsdp"], ["fsdp"]),
    ],
)
def test_two_processes_and_a_resume_give_the_weights_of_one(on, capsys, make, strategies, exact_ones):
    fit(make, "one", "train.exact=true")
    for strategy in strategies:
        for stop in (4, 99):
            on(2, lambda each=strategy, stop=stop: fit(make, each, f"train.strategy={each}", stop=stop))
        assert_close(weights(f"runs/{strategy}"), weights("runs/one"))
    for strategy in exact_ones:
        on(2, lambda each=strategy: fit(make, f"exact-{each}", f"train.strategy={each}", "train.exact=true"))
        assert_same_run(f"runs/exact-{strategy}", "runs/one")
    assert "warning:" not in "".join(capsys.readouterr())


def test_a_gradient_hook_that_a_handler_adds_is_called_under_fsdp(on):
    mask = runner.on("before_run", lambda run: run.task.blocks[1].linear.bias.register_hook(torch.zeros_like))
    on(2, lambda: fit(Layer, "fsdp", "train.strategy=fsdp", callbacks=[mask]))
    torch.manual_seed(0)
    toys.Language()
    assert torch.equal(weights("runs/fsdp")["blocks.1.linear.bias"], Layer().linear.bias)


def test_vmap_in_bf16_is_exact_under_fsdp(on):
    overrides = "train.exact=true", "train.precision=bf16"
    fit(mapped, "one", *overrides)
    on(2, lambda: fit(mapped, "fsdp", *overrides, "train.strategy=fsdp"))
    assert_same_run("runs/fsdp", "runs/one")


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_weight_that_is_used_where_it_is_not_gathered_gets_the_way_out(on, strategy):
    def listed():
        layer = Layer(lambda self, x: functional.linear(x.flatten(0, 1), self.weights[0]).view_as(x))
        layer.weights = [layer.linear.weight]
        return layer

    def notes():
        with pytest.raises(RuntimeError) as caught:
            fit(listed, strategy, f"train.strategy={strategy}")
        return caught.value.__notes__

    assert "Use train.strategy=zero2 or ddp" in on(2, notes)[0][0]
