"""What is on disk: retention, damage, failed writes and the format's values."""

import collections
import json
import math
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import runner
from runner.checkpoint import format, values
from runner.checkpoint.weight_files import open_weights, save_weights
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, contents, curve, history, saved_steps, summary
from tests.support.toys import interrupt_at

EVERY_TWO = {"every_steps": 2, "keep_best": 0}


def test_the_newest_and_the_best_are_kept():
    scores = {2: 5, 4: 1, 6: 2, 8: 7, 10: 8, 12: 9}
    config = toys.noisy(
        eval={"every_steps": 2, "monitor": "score"}, checkpoint={"every_steps": 1, "keep": 2, "keep_best": 2}
    )
    result = runner.fit(config, callbacks=[runner.on("after_eval", lambda run: run.log({"score": scores[run.step]}))])
    assert sorted(path.name for path in Path("runs/run/checkpoints").iterdir()) == [
        f"step-{n:08}" for n in (4, 6, 11, 12)
    ]
    assert result.best == summary("runs/run")["best"] == {"metric": "score", "value": 1, "step": 4, "epoch": 0}


def test_a_timer_saves_on_all_processes(fit_on):
    config = toys.noisy(
        checkpoint={"every_minutes": 0.002, "keep": 99, "keep_best": 0}, callbacks=toys.fault(seconds=0.05)
    )
    assert 2 <= len(saved_steps(fit_on(2, config, "train.strategy=zero3").run_dir)) < 12


def test_training_goes_on_during_a_background_save(monkeypatch):
    trained, write = threading.Event(), format.write
    monkeypatch.setattr(format, "write", lambda *arguments: trained.wait(60) and write(*arguments))
    config = toys.noisy(checkpoint={"every_steps": 7, "keep_best": 0})
    seen = {}
    at_7 = runner.on(
        "after_step", lambda run: seen.update({k: v.clone() for k, v in run.task.state_dict().items()}), once=7
    )
    at_10 = runner.on("after_step", lambda run: (seen.update(saved=saved_steps(run.run_dir)), trained.set()), once=10)
    runner.fit(config, callbacks=[at_7, at_10])
    assert seen.pop("saved") == []
    assert_close(open_weights(Path("runs/run/checkpoints/step-00000007")), seen, 0)


def test_a_state_that_would_not_fit_twice_is_streamed(monkeypatch):
    monkeypatch.setattr("runner.checkpoint.writer.available_memory", lambda: 1000)
    threads, write = [], format.write
    monkeypatch.setattr(
        format, "write", lambda *arguments: (threads.append(threading.current_thread()), write(*arguments))
    )
    runner.fit(toys.noisy(checkpoint=EVERY_TWO))
    assert threads == [threading.main_thread()] * 6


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


def test_a_newer_format_is_not_taken_for_damage():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    manifest = Path("runs/run/checkpoints/step-00000003/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(runner.InputError, match=r"format version 99.*Upgrade"):
        runner.fit(toys.noisy())


def test_a_crash_between_two_renames_loses_nothing():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(3)])
    folder = Path("runs/run/checkpoints")
    shutil.copytree(folder / "step-00000003", folder / ".partial-step-00000003")
    (folder / "step-00000003").rename(folder / ".replaced-step-00000003")
    runner.fit(toys.noisy())
    assert history("runs/run", "start")[-1]["step"] == 3
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_failed_writes_are_reported_and_lose_nothing(on, fit_on, capsys, strategy):
    config = toys.language(
        task={"_target_": "tests.support.toys.Language", "width": 64}, checkpoint=EVERY_TWO | {"keep": 1}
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


def test_large_weights_are_sharded_with_an_index(tmp_path):
    tensors = {f"w{index}": torch.randn(100) for index in range(5)}
    save_weights(tensors.items(), tmp_path)
    save_weights(tensors.items(), tmp_path, shard_bytes=900)
    index = json.loads(Path("model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == sorted(set(index.values()))
    assert len(set(index.values())) == 3
    assert_close({name: load_file(file)[name] for name, file in index.items()}, tensors, 0)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
nested = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.sets(scalars) | st.dictionaries(scalars | st.just("$"), inner)
    ),
    max_leaves=12,
)


@given(nested)
def test_values_survive_json(value):
    packed = json.loads(json.dumps(values.pack(value, "state", {}), allow_nan=False))
    assert values.unpack(packed, None) == value


def test_tensors_arrays_and_counters_survive_and_objects_are_refused():
    tensors = {}
    state = {"t": torch.arange(3), "a": np.arange(4, dtype=np.uint32), "c": collections.Counter([3, 3]), "n": math.nan}
    back = values.unpack(json.loads(json.dumps(values.pack(state, "state", tensors))), tensors.get)
    assert torch.equal(back["t"], state["t"]) and back["a"].dtype == np.uint32 and math.isnan(back["n"])
    assert (back["c"][3], back["c"][4]) == (2, 0)
    with pytest.raises(runner.InputError, match="state/x holds a object"):
        values.pack({"x": object()}, "state", {})
