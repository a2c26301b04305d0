"""What plain torch takes, Lockstep takes."""

import copy

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

import runner
from runner.optim.elementwise import is_elementwise
from runner.tools.evaluate import evaluate
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

CONFIG = toys.bare(
    data={"batch_size": 8, "micro_batch_size": 4, "shuffle": False}, train={"epochs": 2}, schedule={"name": "constant"}
)


def lazy():
    return runner.tasks.Supervised(nn.Sequential(nn.LazyLinear(6, bias=False), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
def test_lazy_layers_become_what_a_seeded_first_call_makes_them(fit_on, strategy):
    config = toys.noisy(task={"_target_": f"{__name__}.lazy"}, optimizer={"name": "SGD", "lr": 0.1})
    torch.manual_seed(0)
    (called := lazy()).eval()(toys.points(2).tensors)
    expected = runner.fit(config | {"name": "called"}, task=called).task.state_dict()
    for stop in (5, 99):
        fit_on(2, config, f"train.strategy={strategy}", callbacks=[toys.interrupt_at(stop)])
    assert_close(weights("runs/run"), expected)
    assert_close(runner.load_task("runs/run").state_dict(), expected)
    assert evaluate("runs/run/config.yaml", "last", ["train.strategy=ddp"]) == 0


def test_a_lazy_layer_that_is_never_called_is_named():
    (task := lazy()).spare = nn.LazyLinear(2)
    with pytest.raises(runner.InputError, match=r"spare.weight is lazy"):
        runner.fit(toys.noisy(), task=task)


class Interpolating(torch.optim.Optimizer):
    """It trains between its iterate and their mean, and is measured at the mean. Switching rounds."""

    def __init__(self, params, lr=0.3):
        super().__init__(params, {"lr": lr, "training": False, "count": 0})

    def _switch(self, training, weight):
        for group in self.param_groups:
            for each in group["params"] if group["training"] != training else ():
                if self.state[each]:
                    each.data.lerp_(self.state[each]["iterate"], weight)
            group["training"] = training

    def train(self):
        self._switch(True, 0.3)

    def eval(self):
        self._switch(False, 1 - 1 / 0.7)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"]
            group["count"] += 1
            for each in group["params"]:
                iterate = self.state[each].setdefault("iterate", each.clone())
                mean = each.lerp(iterate, 1 - 1 / 0.7).lerp(
                    iterate.sub_(each.grad, alpha=group["lr"]), 1 / group["count"]
                )
                each.copy_(mean.lerp(iterate, 0.3))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_optimizer_with_modes_is_measured_saved_and_exported_in_eval_mode(fit_on, strategy):
    data, plain = toys.points(24), toys.supervised()
    (optimizer := Interpolating(plain.parameters())).train()
    for batch in [*torch.utils.data.DataLoader(data, 8)] * 2:
        optimizer.zero_grad()
        plain(batch)["loss"].backward()
        optimizer.step()
    optimizer.eval()

    def fit(*overrides, stop=99):
        config = CONFIG | {"optimizer": {"_target_": f"{__name__}.Interpolating"}}
        given = {"task": toys.supervised(), "train": data, "val": data, "callbacks": [toys.interrupt_at(stop)]}
        return fit_on(2, config, f"train.strategy={strategy}", *overrides, **given)

    fit(stop=2)
    assert fit().last_loss == pytest.approx(plain(data.tensors)["loss"].item(), rel=1e-5)
    assert_close(weights("runs/run"), plain.state_dict())
    assert_close(runner.load_task("runs/run", task=toys.supervised()).state_dict(), weights("runs/run"), 0)
    assert_close(weights(fit("name=often", "eval.every_steps=1").run_dir), weights("runs/run"), 0)
    fit("name=retuned", stop=2)
    fit("name=retuned", "optimizer.lr=0.3", "train.allow_changes=optimizer")  # its count must survive this
    assert_close(weights("runs/retuned"), weights("runs/run"), 0)
    with pytest.raises(runner.InputError, match="would change DeepSpeed's copy"):
        fit("name=zero", "train.strategy=zero2")


def test_handlers_that_switch_such_an_optimizer_themselves_still_work():
    def fit(name, *callbacks):
        task, data = toys.supervised(), toys.points(24)
        given = {"task": task, "train": data, "val": data, "optimizer": Interpolating(task.parameters())}
        return runner.fit(CONFIG | {"name": name}, **given, callbacks=callbacks).task.state_dict()

    to_eval = runner.on("before_eval", lambda run: run.optimizers["main"].eval())
    to_train = runner.on("after_eval", lambda run: run.optimizers["main"].train())
    assert_close(fit("by-hand", to_eval, to_train), fit("left"))


@pytest.mark.parametrize("named", [False, True])
def test_a_metric_collection_is_computed_over_the_whole_set(fit_on, named):
    options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    collection = torchmetrics.MetricCollection(
        {"f1": torchmetrics.F1Score(**options), "recall": torchmetrics.Recall(**options)}
    )
    task = runner.tasks.Supervised(toys.net(), functional.cross_entropy, {"all": collection} if named else collection)
    result = fit_on(2, CONFIG, task=copy.deepcopy(task), train=toys.points(24), val=(val := toys.points(41, 1)))
    task.load_state_dict(weights(result.run_dir))
    for name, value in collection(task.model(val.tensors[0]), val.tensors[1]).items():
        assert result.metrics[f"val/{'all/' * named}{name}"] == pytest.approx(value.item())


class Lookahead(torch.optim.Optimizer):
    """It keeps state in the optimizer that it wraps, in an attribute, and under a key that is no parameter."""

    def __init__(self, params):
        self.inner, self.steps = torch.optim.Adam(params, 0.05), 0
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        self.state["pull"] = self.state.get("pull", 0.5) * 0.9
        for each in self.param_groups[0]["params"] if self.steps % 3 == 0 else ():
            each.copy_(self.state[each].setdefault("slow", each.clone()).lerp_(each, self.state["pull"]))


def test_an_optimizer_that_wraps_another_resumes_exactly(fit_on):
    config = toys.noisy(optimizer={"_target_": f"{__name__}.Lookahead"}, schedule={"name": "constant"})
    fit_on(2, config, callbacks=[toys.interrupt_at(4)])
    assert_same_run(fit_on(2, config).run_dir, fit_on(2, config, "name=unbroken").run_dir)


class Normalising(torch.optim.Optimizer):
    """Its step follows a sum over all parameters, as Prodigy's does."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        norm = torch.nn.utils.get_total_norm([each.grad for each in group["params"]])
        for each in group["params"]:
            each.sub_(each.grad / norm, alpha=1e-5 * group["lr"])


def test_an_optimizer_that_sums_over_parameters_is_not_sharded(fit_on):
    config = toys.noisy(optimizer={"_target_": f"{__name__}.Normalising"})
    with pytest.raises(runner.InputError, match="Normalising is not element-wise"):
        fit_on(2, config, "train.strategy=fsdp")
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"):
        assert is_elementwise(getattr(torch.optim, name)([nn.Parameter(torch.ones(1))])), name
