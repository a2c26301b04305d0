"""Frozen parts of a task, and what handlers set on its modules."""

import copy
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import runner
from runner.config.schema import GuardSection, TrainSection
from runner.distributed.join import join_processes
from runner.trainer.task_settings import TaskAttributes, TrainEvalModes
from tests.support import plain, toys
from tests.support.runs import assert_close, assert_same_run, weights


class Distil(runner.Task):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = toys.net(0.5, batchnorm=True).requires_grad_(False), toys.net(0.5)

    def forward(self, batch):
        assert not self.teacher.training and self.student.training == self.training
        return functional.mse_loss(self.student(batch[0]), self.teacher(batch[0]))


def test_a_frozen_teacher_stays_in_eval_mode_and_out_of_the_optimizer():
    task = Distil()
    before, optimizer = copy.deepcopy(task.teacher.state_dict()), torch.optim.AdamW(task.parameters())
    config = toys.bare(data={"batch_size": 8}, train={"epochs": 2})
    runner.fit(config, task=task, train=toys.points(16), val=toys.points(4), optimizer=optimizer)
    assert_close(task.teacher.state_dict(), before, 0)
    assert len(optimizer.param_groups[0]["params"]) == 4
    thaw = runner.on("after_step", lambda run: run.task.teacher.requires_grad_(True))
    with pytest.raises(runner.InputError, match=r"teacher.0.weight was unfrozen"):
        runner.fit(config | {"name": "thawed"}, task=task, train=toys.points(16), callbacks=[thaw])


def test_a_part_that_no_optimizer_holds_counts_as_frozen():
    task = Distil().requires_grad_(True)
    optimizer = torch.optim.SGD(task.student.parameters())
    runner.fit(
        toys.bare(data={"batch_size": 8}, train={"steps": 2}), task=task, train=toys.points(16), optimizer=optimizer
    )
    assert task.teacher[1].num_batches_tracked == 0 and task.teacher[0].weight.requires_grad


def test_a_frozen_batchnorm_stays_in_eval_mode_when_it_is_replaced():
    task = toys.supervised(batchnorm=True)
    task.model[1].requires_grad_(False).eval()
    modes = TrainEvalModes(task)
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(task)
    modes.train()
    assert task.model[0].training and not task.model[1].training


class Staged(runner.Task):
    """Each epoch weighs the loss anew, and the second freezes the BatchNorm."""

    def __init__(self):
        super().__init__()
        self.model, self.scale, self.decay = toys.net(batchnorm=True), 1.0, 1.0

    def forward(self, batch):
        return self.scale * self.decay * functional.cross_entropy(self.model(batch[0]), batch[1])

    def before_epoch(self, run):
        self.scale = 1 + run.epoch
        if run.epoch == 1:
            self.model[1].eval().requires_grad_(False)

    def after_epoch(self, run):
        self.decay *= 0.9


def staged():
    torch.manual_seed(0)
    return Staged()


STAGED = toys.bare(
    data={"batch_size": 8, "micro_batch_size": 4, "shuffle": False},
    train={"epochs": 3},
    optimizer={"name": "SGD", "lr": 0.1},
    schedule={"name": "ConstantLR", "factor": 1},
)


def staged_by_hand():
    task, (x, y) = staged(), toys.points(24).tensors
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    for epoch in range(3):
        task.before_epoch(SimpleNamespace(epoch=epoch))
        for start in range(0, 24, 8):
            optimizer.zero_grad()
            for part in (slice(start, start + 4), slice(start + 4, start + 8)):
                (task((x[part], y[part])) / 2).backward()
            optimizer.step()
        task.after_epoch(None)
    return task.state_dict()


