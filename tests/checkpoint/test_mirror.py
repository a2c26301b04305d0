"""`checkpoint.mirror`: on another disk, and on a real S3 server."""

import contextlib
import itertools
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

import runner
from runner.checkpoint import manifest
from runner.checkpoint.remote import RemoteRun
from runner.cli.commands.rewind import rewind
from runner.cli.launcher.sweep import expand
from tests.support import toys
from tests.support.commands import LOCKSTEP, end_family, wait_until
from tests.support.runs import (
    assert_close,
    assert_same_run,
    contents,
    history,
    json_lines,
    lines,
    saved_steps,
    summary,
    written,
)
from tests.support.s3 import KEY, S3, SECRET
from tests.support.toys import interrupt_at

RUN, MIRROR = Path("runs/run"), Path("elsewhere/run")


def fit(*overrides, stop=99, callbacks=()):
    overrides = f"checkpoint.mirror={MIRROR}", *overrides
    return runner.fit(toys.scored(), overrides=overrides, callbacks=[interrupt_at(stop), *callbacks])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return runner.fit(toys.scored(run_dir=str(tmp_path_factory.mktemp("unbroken")))).run_dir


def whole_steps(folder):
    return [step for step in saved_steps(folder) if not manifest.fault(folder / f"checkpoints/step-{step:08}")]


def test_it_is_pruned_alike_and_a_run_whose_folder_is_gone_goes_on_with_its_curve_and_its_best(unbroken, capsys):
    fit("checkpoint.keep_every_steps=6", stop=9)
    assert whole_steps(MIRROR) == saved_steps(RUN) == [4, 6, 8, 9]
    assert "is up to date, with step 9" in capsys.readouterr().out
    shutil.rmtree("runs")
    assert fit().best["step"] == 4
    assert [line["step"] for line in history(RUN, "start")] == [0, 9]
    assert_same_run(RUN, unbroken)
    assert (saved_steps(RUN), whole_steps(MIRROR)) == ([4, 10, 12], [4, 6, 10, 12])
    shutil.rmtree("runs")
    assert fit("run_dir=moved").status == "finished"
    assert_same_run("moved", unbroken)


@pytest.mark.parametrize("loss", ["old backup", "newest damaged", "checkpoints purged", "identity purged"])
def test_a_folder_that_is_behind_goes_on_from_the_mirror(unbroken, loss):
    fit(stop=3)
    shutil.copytree(RUN, "backup")
    fit(stop=7)
    if loss == "old backup":
        shutil.rmtree(RUN)
        shutil.copytree("backup", RUN)
    elif loss == "newest damaged":
        (RUN / "checkpoints/step-00000007/values.json").write_text("{")
    else:
        shutil.rmtree(RUN / "checkpoints") if loss == "checkpoints purged" else (RUN / "lockstep.json").unlink()
    fit()
    assert history(RUN, "start")[-1]["step"] == 7
    assert_same_run(RUN, unbroken)
    assert whole_steps(MIRROR) == [4, 10, 12]


def test_a_damaged_copy_is_passed_over_and_written_again(capsys):
    fit(stop=7)
    shutil.rmtree("runs")
    tensors = MIRROR / "checkpoints/step-00000007/tensors-00001.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"!")
    fit(stop=7)
    assert "Step 7 in the mirror is damaged" in capsys.readouterr().err
    assert history(RUN, "start")[-1]["step"] == 6
    assert whole_steps(MIRROR) == [4, 6, 7]


def test_a_run_that_went_back_is_not_brought_forward_again():
    fit(stop=9)
    shutil.copytree(RUN, "backup")
    rewind(RUN, "4")
    fit("train.skip_steps=[5]", stop=5)
    assert history(RUN, "start")[-1]["step"] == 4
    assert whole_steps(MIRROR) == [4, 5]
    shutil.rmtree(RUN)
    shutil.copytree("backup", RUN)
    fit("train.skip_steps=[5]", stop=6)
    assert history(RUN, "start")[-1]["step"] == 5


