"""Real offline W&B files and TensorBoard event files, read back after a crash and a restart."""

import errno
import json
import os
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import runner
from runner.callbacks.trackers.wandb_internals import parts, records, rows
from tests.support import toys
from tests.support.runs import curve, lines, summary


def history(wandb_dir):
    return [row for part in parts(wandb_dir) for row in rows(part)]


def media(run):
    run.log_text("note", "<b>text</b>")
    run.log_image("picture", torch.rand(3, 6, 5))


@pytest.fixture(scope="module")
def restarted(tmp_path_factory, pools):
    """It crashes at step 7, two logged steps after its last checkpoint."""
    run_dir = tmp_path_factory.mktemp("tracked") / "run"
    wandb = {"mode": "auto", "project": "tests", "group": "g", "tags": ["a"], "notes": "n", "upload_model": True}
    log = {"every_steps": 1, "tensorboard": True, "histograms_every_steps": 12, "wandb": wandb}
    config = toys.noisy(run_dir=str(run_dir), log=log, checkpoint={"every_steps": 5})

    def crash(run):
        raise runner.RunError("crash")

    with pytest.raises(runner.RunError, match="crash"):
        pools.fit(2, config, callbacks=[runner.on("before_step", crash, once=8)])
    pools.fit(2, config, "train.strategy=zero2", callbacks=[runner.on("after_run", media)])
    return run_dir


def test_wandb_has_one_run_with_each_step_once(restarted):
    logged = history(restarted / "wandb")
    assert [row["step"] for row in logged if "train/loss" in row] == list(range(1, 13))
    for name in ("train/loss", "val/loss"):
        assert [row[name] for row in logged if name in row] == pytest.approx(curve(restarted, name), rel=1e-5)
    assert {"note", "picture", "gradients/model", "parameters/model"} <= {
        key.split(".")[0] for row in logged for key in row
    }

    everything = [record for path in sorted(restarted.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    first, second = (record.run for record in everything if record.HasField("run"))
    assert (first.run_id, first.project, first.run_group, list(first.tags), first.notes) == (
        second.run_id,
        "tests",
        "g",
        ["a"],
        "n",
    )
    assert {item.key: json.loads(item.value_json) for item in first.config.update}["optimizer.lr"] == 0.02
    summed_up = {item.key: item.value_json for record in everything for item in record.summary.update}
    assert json.loads(summed_up["best/value"]) == summary(restarted)["best"]["value"]
    uploaded = [entry.path for record in everything for entry in record.artifact.manifest.contents]
    assert "model.safetensors" in uploaded


def test_tensorboard_purges_stale_steps_and_has_the_hyperparameters(restarted):
    events = EventAccumulator(str(restarted / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (step, pytest.approx(loss)) for step, loss in enumerate(curve(restarted), 1)
    ]
    assert events.Scalars("hp_metric")[-1].value == pytest.approx(summary(restarted)["best"]["value"])
    settings = parse_session_start_info_plugin_data(
        events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    ).hparams
    assert [settings[key].string_value for key in ("train.steps", "task.metrics")] == ["null", '["accuracy"]']
    assert settings["task.model.dropout"].number_value == 0.3
    assert events.Histograms("gradients/model.0.weight")[0].histogram_value.num == 45
    assert (events.Images("picture")[0].height, events.Images("picture")[0].width) == (6, 5)


def test_wandb_catches_up_with_steps_that_it_never_got():
    runner.fit(toys.noisy(), callbacks=[toys.interrupt_at(7)])
    result = runner.fit(toys.noisy(), overrides=["log.wandb.mode=offline"])
    assert [row["train/loss"] for row in history(result.run_dir / "wandb") if "train/loss" in row] == curve(
        result.run_dir
    )


def test_lines_that_a_kill_kept_out_of_an_offline_part_are_in_the_next_one():
    overrides = ["log.every_steps=1", "log.wandb.mode=offline"]
    run_dir = runner.fit(toys.noisy(), overrides=overrides, callbacks=[toys.interrupt_at(7)]).run_dir

    # A kill loses what wandb still had in its buffer, and the note that a launch writes at its end.
    (file,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    while any(row["step"] > 3 for row in rows(file.parent)):
        os.truncate(file, file.stat().st_size - 100)
    (run_dir / "wandb/place").unlink()
    assert history(run_dir / "wandb")

    runner.fit(toys.noisy(), overrides=overrides)
    assert [row["step"] for row in history(run_dir / "wandb") if "train/loss" in row] == list(range(1, 13))


FILLS_ITS_DISK = """
import os, shutil
from contextlib import suppress
import runner, torch
from tests.support import toys

def fill(run):
    with suppress(OSError), open("disk/filler", "wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass

callbacks = [
    runner.on("before_step", fill, once=3),
    runner.on("after_step", lambda run: run.log_image("picture", torch.rand(3, 64, 64))),  # longer than a page
    runner.on("after_step", lambda run: os.remove("disk/filler"), once=7),
]
overrides = ["run_dir=disk/run", "log.every_steps=1", "log.tensorboard=true"]
runner.fit(toys.noisy(), overrides=overrides, callbacks=callbacks)
shutil.copytree("disk/run", "run")
"""


def test_tensorboard_loses_nothing_to_a_disk_that_is_full_for_a_while(tmp_path):
    (tmp_path / "disk").mkdir()
    on_a_small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m none disk && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("mounting a small disk needs root")
    command = [*on_a_small_disk, sys.executable, "-c", FILLS_ITS_DISK]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    (warning,) = (line for line in done.stderr.splitlines() if "TensorBoard" in line)
    assert "No space left" in warning and "disk/run/tensorboard" in warning
    events = EventAccumulator("run/tensorboard", size_guidance={"images": 0}).Reload()
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(curve("run"))
    assert [each.step for each in events.Images("picture")] == list(range(1, 13))


def test_a_tracker_that_meets_a_full_disk_is_kept(capsys):
    class Mine(runner.Tracker):
        def log(self, line):
            steps.add(line["step"])
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    steps = set()
    result = runner.fit(toys.noisy(), callbacks=[Mine()])
    assert steps == {line["step"] for line in lines(result.run_dir)}
    assert capsys.readouterr().err.count("Disk quota exceeded") == 1


def test_a_failing_tracker_does_not_stop_training(capsys):
    class Mine(runner.Tracker):
        def log(self, line):
            steps.append(line["step"])
            raise OSError("no network")

    steps = []
    result = runner.fit(toys.noisy(), overrides=["log.wandb={mode: offline, project: a/b}"], callbacks=[Mine()])
    assert (result.status, steps) == ("finished", [3])
    errors = capsys.readouterr().err
    assert "Mine.log failed: OSError('no network')" in errors and "lockstep.log" in errors
