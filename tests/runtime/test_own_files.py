"""Lockstep deletes or overwrites nothing that it did not write for this run."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import runner
from runner.cli.commands.find_lr import find_lr
from runner.cli.commands.init import init
from runner.config.load import load_config
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import ROOT, lockstep
from tests.support.runs import assert_close, contents, in_child, saved_steps, weights

SHARDS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "model.safetensors"]
SMALL = ["config.yaml", "metrics.jsonl", "summary.json", "history.jsonl", "job.json", "job.sbatch", "lockstep.json"]


def put(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"precious": 1}\n')


@pytest.mark.parametrize("name", [*SHARDS, *SMALL, ".lock", "checkpoints/step-00000004/model.pt"])
def test_a_run_dir_with_a_file_in_the_way_is_refused_untouched(name):
    put(f"mine/{name}")
    before = contents("mine")
    with pytest.raises(runner.InputError, match=rf"mine/{name.removesuffix('/model.pt')} would be overwritten"):
        runner.fit(toys.noisy(run_dir="mine"))
    assert contents("mine") == before


def test_unrelated_files_are_left_alone():
    put("mine/notes.txt", "mine/checkpoints/epoch-3.pt", "mine/checkpoints/.partial-mine/x", "mine/model.pt")
    before = contents("mine")
    runner.fit(toys.scored(run_dir="mine"), callbacks=[toys.interrupt_at(6)])
    put("mine/checkpoints/step-00000006/converted.gguf")
    runner.fit(toys.scored(run_dir="mine"))
    assert contents("mine").items() >= before.items()
    assert saved_steps("mine") == [4, 6, 10, 12], "a checkpoint that holds a user's file is not pruned"


def test_weights_that_were_put_in_a_run_folder_are_not_replaced():
    config = toys.noisy(schedule={"name": "constant"})
    late = runner.on("after_step", lambda run: put(run.run_dir / SHARDS[0]))
    with pytest.raises(runner.RunError, match=r"00002.safetensors would be overwritten.*last checkpoint is whole"):
        runner.fit(config, callbacks=[late])
    with pytest.raises(runner.InputError, match="would be overwritten"):
        runner.fit(config)
    Path("runs/run", SHARDS[0]).unlink()
    runner.fit(config)
    longer = runner.fit(config, overrides=["train.epochs=4"])  # its own weights are replaced
    assert_close(weights(longer.run_dir), longer.task.state_dict(), 0)
    put("runs/run/model.safetensors")
    with pytest.raises(runner.InputError, match=r"model.safetensors would be overwritten"):
        runner.fit(config, overrides=["train.epochs=5"])


def test_a_run_that_a_release_finished_keeps_its_own_weights_and_export():
    shutil.copytree(ROOT / "tests/fixtures/released/ddp", "old")
    shutil.copy(ROOT / "tests/fixtures/released/finished/model.safetensors", "old")
    put("old/export/model.safetensors")
    with Path("old/history.jsonl").open("a") as file:
        file.write('{"event": "end", "step": 5, "status": "finished"}\n')
    assert weights(export(Path("old"), "last", None))
    assert runner.fit("old/config.yaml", overrides=["work_dir=."]).step == 12


class Exporting(toys.Language):
    def export(self, folder):
        (folder / "parts").mkdir(parents=True, exist_ok=True)
        torch.save(self.head.weight, folder / "parts/head.pt")
        (folder / "config.json").write_text("{}")


def test_an_export_replaces_only_the_same_runs_export():
    one, other = (runner.fit(toys.language(name=name, task={"_target_": f"{__name__}.Exporting"})) for name in "ab")
    put("served/README.md")
    for which in ("best", "last"):
        export(one.run_dir, which, Path("served"))
        export(one.run_dir, "last", Path("new"))
    assert torch.equal(torch.load("served/parts/head.pt"), one.task.head.weight)
    shutil.copytree(one.run_dir, "copy")
    put("pretrained/config.json", f"shards/{SHARDS[0]}")
    for run_dir, output in [(other, "served"), ("copy", "new"), (one, "pretrained"), (one, "shards"), (one, "runs/b")]:
        before = contents(output)
        with pytest.raises(runner.InputError, match=r"would be overwritten|a folder of its own"):
            export(Path(getattr(run_dir, "run_dir", run_dir)), "last", Path(output))
        assert contents(output) == before


class Changing(toys.Language):
    """Its export has other files each time, and is killed after the first if the file `unlucky` is there."""

    def export(self, folder):
        (folder / Path("kind").read_text()).write_text("{}")
        if Path("unlucky").exists():
            Path("unlucky").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / "weights.bin").write_text("1")


def test_an_export_can_be_made_again_after_a_kill_and_leaves_nothing_of_an_earlier_one():
    run_dir = runner.fit(toys.language(task={"_target_": f"{__name__}.Changing"})).run_dir
    Path("kind").write_text("adapter_config.json")
    Path("unlucky").touch()
    assert in_child(lambda: export(run_dir, "last", Path("out"))) == -9
    export(run_dir, "last", Path("out"))
    put("out/README.md")
    Path("kind").write_text("config.json")
    export(run_dir, "last", Path("out"))
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["README.md", "config.json", "weights.bin"]


def test_a_report_replaces_only_a_report():
    runner.fit(toys.noisy(), overrides=["train.steps=2"])
    for _ in range(2):
        lockstep("report")
    put("notes.html")
    before = contents(".")
    for output in ("notes.html", "runs/run/model.safetensors"):
        assert "Lockstep did not write it" in lockstep("report", "--output", output, code=2)
    with pytest.raises(runner.InputError, match="Lockstep did not write it"):
        find_lr(load_config(toys.noisy()), 1e-3, 1, 20, None, Path("notes.html"))
    assert contents(".") == before


def test_init_finishes_a_project_that_it_began():
    files = init(Path("mine"))
    files[-1].unlink()
    assert all(path.exists() for path in init(Path("mine")))
    files[-1].unlink()
    put(files[0])
    with pytest.raises(runner.InputError, match="already exists"):
        init(Path("mine"))