def test_what_is_not_this_runs_is_refused_and_left_alone():
    fit(stop=3)
    runner.fit(toys.scored(run_dir="twin"), callbacks=[interrupt_at(2)])
    shutil.copytree(RUN, "copy")
    Path("notes").mkdir()
    Path("notes/config.yaml").write_text("mine")
    before = contents("elsewhere"), contents("notes")
    for overrides in (["name=other"], ["run_dir=twin"], ["run_dir=copy"], ["run_dir=new"]):
        with pytest.raises(runner.InputError, match="is the mirror of another run: run"):
            fit(*overrides)
    with pytest.raises(runner.InputError, match="holds files that this run did not write"):
        fit("name=other", "checkpoint.mirror=notes")
    shutil.rmtree(RUN)
    with pytest.raises(runner.InputError, match=r"already holds a run, and train\.resume is never"):
        fit("train.resume=never")
    with pytest.raises(runner.InputError, match="started with seed=0"):
        fit("seed=1")
    runner.fit(toys.noisy(), overrides=[f"checkpoint.mirror={MIRROR}"], debug=True)
    assert (contents("elsewhere"), contents("notes")) == before
    assert not RUN.exists()


def test_a_launch_that_is_refused_at_its_first_step_leaves_the_mirror_free():
    with pytest.raises(runner.InputError, match="does not depend on a trainable parameter"):
        runner.fit(toys.noisy(checkpoint={"mirror": str(MIRROR)}), task=Detached())
    assert not RUN.exists() and not MIRROR.exists()


class Detached(runner.Task):
    def __init__(self):
        super().__init__()
        self.model = toys.net()

    def forward(self, batch):
        return batch[0].mean()


@pytest.mark.parametrize("finished", [False, True])
def test_what_a_purge_took_is_fetched(unbroken, finished):
    fit(stop=99 if finished else 9)
    shutil.rmtree(RUN / "checkpoints/step-00000004")
    for name in ("metrics.jsonl", "history.jsonl"):
        (RUN / name).unlink()
    assert fit().best["step"] == 4
    assert_same_run(RUN, unbroken)
    assert saved_steps(RUN) == whole_steps(MIRROR) == [4, 10, 12] and lines(MIRROR) == lines(unbroken)
    assert history(RUN, "start")[0]["step"] == history(MIRROR, "start")[0]["step"] == 0


def test_what_a_purge_took_during_an_outage_stays_in_the_mirror(unbroken, monkeypatch):
    fit(stop=7)
    curve = lines(MIRROR)
    shutil.rmtree(RUN / "checkpoints/step-00000004")
    (RUN / "metrics.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(RemoteRun, "read", lambda *_: 1 / 0)
        assert fit(stop=9).status == "interrupted"
    assert fit().best["step"] == 8
    assert whole_steps(MIRROR) == [4, 8, 10, 12]
    (kept,) = MIRROR.glob("checkpoints/set-aside-curve-*")
    assert [line["step"] for line in json_lines(kept)] == [line["step"] for line in curve]


def test_a_checkpoint_that_only_the_mirror_has_is_fetched_for_a_command_and_outlasts_a_rewind():
    fit("checkpoint.keep_every_steps=2", stop=9)
    expected = runner.load_task(RUN, "6").state_dict()
    shutil.rmtree(RUN)
    fit("checkpoint.keep_every_steps=2", stop=10)
    assert saved_steps(RUN) == [4, 9, 10]
    assert_close(runner.load_task(RUN, "6").state_dict(), expected, 0)
    rewind(RUN, "2")
    fit("train.skip_steps=[3]", stop=3)
    assert whole_steps(MIRROR) == [2, 3]
    aside = sorted(path.name[-2:] for path in MIRROR.glob("checkpoints/set-aside-step-*") if not manifest.fault(path))
    assert aside == ["04", "06", "08", "09", "10"]
    shutil.rmtree(RUN)
    fit(f"train.resume={RUN}/checkpoints/set-aside-step-00000008", stop=9)
    assert saved_steps(RUN) == [4, 8, 9] and [line["step"] for line in lines(RUN) if "train/loss" in line][-1] == 9


def test_a_finished_run_whose_mirror_is_behind_fails_on_every_process(on):
    def block(run):
        if run.is_main:
            Path("elsewhere").write_text("not a folder")

    def finish():
        with pytest.raises(runner.RunError, match=r"has finished, and is whole in .* is not up to date"):
            fit(callbacks=[runner.on("before_run", block)])
        return True

    assert on(2, finish) == [True, True]
    Path("elsewhere").unlink()
    assert fit().status == "finished" and whole_steps(MIRROR) == [4, 10, 12]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sftp://me:hunter2@host/run", "has a password or a query"),
        ("s3://key:hunter2/x@bucket/run", "has a password or a query"),
        ("az://box/run?sig=hunter2", "has a password or a query"),
        ("s4://bucket/run", "fsspec does not know s4://"),
        ("oss://bucket/run", "needs a client for oss"),
        ("runs/run/copy", "is within run_dir"),
    ],
)
def test_a_url_that_cannot_serve_is_refused_before_anything_is_written(url, message):
    with pytest.raises(runner.InputError, match=message) as caught:
        fit(f"checkpoint.mirror={url}")
    assert "hunter2" not in str(caught.value) and not list(Path().iterdir())