@pytest.mark.parametrize(("processes", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_what_epoch_handlers_set_outlasts_validations_and_resumes(fit_on, processes, strategy):
    overrides = "eval.every_steps=2", f"train.strategy={strategy}"
    for stop in (4, 6, 7, None):
        objects = {"task": staged(), "train": toys.points(24), "val": toys.points(8)}
        objects["callbacks"] = [toys.interrupt_at(stop)]
        if processes == 1:
            result = runner.fit(STAGED, overrides=overrides, **objects)
        else:
            result = fit_on(processes, STAGED, *overrides, **objects)
        assert result.step == (stop or 9)
    assert_close(weights(result.run_dir), staged_by_hand())


def test_the_test_and_a_loaded_task_have_the_settings_of_their_checkpoint():
    data = {"train": toys.points(24), "val": toys.points(8), "test": toys.points(8)}
    result = runner.fit(STAGED, overrides=["eval.every_steps=2"], task=staged(), **data)
    assert result.best["step"] == 2 and result.task.scale == 3
    assert result.metrics["test/loss"] == result.best["value"]
    loaded = runner.load_task(result.run_dir, checkpoint="last", task=staged())
    assert (loaded.scale, loaded.decay) == (3, result.task.decay)


@pytest.mark.parametrize(
    ("event", "part", "lasts"),
    [("before_run", "model.1", True), ("before_eval", "model", False), ("before_eval", "", False)],
)
def test_a_switch_to_eval_mode_lasts_unless_it_was_meant_for_the_validation(event, part, lasts):
    seen = []
    callbacks = [
        runner.on(event, lambda run: run.task.get_submodule(part).eval()),
        runner.on("before_step", lambda run: seen.append(run.task.model[1].training)),
    ]
    objects = {"task": toys.supervised(batchnorm=True), "train": toys.points(8), "val": toys.points(8)}
    runner.fit(STAGED, callbacks=callbacks, **objects)
    assert seen == [not lasts] * 3


@pytest.mark.parametrize("every", [3, 8])
def test_a_task_that_is_left_in_eval_mode_stays_so_as_in_a_plain_loop(every):
    config, data = plain.config(eval={"every_steps": every}), toys.points(32)
    sample = runner.on("after_step", lambda run: run.task.eval(), once=2)
    for stop in (5, None):
        task = toys.supervised(batchnorm=True)
        runner.fit(config, task=task, train=data, val=data, callbacks=[sample, toys.interrupt_at(stop)])
    task = toys.supervised(batchnorm=True)
    assert_close(weights("runs/run"), plain.loop(task, data=data, after_step=lambda step: step == 2 and task.eval()))


class Annealer:
    def __init__(self):
        self.value = 1.0


class Stateful(plain.Line):
    """It keeps state in every way that a `state_dict` does not show."""

    def __init__(self):
        super().__init__()
        self.calls, self.stage, self.centre, self.total = 0, "warm", torch.zeros(1), np.zeros(2)
        self.recent, self.counts, self.annealers = deque(maxlen=3), defaultdict(int), [Annealer()]
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("unsaved", torch.ones(()), persistent=False)

    def forward(self, batch):
        self.calls += 1
        self.centre = 0.5 * self.centre + batch[1].mean()
        self.total += self.centre.item()
        self.recent.append(self.centre.item())
        self.counts[self.calls % 7] += 1
        self.unsaved.data.mul_(0.9)
        self.first_size = getattr(self, "first_size", len(batch[0]))
        state = self.calls + self.centre + self.total[0] + sum(self.recent) + len(self.counts) + len(self.stage)
        state = (
            state + self.annealers[0].value + self.unsaved + self.first_size + torch.rand((), generator=self.generator)
        )
        return super().forward((batch[0], batch[1] + 0.01 * state))

    def after_step(self, run):
        self.annealers[0].value *= 0.8
        if self.calls == 2:
            self.stage = "cooled"


def test_plain_attributes_outlast_resumes_whoever_changes_them():
    for stop in (1, 3, 5, None):
        runner.fit(plain.config(), task=plain.seeded(Stateful), train=plain.DATA, callbacks=[toys.interrupt_at(stop)])
    task = plain.seeded(Stateful)
    assert_close(weights("runs/run"), plain.loop(task, after_step=task.after_step))
    loaded = runner.load_task("runs/run", checkpoint="last", task=Stateful())
    assert (loaded.calls, loaded.stage, loaded.recent.maxlen) == (8, "cooled", 3)


class Lazy(plain.Line):
    def forward(self, batch):
        if not getattr(self, "is_ready", False):
            self.is_ready, self.function = True, torch.tanh
        if len(batch[0]) > getattr(self, "length", 0):
            self.length = len(batch[0])
            self.register_buffer("table", torch.arange(self.length)[:, None] / 9, persistent=False)
        return super().forward((self.function(batch[0]) + self.table[: len(batch[0])], batch[1]))


def test_a_module_that_sets_itself_up_and_keeps_a_cache_resumes():
    for name, stop in (("run", 3), ("run", None), ("unbroken", None)):
        task = plain.seeded(Lazy)
        runner.fit(plain.config(name=name), task=task, train=plain.DATA, callbacks=[toys.interrupt_at(stop)])
    assert_same_run("runs/run", "runs/unbroken")


def test_each_process_gets_its_own_number_back_and_no_secret_is_kept(on):
    def kept():
        with join_processes(TrainSection(device="cpu"), GuardSection()) as world:
            task, fresh = staged(), staged()
            attributes, loaded = TaskAttributes(task, world), TaskAttributes(fresh, world)
            attributes.reapply()
            task.rank, task.stage, task.api_key = world.rank, "late", "sk-1"
            loaded.load_state_dict(world.broadcast(attributes.state_dict()))
            loaded.reapply()
            return fresh.rank, fresh.stage, hasattr(fresh, "api_key")

    assert on(2, kept) == [(0, "late", False), (1, "late", False)]


class Bootstrapped(runner.Task):
    """As BYOL is written: the teacher is frozen, follows the student, and is left in training mode."""

    def __init__(self, is_copy):
        super().__init__()
        self.student = toys.net(batchnorm=True)
        self.teacher = (copy.deepcopy(self.student) if is_copy else toys.net(batchnorm=True)).requires_grad_(False)

    def forward(self, batch):
        return functional.mse_loss(self.student(batch[0]), self.teacher(batch[0].flip(1)))

    def after_step(self, run):
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            teacher.data = teacher.data.lerp(student.data, 0.1)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_momentum_teacher_trains_as_in_a_plain_loop_or_is_asked_about(is_copy):
    data, callbacks = toys.points(32), []
    if not is_copy:
        with pytest.raises(runner.InputError, match=r"call teacher.train\(\) in before_run"):
            runner.fit(plain.config(), task=Bootstrapped(is_copy), train=data)
        callbacks = [runner.on("before_run", lambda run: run.task.teacher.train())]
    for stop in (5, None):
        task = plain.seeded(Bootstrapped, is_copy)
        runner.fit(plain.config(), task=task, train=data, val=data, callbacks=[*callbacks, toys.interrupt_at(stop)])
    task = plain.seeded(Bootstrapped, is_copy)
    assert_close(weights("runs/run"), plain.loop(task, data=data, after_step=task.after_step))
