"""`guard.rollback` and `guard.audit_steps`, which take a run back by themselves."""

import socket
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import assert_same_run, history, saved_steps, summary


class Line(torch.utils.data.Dataset):
    """Noisy points on a plane, 8 to a step. The batches of the `poisoned` steps have absurd targets."""

    def __init__(self, poisoned=()):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(480, 5, generator=generator)
        self.y = self.x.sum(1, keepdim=True) + torch.randn(480, 1, generator=generator)
        for step in poisoned:
            self.y[8 * (step - 1) : 8 * step] = 1e5

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, poisoned):
        self.points = Line(poisoned)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Regression(runner.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Dropout(0.05), nn.Linear(5, 1))

    def forward(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])


def poisoned(name, steps=(30,), data="Line", rollback=None, **train):
    return {
        "name": name,
        "task": {"_target_": f"{__name__}.Regression"},
        "data": {
            "train": {"_target_": f"{__name__}.{data}", "poisoned": list(steps)},
            "val": {"_target_": f"{__name__}.Line"},
            **{"batch_size": 8, "micro_batch_size": 2, "shuffle": False, "limit_val": 2},
        },
        "train": {"steps": 60, "exact": True, "device": "cpu"} | train,
        "optimizer": {"name": "SGD", "lr": 0.02},
        "schedule": {"name": "cosine"},
        "eval": {"every_steps": 8},
        "checkpoint": {"every_steps": 1, "keep": 1},
        "guard": {"rollback": rollback},
        "log": {"every_steps": 7, "wandb": {"mode": "disabled"}},
    }


ROLLBACK = {"factor": 3, "steps": 4, "margin": 2}


@pytest.mark.parametrize(
    ("processes", "data", "strategy"),
    [
        (1, "Line", "ddp"),
        (1, "Streamed", "ddp"),
        pytest.param(2, "Line", "ddp", marks=pytest.mark.slow),
        pytest.param(3, "Line", "fsdp", marks=pytest.mark.slow),
        pytest.param(2, "Streamed", "zero2", marks=pytest.mark.slow),
    ],
)
def test_a_poisoned_batch_is_survived_as_if_its_steps_had_been_skipped(fit_on, processes, data, strategy):
    ruined = runner.fit(poisoned("ruined", data=data))
    healed = fit_on(processes, poisoned("healed", data=data, rollback=ROLLBACK, strategy=strategy))
    assert summary(healed.run_dir)["rolled_back"] == ["28-33"]
    skipping = runner.fit(poisoned("skipping", data=data, skip_steps=["28-33"]))
    assert healed.fingerprint == skipping.fingerprint
    assert healed.best == skipping.best
    assert_same_run(healed.run_dir, skipping.run_dir)
    assert ruined.last_loss > 100 * healed.last_loss
    assert history(healed.run_dir, "rollback")[0]["checkpoint"] >= 20


def test_objects_that_were_handed_in_go_back_too_and_the_report_and_a_replay_know():
    def fit(name, **changes):
        torch.manual_seed(0)
        task = Regression()
        average = torch.optim.swa_utils.AveragedModel(task.model)
        update = runner.on(
            "after_step", lambda run: average.update_parameters(run.task.model), when=lambda _, n: n > 27
        )
        config = poisoned(name, **changes) | {"task": None}
        return runner.fit(config, task=task, callbacks=[update]).fingerprint, average.module[1].weight.tolist()

    assert fit("healed", rollback=ROLLBACK) == fit("skipping", skip_steps=["28-33"])
    lockstep("report", "runs/healed", "--output", "report.html")
    assert "rollback over steps 28 to 33" in Path("report.html").read_text()


def test_a_rollback_that_is_turned_on_at_a_resume_goes_back_to_a_checkpoint_from_before():
    seldom = ["checkpoint.every_steps=100", "checkpoint.keep_best=0"]
    runner.fit(poisoned("healed"), overrides=seldom, callbacks=[toys.interrupt_at(10)])
    steps = []
    count = runner.on("before_step", lambda run: steps.append(run.step) or len(steps) < 200 or run.stop())
    healed = runner.fit(poisoned("healed", rollback=ROLLBACK), overrides=seldom, callbacks=[count])
    assert healed.fingerprint == runner.fit(poisoned("skipping", skip_steps=["28-33"])).fingerprint


class AroundZero(Regression):
    def forward(self, batch):
        return (self.model(batch[0]) * 0 + batch[1]).mean()


def test_a_loss_around_zero_is_rolled_back_only_for_a_real_rise():
    config = poisoned("policy", steps=range(50, 52), rollback={"steps": 2}) | {"task": None}
    assert summary(runner.fit(config, task=AroundZero()).run_dir)["rolled_back"] == ["48-51"]


