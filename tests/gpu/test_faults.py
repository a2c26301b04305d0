"""Saving at a fault, going back, and finding a micro-batch size, with the tensors on a GPU."""

import gc
import math

import pytest
import torch

import runner
from runner.config.load import load_config
from runner.trainer import marks
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.gpus import over_nccl
from tests.support.runs import RUN, assert_same_run, history, saved_steps, summary, written
from tests.trainer.test_going_back import ROLLBACK, audited, poisoned
from tests.trainer.test_rescue import Bug, counting

ON_GPU = {"device": "cuda", "deterministic": True}


def test_one_process_saves_at_an_exception():
    config = counting("broken", ON_GPU, place="backward")
    with pytest.raises(Bug):
        runner.fit(config)
    assert saved_steps("runs/broken") == [5]
    assert_same_run(runner.fit(config).run_dir, runner.fit(counting("unbroken", ON_GPU)).run_dir)


@over_nccl
def test_a_survivor_saves_what_the_killed_process_has_logged_too(fit_on):
    config = counting("config", ON_GPU, place="backward", kind="kill", rank=0)
    lockstep("run", written(config), "--processes=2", "--max-restarts=1")
    assert [start["step"] for start in history(RUN, "start")] == [0, 5]
    assert_same_run(RUN, fit_on(2, counting("unbroken", ON_GPU)).run_dir)


def test_the_step_that_the_device_is_at_is_saved_when_the_host_is_ahead():
    """A stuck collective is played by events that never pass, and optimizers that never step."""

    monkeypatch = pytest.MonkeyPatch()

    class Stuck:
        def query(self):
            return False

    def get_stuck(run):
        monkeypatch.setattr(marks.Marks, "_event_now", lambda self: Stuck())
        monkeypatch.setattr("runner.distributed.sharding.base.Sharding.step", lambda *_: None)

    def fail(run):
        raise Bug

    config = toys.noisy(name="broken", log={"every_steps": 12, "wandb": {"mode": "disabled"}})
    config["train"] |= ON_GPU
    with pytest.raises(Bug):
        runner.fit(
            config, callbacks=[runner.on("before_step", get_stuck, once=6), runner.on("before_step", fail, once=8)]
        )
    monkeypatch.undo()
    assert saved_steps("runs/broken")[-1] == 5
    assert_same_run(runner.fit(config).run_dir, runner.fit(config | {"name": "unbroken"}).run_dir)


def test_a_rollback(fit_on):
    healed = fit_on(2, poisoned("healed", rollback=ROLLBACK, device="cuda", strategy="fsdp"))
    assert summary(healed.run_dir)["rolled_back"] == ["28-33"]
    assert healed.fingerprint == runner.fit(poisoned("skipping", skip_steps=["28-33"], device="cuda")).fingerprint


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_audit_finds_a_flipped_bit(fit_on, strategy):
    fault = {"rank": 1, "first_step": 7, "recovers": True}
    result = fit_on(2, audited("faulty", fault, device="cuda", strategy=strategy))
    assert [audit["step"] for audit in history(result.run_dir, "audit")] == [9]
    assert result.fingerprint == runner.fit(audited("sound", device="cuda")).fingerprint


CAP = 60 * 2**20
GPT = ["train.steps=2", "data.val=null", "task.sample_bytes=0", "data.workers=0", "log.wandb.mode=disabled"]


def under_a_cap(name, size, *overrides, cap=CAP):
    """Returns the size that the run has recorded, and its peak as a share of the cap."""
    while gc.collect():
        pass
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((before + cap) / torch.cuda.mem_get_info()[1])
    try:
        overrides = [*GPT, "data.batch_size=128", f"name={name}", f"data.micro_batch_size={size}", *overrides]
        result = runner.fit("gpt", overrides=[*overrides, "train.device=cuda"])
        peak = (torch.cuda.max_memory_allocated() - before) / CAP
        return load_config(str(result.run_dir / "config.yaml")).data.micro_batch_size, peak, result.fingerprint
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("processes", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_auto_finds_the_largest_size_that_fits_and_changes_nothing_else(on, processes, strategy):
    settings = [f"train.strategy={strategy}", "train.deterministic=true"]
    size, peak, fingerprint = on(processes, lambda: under_a_cap("auto", "auto", *settings))[0]
    share = 128 // processes
    next_size = math.ceil(share / (math.ceil(share / size) - 1))  # which saves a round
    assert peak <= 0.9 < on(processes, lambda: under_a_cap("larger", next_size, *settings, cap=2 * CAP))[0][1]
    assert on(processes, lambda: under_a_cap("given", size, *settings))[0][2] == fingerprint


def test_auto_calls_the_tasks_own_hooks_before_a_step():
    class Annealed(runner.tasks.Supervised):
        def before_step(self, run):
            self.factor = 1 + run.step

        def forward(self, batch):
            return self.factor * self.model(batch[0]).square().mean()

    config = toys.bare(data={"batch_size": 4, "micro_batch_size": "auto"}, train={"steps": 2, "device": "cuda"})
    assert runner.fit(config, task=Annealed(toys.net()), train=toys.points(8)).step == 2


def test_running_out_of_memory_names_the_size_to_set():
    with pytest.raises(torch.OutOfMemoryError) as raised:
        under_a_cap("greedy", 64)
    assert "Set data.micro_batch_size=32 (now 64)" in raised.value.__notes__[-1]