def test_each_run_of_a_sweep_has_its_own():
    configs = expand(written(toys.scored()), ["checkpoint.mirror=s3://bucket/sweep/"], ["seed=1,2"])
    assert [each.checkpoint.mirror for each in configs] == ["s3://bucket/sweep/seed=1", "s3://bucket/sweep/seed=2"]


def test_a_slow_mirror_keeps_its_checkpoint_and_the_end_waits_only_so_long(monkeypatch):
    begun, release, put_file = threading.Event(), threading.Event(), LocalFileSystem.put_file
    monkeypatch.setattr(LocalFileSystem, "put_file", lambda *given: begun.set() or (release.wait(60), put_file(*given)))
    with pytest.raises(runner.RunError, match=r"has no known checkpoint, and is not up to date: the wait of 0.2 s"):
        fit("checkpoint.mirror_seconds=0.2", callbacks=[runner.on("after_step", lambda _: begun.wait(60), once=3)])
    assert saved_steps(RUN) == [2, 4, 10, 12]
    release.set()
    wait_until(lambda: all(thread.name != "lockstep-mirror" for thread in threading.enumerate()))
    assert not list(MIRROR.glob("checkpoints/*/manifest.json"))
    fit()
    assert whole_steps(MIRROR) == [2, 4, 10, 12] and summary(MIRROR)["status"] == "finished"


class Paced(runner.Callback):
    """Waits after a step for the test to make a file. The copy of step 4 waits between its files."""

    def before_run(self, run):
        upload = RemoteRun.upload

        def paced(remote, folder, present, is_wanted):
            begun = itertools.count()

            def between_files():
                if folder.name == "step-00000004" and next(begun) == 2:
                    Path("copying").touch()
                    wait_until(Path("stopped").exists)
                return is_wanted()

            return upload(remote, folder, present, between_files)

        RemoteRun.upload = paced

    def before_step(self, run):
        if run.step in (4, 8):
            wait_until(Path("stopped" if run.step == 4 else "caught up").exists)


@pytest.mark.cluster
def test_on_s3_an_outage_in_the_middle_of_a_copy_is_caught_up_with(tmp_path_factory):
    config = toys.scored(log={"every_steps": 1, "wandb": {"mode": "offline"}})
    layout = "train.strategy=fsdp", "train.exact=true"
    arguments = "run", written(config), *layout, "checkpoint.mirror=s3://bucket/my run"
    paced = f"callbacks=[{{_target_: tests.support.toys.Scores}}, {{_target_: {__name__}.Paced}}]"
    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"))) as s3, Path("log").open("w") as log:
        command = [*s3.enter, LOCKSTEP, *arguments, paced, "--processes=2"]
        launch = subprocess.Popen(command, env=s3.environment, stdout=log, stderr=log)
        try:
            wait_until(Path("copying").exists, 90)
            copied = [name for name in s3.files("bucket/my run") if "step-00000004" in name]
            assert len(copied) == 2 and not any(name.endswith("manifest.json") for name in copied)
            s3.kill()
            Path("stopped").touch()
            wait_until(lambda: "is behind" in Path("log").read_text() and 8 in saved_steps("runs/config"))
            assert "so the run does not start over" in s3.lockstep(*arguments, "run_dir=new", code=1)
            s3.start()
            wait_until(lambda: "can be written again" in Path("log").read_text())
            s3.download("bucket/my run", "at-step-8")
            Path("caught up").touch()
            assert launch.wait(120) == 0
        finally:
            end_family(launch)
        assert whole_steps(Path("at-step-8")) == [4, 6, 8]
        assert Path("log").read_text().count("is behind") == 1
        kept = [content for folder in ("runs", "at-step-8") for content, _ in contents(folder).values()]
        assert not any(
            word.encode() in content for word in (KEY, SECRET) for content in [*kept, Path("log").read_bytes()]
        )
        shutil.rmtree("runs")
        assert "Fetching step 12" in s3.lockstep(*arguments, "log.wandb.mode=disabled")
    assert_same_run("runs/config", runner.fit(toys.scored(name="alone"), overrides=layout[1:]).run_dir)
