"""A fault loses one step at most, and the run still ends as an unbroken one does."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.callbacks.checks import silence
from runner.checkpoint.writer import CheckpointWriter
from runner.runtime.run_folder import RunFolder
from runner.trainer.rescue import Rescue
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import (
    RUN,
    assert_same_run,
    history,
    in_children,
    saved_steps,
    summary,
    written,
)

HOST = socket.gethostname()
BROKEN = Path("runs/broken")


class Bug(Exception):
    pass


def strike(kind="raise", rank=0):
    """Fail in this way on that rank, unless that has happened before in this folder."""
    if int(os.environ.get("RANK", "0")) != rank or Path("struck").exists():
        return
    Path("struck").touch()
    if kind == "raise":
        raise Bug("the user's own")
    if kind == "hang":
        time.sleep(3600)
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])


class Counting(runner.Task):
    """Every part of a step changes something that the loss depends on. It fails at one `place` of step 6."""

    def __init__(self, place=None, kind="raise", rank=0, step=6):
        super().__init__()
        self.model = toys.net(dropout=0.3, batchnorm=True)
        self.begun, self.ended, self.epochs, self.history = 0, 0, 0, []
        self.fault = [place, kind, rank, step]

    def reach(self, place):
        if (place, self.begun) == (self.fault[0], self.fault[3]):
            strike(*self.fault[1:3])

    def forward(self, batch):
        outputs = self.model(batch[0]) * (1 + 0.01 * (self.begun + self.ended + self.epochs + len(self.history)))
        self.reach("forward" if self.training else "validation")
        if self.training:
            outputs.register_hook(lambda _: self.reach("backward"))
        return {"loss": nn.functional.cross_entropy(outputs, batch[1]), "mean": outputs.mean()}

    def before_step(self, run):
        self.begun += 1
        self.history.append(run.step)
        self.reach("before_step")

    def after_step(self, run):
        self.ended += 1
        run.log({"has_outputs": "loss" in run.outputs})
        self.reach("after_step")

    def before_epoch(self, run):
        self.epochs += 1
        self.reach("before_epoch")

    def after_epoch(self, run):
        self.epochs += 1
        self.reach("after_epoch")

    def on_log(self, run):
        self.reach("on_log")


def counting(name, train=None, **fault):
    config = toys.noisy(name=name, task={"_target_": f"{__name__}.Counting", **fault}, checkpoint={"keep_best": 0})
    config["train"] |= {"ema_decay": 0.9, "allow_changes": ["task"]} | (train or {})
    return config


@pytest.mark.parametrize(
    ("place", "step", "saved"),
    [
        ("before_step", 6, 5),
        ("forward", 6, 5),
        ("backward", 6, 5),
        ("after_step", 6, 6),
        ("on_log", 6, 6),
        ("validation", 8, 8),
        ("after_epoch", 8, 8),
        ("before_epoch", 8, 8),
    ],
)
def test_one_process_saves_its_last_whole_step_when_the_users_code_raises(place, step, saved):
    config = counting("broken", place=place, step=step)
    with pytest.raises(Bug):
        runner.fit(config)
    assert saved_steps(BROKEN) == [saved]
    assert_same_run(runner.fit(config).run_dir, runner.fit(counting("unbroken")).run_dir)


class Corrupt(toys.Augmented):
    reads = 0

    def __getitem__(self, index):
        Corrupt.reads += 1
        if Corrupt.reads == 110:
            raise runner.InputError("That file is corrupt.")
        return super().__getitem__(index)


class CorruptOnce(toys.Augmented):
    def __getitem__(self, index):
        Corrupt.reads += 1
        if Corrupt.reads == 110:
            strike()
        return super().__getitem__(index)


def test_the_end_of_a_loaders_workers_does_not_cut_the_save_short(monkeypatch):
    monkeypatch.setattr(Corrupt, "reads", 0)
    # The save is made slow, so that the worker's end is signalled during it.
    monkeypatch.setattr(
        Rescue, "_observations", lambda *given, real=Rescue._observations: time.sleep(1) or real(*given)
    )
    config = toys.noisy(checkpoint={"keep_best": 0})
    config["data"] |= {"train": {"_target_": f"{__name__}.CorruptOnce", "count": 55}, "workers": 1}
    with pytest.raises(Bug):
        runner.fit(config | {"name": "broken"})
    assert saved_steps(BROKEN) != []
    assert_same_run(runner.fit(config | {"name": "broken"}).run_dir, runner.fit(config).run_dir)


class CountsCalls(runner.tasks.Supervised):
    def __init__(self):
        super().__init__(toys.net(dropout=0.3, batchnorm=True))
        self.calls, self.seen, self.noise = 0, torch.zeros(()), torch.Generator().manual_seed(0)

    def forward(self, batch):
        if self.training:
            self.calls += 1
            self.seen += len(batch[0])
            if self.calls == 23:
                strike()
        shift = self.calls / 100 + self.seen / 1000 + torch.rand((), generator=self.noise)
        return super().forward([batch[0] + shift, batch[1]])


def test_what_the_forward_calls_of_a_torn_step_have_changed_is_not_saved(capsys):
    config = toys.noisy(task={"_target_": f"{__name__}.CountsCalls"}, checkpoint={"keep_best": 0})
    with pytest.raises(Bug):
        runner.fit(config | {"name": "broken"})
    assert capsys.readouterr().err == "Step 6 has been saved, and the run goes on from there.\n"
    assert_same_run(runner.fit(config | {"name": "broken"}).run_dir, runner.fit(config).run_dir)


def test_a_corrupt_sample_loses_no_step():
    Corrupt.reads = 0
    config = toys.noisy(name="broken")
    config["data"]["train"]["_target_"] = f"{__name__}.Corrupt"
    with pytest.raises(runner.InputError):
        runner.fit(config)
    (fault,) = history(BROKEN, "fault")
    assert fault["checkpoint"] == fault["step"] == 7
    assert fault["message"].startswith(f"Rank 0 on {HOST} raised InputError: That file is corrupt.")
    assert_same_run(runner.fit(config).run_dir, runner.fit(toys.noisy()).run_dir)


def tear_weights(run):
    next(run.task.parameters()).data.mul_(0.5)
    raise Bug


def tear_update(run):
    def half_a_step(*_):
        raise Bug

    run.optimizers["main"].register_step_post_hook(half_a_step)


def spoil_state(run):
    optimizer = run.optimizers["main"]
    next(iter(optimizer.state.values()))["exp_avg"].fill_(torch.nan)
    raise Bug


def read_batch(run):
    assert run.batch
    raise Bug


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        (tear_weights, "the weights have been changed since the last whole step"),
        (tear_update, "the fault came in the middle of an update"),
        (spoil_state, "optimizer/main/model.0.weight/exp_avg is not finite"),
        (read_batch, "a resume would repeat after_step, whose handlers read the step's batch"),
    ],
)
def test_a_state_that_is_torn_or_not_finite_is_not_saved(capsys, handler, reason):
    config = toys.noisy(name="broken", optimizer={"name": "NAdam"})
    with pytest.raises(Bug):
        runner.fit(config, callbacks=[runner.on("after_step", handler, once=6)])
    said = capsys.readouterr().err
    assert said == f"No later step could be saved, since {reason}. The run goes back to its checkpoint of step 4.\n"
    assert [path.name for path in BROKEN.glob("checkpoints/*")] == ["step-00000004"]


def test_a_request_to_stop_outlasts_a_fault():
    stop = runner.on("after_step", runner.Run.stop, once=5)
    fail = runner.on("before_save", lambda run: run.step == 5 and strike())
    config = toys.noisy(checkpoint={"every_steps": 5})
    with pytest.raises(Bug):
        runner.fit(config, callbacks=[stop, fail])
    assert runner.fit(config, callbacks=[stop]).step == 5


def test_the_default_timer_follows_what_a_save_costs(monkeypatch):
    def saves_in_twelve_minutes(name, stall):
        now = [0.0]
        monkeypatch.setattr("runner.trainer.checkpointer.monotonic", lambda: now[0])
        callbacks = [
            runner.on("before_step", lambda run: now.__setitem__(0, now[0] + 61)),
            runner.on("before_save", lambda run: time.sleep(stall)),
        ]
        config = toys.noisy(name=name, checkpoint={"keep_best": 0})
        return [save["step"] for save in history(runner.fit(config, callbacks=callbacks).run_dir, "save")]

    assert saves_in_twelve_minutes("quick", stall=0) == [2, 4, 6, 8, 10, 12]
    assert saves_in_twelve_minutes("slow", stall=1.25) == [2, 8, 12]


# Several processes


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(silence, "STOPPED_SECONDS", 1.0)


def trained(processes, config):
    assert in_children(processes, lambda: runner.fit(config)) == [0] * processes
    return Path("runs", config["name"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "place", "rank", "saved", "cause"),
    [
        ("kill", "forward", 0, 5, "has died."),
        ("kill", "backward", 2, 5, "has died."),
        ("kill", "after_step", 0, 6, "has died."),
        ("raise", "backward", 1, 5, "raised Bug: the user's own."),
        ("raise", "after_step", 0, 6, "raised Bug: the user's own."),
        ("stop", "before_step", 0, 5, "has been stopped, as by SIGSTOP."),
        ("hang", "forward", 1, 5, "is behind."),
    ],
)
def test_those_that_are_left_save_and_name_the_cause(impatient, kind, place, rank, saved, cause):
    config = counting("broken", place=place, kind=kind, rank=rank) | {"guard": {"hang_seconds": 4}}
    assert 0 not in in_children(3, lambda: runner.fit(config))
    (fault,) = history(BROKEN, "fault") + history(BROKEN, "hang")
    assert (fault["ranks"], fault["hosts"], fault["checkpoint"]) == ([rank], [HOST], saved)
    assert f"Rank {rank} on {HOST} {cause}" in fault["message"]
    assert summary(BROKEN)["status"] == "failed"
    assert_same_run(trained(3, config), trained(3, counting("unbroken")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "processes", "train", "saved"),
    [
        ("kill", 4, {"shard_size": 2}, 5),
        ("raise", 2, {}, 5),
        ("kill", 2, {}, 4),
    ],
)
def test_fsdp_is_saved_where_a_whole_copy_is_left(kind, processes, train, saved):
    train = train | {"strategy": "fsdp", "exact": True}
    config = counting("broken", train, place="backward", kind=kind, rank=1)
    assert 0 not in in_children(processes, lambda: runner.fit(config))
    (fault,) = history(BROKEN, "fault")
    assert fault["checkpoint"] == saved
    assert ("hold no whole copy" in fault["message"]) == (saved == 4)
    unbroken = runner.fit(counting("unbroken", {"exact": True}))
    assert_same_run(
        runner.fit(config, overrides=["train.strategy=ddp", "train.shard_size=null"]).run_dir, unbroken.run_dir
    )


class KillsInTheOptimizer(runner.Callback):
    def before_step(self, run):
        if run.step == 5:
            run.optimizers["main"].register_step_pre_hook(lambda *_: strike("kill"))


@pytest.mark.slow
def test_the_survivors_share_a_large_save_and_keep_the_losses_of_the_dead():
    config = toys.noisy(optimizer={"name": "NAdam"}, checkpoint={"shard_mb": 1})
    config["task"]["model"] = {"_target_": f"{__name__}.wide"}
    broken = config | {"name": "broken", "callbacks": [{"_target_": f"{__name__}.KillsInTheOptimizer"}]}
    in_children(3, lambda: runner.fit(broken))
    files = json.loads((RunFolder(BROKEN).checkpoint(6) / "manifest.json").read_text())["files"]
    assert {name[:10] for name in files if name.startswith("rank-")} == {"rank-00000", "rank-00001"}
    assert_same_run(trained(3, broken), trained(3, config | {"name": "unbroken"}))


def wide():
    return nn.Sequential(nn.Linear(5, 400), nn.BatchNorm1d(400), nn.Linear(400, 400), nn.Linear(400, 3))


class OnlyOnMain(runner.Callback):
    main_only = True

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.slow
def test_state_that_died_with_rank_zero_is_not_left_out():
    config = counting("broken", place="forward", kind="kill") | {"callbacks": [{"_target_": f"{__name__}.OnlyOnMain"}]}
    in_children(2, lambda: runner.fit(config))
    assert saved_steps(BROKEN) == [4]
    assert "rank 0 alone kept callbacks/OnlyOnMain" in history(BROKEN, "fault")[0]["message"]


def lanes():
    return runner.Shards([list(toys.points(9 + seed, seed)) for seed in range(4)], lanes=2)


@pytest.mark.slow
def test_the_lanes_of_a_dead_process_are_read_on_from_the_last_save():
    def sharded(name, **fault):
        config = counting(name, {"epochs": None, "steps": 10}, **fault) | {"checkpoint": {"every_steps": 3}}
        config["data"]["train"] = {"_target_": f"{__name__}.lanes"}
        return config

    config = sharded("broken", place="forward", kind="kill", rank=1)
    in_children(2, lambda: runner.fit(config))
    assert saved_steps(BROKEN)[-1] == 5
    assert_same_run(trained(2, config), trained(2, sharded("unbroken")))


@pytest.mark.slow
def test_a_restart_goes_on_from_the_step_of_the_kill_and_the_signal_is_named(fit_on):
    config = counting("config", place="forward", kind="kill", rank=1)
    output = lockstep("run", written(config), "--processes=2", "--max-restarts=1")
    assert f"Rank 1 was killed by SIGKILL on {HOST}" in output
    assert "Step 5 has been saved" in output
    (killed,) = history(RUN, "killed")
    assert (killed["rank"], killed["host"], killed["signal"]) == (1, HOST, "SIGKILL")
    assert [start["step"] for start in history(RUN, "start")] == [0, 5]
    assert_same_run(RUN, fit_on(2, counting("unbroken")).run_dir)


class WithAQueue(runner.tasks.Supervised):
    def __init__(self):
        super().__init__(toys.net())
        self.register_buffer("queue", torch.zeros(2**21))

    def forward(self, batch):
        if self.training:
            self.queue[:5] += batch[0][0]
            if self.queue[5].add_(1) == self.fatal_call:
                raise Bug
        return super().forward(batch)


def test_large_buffers_are_saved_as_they_were_before_the_step(monkeypatch):
    config = toys.noisy(task={"_target_": f"{__name__}.WithAQueue"}, checkpoint={"keep_best": 0})
    config["data"]["micro_batch_size"] = 16
    monkeypatch.setattr(WithAQueue, "fatal_call", 7, raising=False)
    with pytest.raises(Bug):
        runner.fit(config | {"name": "broken"})
    assert saved_steps(BROKEN) == [6]
    monkeypatch.setattr(WithAQueue, "fatal_call", -1)
    assert_same_run(runner.fit(config | {"name": "broken"}).run_dir, runner.fit(config).run_dir)


class WithATable(runner.tasks.Supervised):
    def __init__(self, is_changed):
        super().__init__(toys.net())
        self.table, self.is_changed = [0] * 5000, is_changed

    def forward(self, batch):
        if self.training and self.is_changed:
            self.table[4500] += 1
        return super().forward(batch)


@pytest.mark.parametrize(("is_changed", "saved"), [(False, [2]), (True, [])])
def test_a_long_list_that_a_torn_step_has_changed_in_place_is_not_saved(is_changed, saved):
    task = WithATable(is_changed)
    fail_in_step_3 = runner.on("before_step", lambda run: task.model.register_forward_hook(lambda *_: strike()), once=3)
    with pytest.raises(Bug):
        runner.fit(toys.noisy(name="broken", task=None), task=task, callbacks=[fail_in_step_3])
    assert saved_steps(BROKEN) == saved


def test_no_later_step_is_saved_in_place_of_a_milestone_that_was_being_written(monkeypatch):
    config = counting("broken", place="forward", kind="kill", rank=0, step=7)
    config["checkpoint"] |= {"keep_every_steps": 5, "background": True}
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "_write", lambda *_: time.sleep(0.5))
        assert in_children(2, lambda: runner.fit(config)) == [-signal.SIGKILL, 1]
    assert "step 5, which is to be kept" in history(BROKEN, "fault")[0]["message"]
    assert 5 in saved_steps(runner.fit(config).run_dir)
