"""How a launch ends."""

import json
import time
from pathlib import Path

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, contents, lines, saved_steps, summary


def test_a_crash_leaves_each_step_once():
    unbroken = runner.fit(toys.noisy(name="unbroken"))
    with pytest.raises(ZeroDivisionError):
        runner.fit(toys.noisy(callbacks=toys.fault(step=7, kind="tear")), overrides=["checkpoint.every_steps=5"])
    assert (saved_steps("runs/run"), lines("runs/run")[-1]["step"]) == ([4, 5], 6)
    assert summary("runs/run")["error"] == "ZeroDivisionError: the user's own bug"
    assert_same_run(runner.fit(toys.noisy()).run_dir, unbroken.run_dir)


def test_the_steps_after_the_last_checkpoint_count_as_lost():
    config = toys.noisy(checkpoint={"every_steps": 5})
    slow = runner.on("before_step", lambda run: time.sleep(1.1), once=6)  # long enough for summary.json to be refreshed
    with pytest.raises(ZeroDivisionError):
        runner.fit(config, callbacks=[slow, toys.Fault(step=7, kind="tear")])
    kept = json.loads(Path("runs/run/checkpoints/step-00000005/values.json").read_text())["state/time"]["steps"]
    spent = summary("runs/run")["seconds"]["steps"]
    runner.fit(config)
    assert summary("runs/run")["seconds"]["lost"] == pytest.approx(spent - kept, abs=0.002)
    assert spent - kept > 1


def test_a_finished_run_is_left_as_it_is(capsys):
    first = runner.fit(toys.noisy())
    before = contents("runs")
    again = runner.fit(toys.noisy())
    assert contents("runs") == before
    assert "finished at step 12. There is nothing to do." in capsys.readouterr().out
    assert (again.status, again.metrics, again.best) == ("finished", first.metrics, first.best)
    assert_close(again.task.state_dict(), first.task.state_dict(), 0)


def test_running_out_of_memory_says_what_to_change():
    greedy = runner.on("before_step", lambda run: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"(?s)micro_batch_size.*activation_checkpointing.*strategy.*resumes"):
        runner.fit(toys.noisy(), callbacks=[greedy])
