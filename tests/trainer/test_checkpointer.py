"""When and how a save is made, and what happens when it fails."""

import resource
import signal
import threading
from pathlib import Path

import pytest
import torch

import runner
from runner.checkpoint.format import Checkpoint, Contents
from runner.checkpoint.tensor_files import within
from tests.support import toys
from tests.support.runs import assert_close, curve, saved_steps, summary


def test_a_timer_saves_on_all_processes(fit_on):
    config = toys.noisy(
        checkpoint={"every_minutes": 0.002, "keep": 99, "keep_best": 0}, callbacks=toys.fault(seconds=0.05)
    )
    assert 2 <= len(saved_steps(fit_on(2, config, "train.strategy=zero3").run_dir)) < 12


def test_training_goes_on_during_a_background_save(monkeypatch):
    trained, write = threading.Event(), Contents.write
    monkeypatch.setattr(Contents, "write", lambda *arguments: trained.wait(60) and write(*arguments))
    config = toys.noisy(checkpoint={"every_steps": 7, "keep_best": 0})
    seen, task = {}, toys.supervised()
    task.register_buffer("large", torch.rand(1025, 1024).bfloat16().T)  # its copy gets huge pages
    at_7 = runner.on(
        "after_step", lambda run: seen.update({k: v.clone() for k, v in run.task.state_dict().items()}), once=7
    )
    at_10 = runner.on("after_step", lambda run: (seen.update(saved=saved_steps(run.run_dir)), trained.set()), once=10)
    runner.fit(config, task=task, callbacks=[at_7, at_10])
    assert seen.pop("saved") == []
    assert_close(within(Checkpoint(Path("runs/run/checkpoints/step-00000007")), "model/"), seen, 0)


def test_a_state_that_would_not_fit_twice_is_streamed(monkeypatch):
    monkeypatch.setattr("runner.checkpoint.writer.available_memory", lambda: 1000)
    threads, write = [], Contents.write
    monkeypatch.setattr(Contents, "write", lambda *given: threads.append(threading.current_thread()) or write(*given))
    runner.fit(toys.noisy(checkpoint={"every_steps": 2, "keep_best": 0}))
    assert threads == [threading.main_thread()] * 6


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_failed_writes_are_reported_and_lose_nothing(on, fit_on, capsys, strategy):
    config = toys.language(
        task={"_target_": "tests.support.toys.Language", "width": 64},
        checkpoint={"every_steps": 2, "keep": 1, "keep_best": 0},
    )

    def with_the_disk_full_from_step_3():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        fill = runner.on("after_save", lambda run: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
        try:
            runner.fit(config, overrides=[f"train.strategy={strategy}"], callbacks=[fill])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(runner.RunError, match=r"step 8 could not be written.*File too large"):
        on(2, with_the_disk_full_from_step_3)
    assert capsys.readouterr().out.count("Earlier checkpoints are whole, and training goes on") == 2
    assert [path.name for path in Path("runs/run/checkpoints").iterdir()] == ["step-00000002"]
    assert summary("runs/run")["status"] == "failed"
    assert len(curve(fit_on(2, config).run_dir)) == 12
