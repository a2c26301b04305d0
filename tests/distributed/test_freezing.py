"""`requires_grad` that is switched during a run."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import runner
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.shards import read_whole
from runner.checkpoint.weight_files import weights_in
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

ADAMW = {"lr": 0.02, "weight_decay": 0.5, "eps": 1e-4}
DECAY = 0.7
CONFIG = toys.bare(
    data={"batch_size": 6, "micro_batch_size": 2, "shuffle": False},
    train={"epochs": 1, "ema_decay": DECAY},
    schedule={"name": "constant"},
)


class Staged(runner.Task):
    """Each switch is made once, so a resume must remember it. `first` joins at step 3, and `last` sits out 2 and 3."""

    save_frozen = False

    def __init__(self, begins_frozen):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(5, 5).requires_grad_(False)
        self.first = nn.Linear(5, 7).requires_grad_(not begins_frozen)
        self.blocks = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
        self.last = nn.Linear(7, 3)
        self.blocks[0].requires_grad_(not begins_frozen)

    def forward(self, batch):
        return functional.cross_entropy(self.last(self.blocks(self.first(self.base(batch[0])))), batch[1])

    def before_run(self, run):
        self.first.requires_grad_(False)
        self.blocks[0].requires_grad_(False)

    def before_step(self, run):
        self.switch(run.step)

    def switch(self, done):
        switches = {1: (self.last, False), 2: (self.first, True), 3: (self.last, True), 4: (self.blocks[0], True)}
        part, flag = (switches | {5: (self.first, False)}).get(done, (nn.Identity(), True))
        part.requires_grad_(flag)


def plain():
    """The trained weights, and their moving average."""
    task = Staged(begins_frozen=True)
    optimizer, average = torch.optim.AdamW(task.parameters(), **ADAMW), copy.deepcopy(task.state_dict())
    for done, batch in enumerate(DataLoader(toys.points(42), batch_size=6)):
        task.switch(done)
        optimizer.zero_grad()
        task(batch).backward()
        optimizer.step()
        for name, value in task.state_dict().items():
            average[name].lerp_(value, 1 - DECAY)
    return [{name: each[name] for name in each if "base" not in name} for each in (task.state_dict(), average)]


def fit(on, processes, *overrides, begins_frozen=False, stop_at=None):
    def launch():
        task = Staged(begins_frozen)
        optimizer = torch.optim.AdamW(task.parameters(), **ADAMW, fused=True)
        callbacks = [toys.interrupt_at(stop_at)] if stop_at else []
        result = runner.fit(
            CONFIG, overrides=overrides, task=task, train=toys.points(42), optimizer=optimizer, callbacks=callbacks
        )
        assert result.status == ("interrupted" if stop_at else "finished")
        return result.run_dir

    return on(processes, launch)[0]


def assert_as_plain_torch(run_dir):
    trained, average = plain()
    assert_close(weights(run_dir), trained)
    saved = weights_in(Checkpoint(run_dir / "checkpoints/step-00000007"))
    assert_close({name: read_whole(each) for name, each in saved.items()}, average)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "strategy", "begins_frozen"),
    [
        *((1, "ddp", begins_frozen) for begins_frozen in (False, True)),
        *((3, strategy, True) for strategy in ("ddp", "fsdp")),
        *((2, strategy, False) for strategy in ("ddp", "zero1", "zero3", "fsdp")),
        (3, "zero2", False),
    ],
)
def test_switches_train_as_in_plain_torch_and_resume_bit_for_bit(on, processes, strategy, begins_frozen):
    def launch(name, stop_at=None):
        overrides = f"name={name}", f"train.strategy={strategy}"
        return fit(on, processes, *overrides, begins_frozen=begins_frozen, stop_at=stop_at)

    whole = launch("whole")
    assert_as_plain_torch(whole)
    for stop_at in (2, 6):
        launch("cut", stop_at)
    assert_same_run(cut := launch("cut"), whole)
    assert_as_plain_torch(cut)


def test_each_parameter_keeps_its_own_age_from_one_strategy_to_the_next(on):
    for strategy, stop_at in [("ddp", 2), ("zero3", 3), ("zero2", 4), ("fsdp", None)]:
        offload = [] if strategy in ("ddp", "fsdp") else ["train.offload=optimizer"]
        run_dir = fit(on, 2, f"train.strategy={strategy}", *offload, stop_at=stop_at)
    assert_as_plain_torch(run_dir)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_layer_that_began_frozen_trains_in_16_bits_as_one_that_did_not(on, strategy):
    overrides = "train.precision=bf16", f"train.strategy={strategy}"
    runs = [fit(on, 2, *overrides, f"name=is{flag}", begins_frozen=flag) for flag in (False, True)]
    assert_close(*map(weights, runs), 0)


def test_zero_names_the_way_out_for_a_parameter_that_began_frozen(on):
    with pytest.raises(runner.InputError, match=r"first.weight began frozen.*freeze it in before_run"):
        fit(on, 2, "train.strategy=zero2", begins_frozen=True)


def test_a_part_that_is_unfrozen_leaves_eval_mode():
    task, modes = Staged(begins_frozen=True), []
    watch = runner.on("after_step", lambda run: modes.append((task.base.training, task.first.training)))
    runner.fit(
        CONFIG, task=task, train=toys.points(24), optimizer=torch.optim.SGD(task.parameters()), callbacks=[watch]
    )
    assert modes == [(False, False), (False, False), (False, True), (False, True)]


def test_the_best_checkpoint_is_tested_with_the_weights_of_before_they_were_unfrozen():
    class Worsening(Staged):
        def forward(self, batch):
            return super().forward(batch) * (-1 if self.training else 1)

    task, data = Worsening(begins_frozen=True), toys.points(6)
    optimizer, overrides = torch.optim.SGD(task.parameters(), lr=0.1), ["train.epochs=4", "train.ema_decay=null"]
    losses = []
    note = runner.on("after_epoch", lambda run: losses.append(-task(data.tensors).item()))
    result = runner.fit(
        CONFIG, overrides=overrides, task=task, train=data, val=data, test=data, optimizer=optimizer, callbacks=[note]
    )
    assert result.metrics["test/loss"] == pytest.approx(losses[0], rel=1e-6)


class Alternating(Staged):
    """Freezes a layer in its forward call, by what the micro-batch holds."""

    before_run = before_step = lambda self, run: None

    def forward(self, batch):
        self.last.requires_grad_(bool(batch[1][0]))
        return super().forward(batch)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp"])
def test_a_task_may_switch_for_each_micro_batch(fit_on, strategy):
    task, data = Alternating(begins_frozen=False), toys.points(30)
    optimizer = torch.optim.AdamW(task.parameters(), **ADAMW)
    for number, batch in enumerate(DataLoader(data, batch_size=2), 1):
        (task(batch) / 3).backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    config = CONFIG | {"optimizer": ADAMW}
    result = fit_on(2, config, f"train.strategy={strategy}", task=Alternating(begins_frozen=False), train=data)
    assert_close(weights(result.run_dir), {key: each for key, each in task.state_dict().items() if "base" not in key})


def test_unfreezing_in_a_forward_call_what_began_frozen_is_refused():
    task = Alternating(begins_frozen=False)
    task.last.requires_grad_(False)
    data = torch.utils.data.TensorDataset(torch.ones(6, 5), torch.ones(6, dtype=torch.long))
    with pytest.raises(runner.InputError, match=r"last.weight began frozen.*Unfreeze it in before_step"):
        runner.fit(CONFIG, task=task, train=data, optimizer=torch.optim.SGD(task.parameters()))
