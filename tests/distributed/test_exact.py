"""`train.exact`: any sequence of layouts ends on the bits of one process."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import IterableDataset

import runner
from runner.distributed.gradients.exact import exchange
from tests.support import toys
from tests.support.exact import TRAITS, Mixed, assert_same_bits, bits, mixed, through
from tests.support.runs import assert_close, curve, weights

pytestmark = pytest.mark.slow

ALONE = [(1, "ddp")]
LAYOUTS = list(itertools.product((1, 2, 3), ("ddp", "fsdp", "zero1", "zero2")))
TOUR = [(3, "fsdp"), (2, "zero1"), (3, "ddp"), (2, "fsdp")]
OPTIMIZERS = [{"lr": 0.01, "weight_decay": 0.1}, {"name": "SGD", "lr": 0.05}, {"name": "RMSprop", "lr": 0.003}]
names = map(str, itertools.count())


def assert_as_alone(on, config, layouts, make=dict):
    moved = through(on, next(names), config, layouts, **make())
    alone = through(on, next(names), config, ALONE, **make())
    assert_same_bits(moved, alone)
    return alone


@settings(max_examples=8)
@given(
    traits=st.sets(st.sampled_from([*TRAITS, "reentrant"])).map(sorted),
    cut=st.tuples(st.integers(2, 23), st.integers(1, 6)),
    precision=st.sampled_from(["fp32", "bf16", "fp16"]),
    optimizer=st.sampled_from(OPTIMIZERS),
    layouts=st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3),
)
@example(TRAITS, (11, 3), "fp32", OPTIMIZERS[0], TOUR)
@example([*TRAITS, "reentrant"], (11, 3), "bf16", OPTIMIZERS[0], TOUR)
def test_any_task_cut_and_layouts_give_the_same_bits(on, traits, cut, precision, optimizer, layouts):
    assert_as_alone(on, mixed(traits, *cut, precision=precision) | {"optimizer": optimizer}, layouts)


def test_without_it_the_same_layouts_give_other_bits(on):
    config = mixed(exact=False)
    assert bits(through(on, "two", config, [(2, "ddp")])) != bits(through(on, "one", config, ALONE))


def test_the_weights_are_those_of_a_plain_loop_that_adds_in_fp64(on):
    traits = ["tied", "frozen", "unused", "branches", "twice", "attention", "batchnorm"]
    config = mixed(traits, steps=3, clip_grad_norm=None) | {
        "optimizer": OPTIMIZERS[1],
        "schedule": {"name": "constant"},
    }
    torch.manual_seed(0)
    task, data = Mixed(traits), toys.Sentences(23)
    optimizer = torch.optim.SGD(task.parameters(), lr=0.05, fused=True)
    for cuts in ([0, 3, 6, 9, 11], [11, 14, 17, 20, 22], [22, 23]):
        parts = [toys.whole([data[index] for index in range(*span)]) for span in itertools.pairwise(cuts)]
        sums = {}
        for part in filter(task.weight, parts):
            (task(part)["loss"] * (task.weight(part) / sum(map(task.weight, parts)))).backward()
            for parameter in filter(lambda each: each.grad is not None, task.parameters()):
                sums[parameter], parameter.grad = sums.get(parameter, 0) + parameter.grad.double(), None
        for parameter, total in sums.items():
            parameter.grad = total.float()
        optimizer.step()
        optimizer.zero_grad()
    trained = weights(through(on, "exact", config, [(3, "fsdp")]))
    assert_close(trained, task.state_dict(), tolerance=1e-6)


class Overflowing(Mixed):
    def forward(self, batch):
        outputs = super().forward(batch)
        return outputs | {"loss": outputs["loss"] * (torch.inf if len(batch["tokens"]) == 1 else 1)}


def test_skipped_updates_recomputed_activations_and_a_late_unfreezing(on):
    config = mixed(precision="fp16", activation_checkpointing=["Layer"]) | {"guard": {"max_skipped_share": 1}}
    config["task"]["_target_"] = f"{__name__}.Overflowing"
    assert curve(assert_as_alone(on, config, TOUR), "train/skipped")[-1] >= 2

    def thawed():
        torch.manual_seed(0)
        task, thaw = Mixed(), runner.on("before_step", lambda run: run.task.first.requires_grad_(run.step >= 3))
        return {"task": task, "optimizer": torch.optim.Adam(task.parameters(), fused=True), "callbacks": [thaw]}

    config = {key: value for key, value in mixed().items() if key not in ("task", "optimizer")}
    alone = assert_as_alone(on, config, [(3, "fsdp"), (2, "fsdp"), (3, "ddp")], thawed)
    assert "optimizer/main/first.weight/exp_avg" in bits(alone)


class Jumping(Mixed):
    """Its gradient grows and shrinks a million times from one step to the next, and it uses its batch up."""

    def before_step(self, run):
        self.factor = (1, 1e6, 1, 1e-6, 1, torch.nan, 1e6, 1e-6)[run.step]

    def forward(self, batch):
        outputs = super().forward({"tokens": batch["tokens"], "labels": batch.pop("labels")})
        return outputs | {"loss": outputs["loss"] * (self.factor if self.training else 1)}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_gradients_that_jump_a_million_times_or_are_not_finite(on, precision):
    config = mixed(precision=precision) | {"log": {"every_steps": 1, "wandb": {"mode": "disabled"}}}
    config["task"]["_target_"] = f"{__name__}.Jumping"
    config["guard"] = {"max_skipped_share": 1}
    alone = assert_as_alone(on, config, [(2, "zero2"), (3, "zero1"), (2, "ddp"), (3, "fsdp")])
    if precision == "fp32":
        usual = through(on, next(names), config | {"train": config["train"] | {"exact": False}}, ALONE)
        ours, theirs = (list(filter(None, curve(run, "train/grad_norm"))) for run in (alone, usual))
        assert len(ours) == 7 and ours == pytest.approx(theirs, rel=1e-3)


class Precise(runner.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.real, self.complex = nn.Linear(5, 9).double(), nn.Linear(9, 3, dtype=torch.complex64)

    def forward(self, batch):
        return (self.complex(self.real(batch[0].double()).to(torch.complex64)) - 1j).abs().mean()


def test_weights_in_fp64_and_complex_ones(on):
    config = toys.bare(data={"batch_size": 12, "micro_batch_size": 2}, train={"steps": 6, "exact": True})
    assert_as_alone(on, config, [(2, "ddp"), (3, "ddp")], lambda: {"task": Precise(), "train": toys.points(40)})


class Duel(runner.Task):
    """Two updates in a step, one of them by a line search, and a buffer that forward calls keep changing."""

    def __init__(self):
        super().__init__()
        self.maker, self.judge = toys.net(0.2, batchnorm=True), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 1))

    def forward(self, batch):
        return (self.judge(self.maker(batch[0]))[:, 0] - batch[1]).square().mean()

    def weight(self, batch):
        return float(batch[1][0] != 1)  # so that rank zero does not always have the first micro-batch

    def update(self, step):
        step.minimize(self, "judge")
        step.minimize(lambda batch: self(batch) + self.maker(torch.randn(4, 5)).square().mean(), "maker")


def test_a_tasks_own_update(on):
    optimizers = {"judge": {"params": ["judge"], "name": "LBFGS", "max_iter": 2}, "maker": {"params": ["maker"]}}
    config = toys.noisy(task={"_target_": f"{__name__}.Duel"}, optimizers=optimizers, schedule={"name": "constant"})
    del config["optimizer"]
    config["train"] = {"steps": 6, "exact": True, "device": "cpu"}
    assert_as_alone(on, config, [(3, "ddp"), (2, "ddp")])


class Endless(IterableDataset):
    def __init__(self, seed):
        self.data = toys.points(40, seed)

    def __iter__(self):
        return itertools.cycle(self.data)


class Scored(runner.Task):
    def __init__(self):
        import torchmetrics

        super().__init__()
        torch.manual_seed(0)
        self.net, self.metrics = toys.net(0.2, batchnorm=True), {"error": torchmetrics.MeanSquaredError()}

    def forward(self, batch):
        logits = self.net(batch[0])
        return {"loss": nn.functional.cross_entropy(logits, batch[1]), "error": (logits[:, 0].detach(), batch[1])}


def test_shards_and_metrics_of_a_whole_set(on):
    def objects():
        return {"task": Scored(), "train": runner.Shards([Endless(seed) for seed in range(4)]), "val": toys.points(53)}

    config = toys.bare(data={"batch_size": 16, "micro_batch_size": 2}, train={"steps": 6, "exact": True})
    assert curve(assert_as_alone(on, config, [(2, "ddp"), (3, "fsdp")], objects), "val/error")


def test_compiled(on):
    config = mixed(["tied", "dropout"], 8, 2, compile=True, steps=4)
    config["data"]["train"]["count"] = 32
    assert_as_alone(on, config, [(2, "fsdp"), (2, "ddp")])


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp"])
def test_buckets_leave_during_the_backward_pass(on, strategy):
    """So when the first layer's turn comes, the last holds no gradient, and under fsdp no whole weights either."""

    def fit():
        torch.manual_seed(0)
        task, seen, last = Mixed(["unused"]), [], []
        task.layers[2].up.register_forward_hook(lambda module, *_: last.append(module.weight))

        def look(_, __, output):
            output.register_hook(
                lambda _: seen.append((last[-1].grad is None, last[-1].untyped_storage().nbytes() > 0))
            )

        task.layers[0].down.register_forward_hook(look)
        config = toys.bare(data={"batch_size": 4, "micro_batch_size": 1}, train={"steps": 2, "exact": True})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exchange, "_LEAST_BYTES", 1)
            runner.fit(config, overrides=[f"train.strategy={strategy}"], task=task, train=toys.Sentences(3))
        return set(seen)

    assert on(1, fit) == [{(True, strategy != "fsdp")}]