def test_rollbacks_outlast_a_resume_and_are_limited():
    config = poisoned("healed", steps=(20, 40), rollback=ROLLBACK)
    runner.fit(config, callbacks=[toys.interrupt_at(21)])
    runner.fit(config, callbacks=[toys.interrupt_at(41)])
    skipping = runner.fit(poisoned("skipping", steps=(20, 40), skip_steps=["18-23", "38-43"]))
    assert_same_run(runner.fit(config).run_dir, skipping.run_dir)
    assert summary("runs/healed")["rolled_back"] == ["18-23", "38-43"]
    assert "Reproduced" in lockstep("replay", "runs/healed", "--step=45")

    with pytest.raises(runner.RunError, match=r"steps 40 to 43.*already gone back once.*guard.rollback.limit"):
        runner.fit(poisoned("limited", steps=(20, 40), rollback=ROLLBACK | {"limit": 1}))


def test_a_stream_that_was_handed_in_needs_the_program_to_run_again():
    config = poisoned("healed", rollback=ROLLBACK)
    del config["data"]["train"]
    with pytest.raises(runner.RunError, match="Run the same program again"):
        runner.fit(config, train=Streamed([30]))
    skipping = runner.fit(poisoned("skipping", data="Streamed", skip_steps=["28-33"]))
    assert runner.fit(config, train=Streamed([30])).fingerprint == skipping.fingerprint


def test_a_sound_run_is_left_alone():
    watched = runner.fit(poisoned("watched", steps=(), rollback={}))
    assert summary(watched.run_dir)["rolled_back"] == []
    assert_same_run(watched.run_dir, runner.fit(poisoned("plain", steps=())).run_dir)


# Audits


class FaultyDevice(runner.Callback):
    """Flips the last bit of one element of a gradient on one rank, from a step on. It may then recover."""

    def __init__(self, rank, first_step, recovers):
        self.rank, self.first_step, self.recovers = rank, first_step, recovers

    def before_run(self, run):
        def flip(gradient):
            has_recovered = self.recovers and history(run.run_dir, "audit")
            if run.rank == self.rank and run.step + 1 >= self.first_step and not has_recovered:
                gradient = gradient.clone()
                gradient.view(-1).view(torch.int32)[0] ^= 1
            return gradient

        run.task.model[-1].weight.register_hook(flip)


def audited(name, fault=None, config=toys.noisy, **train):
    config = config(name=name, checkpoint={"every_steps": 1, "keep": 1}, guard={"audit_steps": 4})
    config["train"] |= {"exact": True} | train
    return config | {"callbacks": [{"_target_": f"{__name__}.FaultyDevice", **fault}] if fault else []}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "config", "train"),
    [
        (1, toys.noisy, {}),
        (3, toys.noisy, {"precision": "fp16"}),
        (2, toys.language, {"strategy": "fsdp", "precision": "bf16"}),
        (2, toys.language, {"strategy": "zero2"}),
    ],
)
def test_an_audit_changes_nothing(fit_on, processes, config, train):
    result = fit_on(processes, audited("audited", config=config, **train))
    plain = runner.fit(audited("plain", config=config, **train | {"strategy": "ddp"}) | {"guard": {}})
    assert_same_run(result.run_dir, plain.run_dir)
    assert history(result.run_dir, "audit") == []


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_flips_one_bit_is_named_and_its_steps_are_made_again(fit_on, capsys, rank):
    result = fit_on(3, audited("faulty", {"rank": rank, "first_step": 7, "recovers": True}))
    host = socket.gethostname()
    (audit,) = history(result.run_dir, "audit")
    assert (audit["step"], audit["ranks"], audit["hosts"]) == (9, [rank], [host])
    found = (
        f"In step 9, rank {rank} on {host} computed a gradient wrongly. The run goes back to its checkpoint of step 4."
    )
    assert found in capsys.readouterr().out
    assert_same_run(result.run_dir, runner.fit(audited("sound")).run_dir)


@pytest.mark.slow
def test_a_rank_that_stays_faulty_ends_the_run_at_the_audited_state(fit_on):
    with pytest.raises(runner.RunError, match=r"rank 0 on .* or rank 1 on .*out of the job.*checkpoint of step 8"):
        fit_on(2, audited("faulty", {"rank": 1, "first_step": 10, "recovers": False}))
    assert saved_steps("runs/faulty")[-1] == 8
    assert_same_run(runner.fit(audited("faulty")).run_dir, runner.fit(audited("sound")).run_dir)


def test_an_audit_needs_an_exact_run():
    with pytest.raises(runner.InputError, match=r"guard.audit_steps.*Set train.exact"):
        runner.fit(audited("inexact", exact=False))
