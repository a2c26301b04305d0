"""The checkpoints of a folder: retention, damage and crashes."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import runner
from tests.support import toys
from tests.support.runs import assert_same_run, contents, history, saved_steps, summary, weights
from tests.support.toys import interrupt_at

EVERY_TWO = {"every_steps": 2, "keep_best": 0}


def test_the_newest_and_the_best_are_kept():
    scores = {2: 5, 4: 1, 6: 2, 8: 7, 10: 8, 12: 9}
    config = toys.noisy(
        eval={"every_steps": 2, "monitor": "score", "mode": "min"},
        checkpoint={"every_steps": 1, "keep": 2, "keep_best": 2},
    )
    result = runner.fit(config, callbacks=[runner.on("after_eval", lambda run: run.log({"score": scores[run.step]}))])
    assert sorted(path.name for path in Path("runs/run/checkpoints").iterdir()) == [
        f"step-{n:08}" for n in (4, 6, 11, 12)
    ]
    assert result.best == summary("runs/run")["best"] == {"metric": "score", "value": 1, "step": 4, "epoch": 0}


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def name_a_file_outside(path):
    manifest = json.loads(path.read_text())
    manifest["files"]["../../config.yaml"] = manifest["files"]["values.json"]
    path.write_text(json.dumps(manifest))


def forget_the_tensors(path):
    manifest = json.loads(path.read_text())
    del manifest["files"]["tensors-00001.safetensors"]
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors-00001.safetensors", truncate),
        ("tensors-00001.safetensors", flip_last_byte),
        ("values.json", Path.unlink),
        ("manifest.json", truncate),
        ("manifest.json", name_a_file_outside),
        ("manifest.json", forget_the_tensors),
    ],
)
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(name, damage, capsys):
    config = toys.noisy(checkpoint=EVERY_TWO)
    runner.fit(config, callbacks=[interrupt_at(7)])
    damage(Path("runs/run/checkpoints/step-00000007", name))
    result = runner.fit(config)
    assert f"step-00000007 is damaged: {name}" in capsys.readouterr().err
    assert Path("runs/run/checkpoints/set-aside-step-00000007").is_dir()
    assert history(result.run_dir, "start")[-1]["step"] == 6
    assert_same_run(result.run_dir, runner.fit(config | {"name": "unbroken"}).run_dir)


def test_with_all_damaged_the_run_does_not_start_over(fit_on):
    config = toys.noisy(checkpoint=EVERY_TWO)
    runner.fit(config, callbacks=[interrupt_at(3)])
    for path in Path("runs").rglob("*.safetensors"):
        truncate(path)
    before = contents("runs")
    for _ in range(2):
        with pytest.raises(runner.RunError, match=r"(?s)00003 is damaged.*00002 is damaged.*No checkpoint is whole"):
            fit_on(2, config)
    assert contents("runs") == before


def test_a_crash_between_two_renames_loses_nothing():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    folder = Path("runs/run/checkpoints")
    shutil.copytree(folder / "step-00000003", folder / ".partial-step-00000003")
    (folder / "step-00000003").rename(folder / ".replaced-step-00000003")
    runner.fit(toys.noisy())
    assert history("runs/run", "start")[-1]["step"] == 3
    assert not list(folder.glob(".*"))


def test_a_mount_without_modes_or_folder_syncs_saves_all_the_same(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda number: stat.S_ISDIR(os.fstat(number).st_mode) and refuse())
    result = runner.fit(toys.noisy(checkpoint=EVERY_TWO))
    assert saved_steps(result.run_dir) == [8, 10, 12] and weights(result.run_dir)