def test_it_may_be_turned_on_and_off_but_the_cut_and_the_threads_then_stay():
    def fit(stop, *overrides):
        return runner.fit(mixed(), overrides=overrides, callbacks=[toys.interrupt_at(stop)]).step

    assert fit(1, "train.exact=false", "data.micro_batch_size=4") == 1
    assert fit(2) == 2
    for key, was in (("data.micro_batch_size", 3), ("train.threads", 1)):
        with pytest.raises(runner.InputError, match=f"started with {key}={was}, and now it is 2"):
            fit(3, f"{key}=2")
    assert fit(3, "train.exact=false", "data.micro_batch_size=2") == 3


def test_the_threads_are_fixed_for_the_run_and_then_given_back():
    seen = []
    note = runner.on("before_step", lambda run: seen.append(torch.get_num_threads()), once=1)
    torch.set_num_threads(2)
    try:
        for number, overrides in enumerate(([], ["train.threads=3"], ["train.exact=false"])):
            runner.fit(mixed(steps=1), overrides=[f"name=run{number}", *overrides], callbacks=[note])
        assert [*seen, torch.get_num_threads()] == [1, 3, 2, 2]
    finally:
        torch.set_num_threads(1)


class SettingItselfUp(Mixed):
    def forward(self, batch):
        self.head.weight.data.mul_(0.9)
        return super().forward(batch)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.micro_batch_size=null", "Set data.micro_batch_size"),
        ("train.strategy=zero3", "Use train.strategy=fsdp"),
        ("train={strategy: zero2, offload: optimizer}", "with train.offload"),
        ("train.sync_batchnorm=true", "Use plain BatchNorm"),
        ("train.compile=max-autotune", "Use train.compile=true"),
        (f"task._target_={__name__}.SettingItselfUp", "changed the parameter embedding.weight"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_nearest_thing(on, override, message):
    with pytest.raises(runner.InputError, match=message):
        on(1, lambda: runner.fit(mixed(), overrides=[override]).step)


class Pooling(Mixed):
    def forward(self, batch):
        torch.distributed.all_reduce(torch.ones(1))
        return super().forward(batch)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_task_that_communicates_by_itself_is_refused(fit_on, strategy):
    with pytest.raises(runner.InputError, match="test_exact calls all_reduce in a forward call"):
        fit_on(2, mixed(TRAITS, 2, 1, strategy=strategy), f"task._target_={__name__}.Pooling")
