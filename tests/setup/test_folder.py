"""A run is its folder: which checkpoint a launch goes on from, after moves, copies, branches and losses."""

import shutil
import time
from pathlib import Path

import pytest

import runner
from runner.cli.commands.rewind import rewind
from runner.cli.commands.status import describe
from runner.cli.commands.stop import stop
from runner.config.load import load_config
from runner.runtime.run_folder import RunFolder
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import lockstep, run
from tests.support.runs import (
    assert_close,
    assert_same_run,
    contents,
    history,
    in_child,
    json_lines,
    lines,
    saved_steps,
    summary,
    weights,
)
from tests.support.toys import interrupt_at, kill_at, scored

STEP_6 = "train.resume=runs/run/checkpoints/step-00000006"


@pytest.fixture
def unbroken():
    return runner.fit(scored(name="unbroken")).run_dir


def status(run_dir):
    return describe([RunFolder(Path(run_dir))])[0]


def test_never_does_not_overwrite():
    runner.fit(toys.noisy(), overrides=["train.resume=never"], callbacks=[interrupt_at(2)])
    before = contents("runs")
    with pytest.raises(runner.InputError, match="already holds a run"):
        runner.fit(toys.noisy(), overrides=["train.resume=never"])
    assert contents("runs") == before


def test_a_named_checkpoint_is_gone_back_to_once():
    config = toys.noisy(checkpoint={"every_steps": 2, "keep": 9})
    shutil.copytree(runner.fit(config).run_dir, "unbroken")
    back = ["train.resume=runs/run/checkpoints/step-00000002"]
    runner.fit(config, overrides=back, callbacks=[interrupt_at(7)])
    assert saved_steps("runs/run") == [2, 4, 6, 7]
    Path("runs/run/history.jsonl").write_text("")  # which must not decide it
    steps = []
    runner.fit(config, overrides=back, callbacks=[runner.on("before_run", lambda run: steps.append(run.step))])
    assert steps == [7]
    assert_same_run("runs/run", "unbroken")
    forked = runner.fit(config, overrides=[*back, "name=fork"])
    assert_close(weights(forked.run_dir), weights("unbroken"), 0)


def test_rewind_goes_back_to_the_same_checkpoint_as_often_as_asked(unbroken):
    runner.fit(scored(), callbacks=[interrupt_at(7)])
    assert "back at step 6" in lockstep("rewind", "runs/run", "--checkpoint=6")
    for _ in range(2):
        assert (status("runs/run")["state"], status("runs/run")["step"]) == ("interrupted", 6)
        assert status("runs/run")["latest"] is None  # and not that of a step which has been undone
        runner.fit(scored())
        assert history("runs/run", "start")[-1]["step"] == 6
        assert_same_run("runs/run", unbroken)
        rewind(Path("runs/run"), "6")
    aside = "train.resume=runs/run/checkpoints/set-aside-step-00000010"
    assert in_child(lambda: runner.fit(scored(), overrides=[aside], callbacks=[kill_at(10, "before_run")])) == -9
    runner.fit(scored(), overrides=[aside])
    assert history("runs/run", "start")[-1]["step"] == 10
    assert_same_run("runs/run", unbroken)


def test_a_branch_from_a_runs_own_config_does_not_take_that_run_back():
    runner.fit(scored(), callbacks=[interrupt_at(7)])
    parent = contents("runs/run/checkpoints"), lines("runs/run"), Path("runs/run/config.yaml").read_text()
    with pytest.raises(runner.InputError, match="For a branch, give a new run_dir too"):
        runner.fit("runs/run/config.yaml", overrides=[STEP_6, "name=branch"])
    assert runner.fit("runs/run/config.yaml", overrides=[STEP_6, "name=branch", "run_dir=runs/branch"]).step > 7
    assert (contents("runs/run/checkpoints"), lines("runs/run"), Path("runs/run/config.yaml").read_text()) == parent


def test_a_finished_run_does_not_report_a_best_whose_checkpoint_is_gone(capsys):
    best = runner.fit(scored()).best["step"]
    shutil.rmtree(f"runs/run/checkpoints/step-{best:08}")
    assert runner.fit(scored()).best["step"] in saved_steps("runs/run")
    assert f"was at step {best}, but its checkpoint" in capsys.readouterr().err
    shutil.rmtree("runs/run/checkpoints")
    with pytest.raises(runner.InputError, match="still holds the final weights"):
        runner.fit(scored())


def test_a_branch_has_its_parents_curve_and_best_and_can_be_killed_at_once(unbroken, capsys):
    runner.fit(scored(), callbacks=[interrupt_at(7)])
    parent, branch = contents("runs/run"), scored(name="branch")
    assert in_child(lambda: runner.fit(branch, overrides=[STEP_6], callbacks=[kill_at(6, "before_run")])) == -9
    assert contents("runs/run") == parent
    shutil.rmtree("runs/run")
    result = runner.fit("runs/branch/config.yaml")
    assert_same_run(result.run_dir, unbroken)
    origin = {"checkpoint": str(Path("runs/run/checkpoints/step-00000006").absolute()), "step": 6}
    assert summary("runs/branch")["parent"] == status("runs/branch")["parent"] == origin
    export(result.run_dir, "best", None)
    assert result.best["step"] == 4
    printed = capsys.readouterr()
    assert "Exporting step-00000004" in printed.out and "warning" not in printed.err


def test_a_branch_cools_down_as_a_run_of_that_length_would(fit_on, capsys):
    config = toys.noisy(
        batchnorm=False, schedule={"name": "wsd", "warmup": 2, "decay": 3}, checkpoint={"every_steps": 6}
    )
    fit_on(2, config, "train.epochs=50", callbacks=[interrupt_at(9)])
    cooled = fit_on(2, config, STEP_6, "name=cooled")
    assert f"branching from {Path.cwd()}/runs/run/checkpoints/step-00000006" in capsys.readouterr().out
    assert_same_run(cooled.run_dir, fit_on(2, config, "name=short").run_dir)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("how", ["mv", "cp -r", "cp -al"])
def test_a_runs_own_config_means_the_folder_that_it_is_in(unbroken, how, released):
    runner.fit(scored(), callbacks=[interrupt_at(7)])
    original = RunFolder(Path("runs/run"))
    original.write_job("41")
    (original.path / "wandb").mkdir()
    (original.path / "wandb/run-id").write_text("original")
    if released:
        original.identity.unlink()
    before = contents("runs/run")
    run(*how.split(), "runs/run", "other")
    is_copy = how != "mv"
    assert (RunFolder(Path("other")).read_job() == {}) == is_copy
    assert runner.fit("other/config.yaml").run_dir == Path("other").absolute()
    assert_same_run("other", unbroken)
    assert Path("other/wandb/run-id").exists() == Path("other/job.json").exists() == (not is_copy)
    assert contents("runs/run") == (before if is_copy else {})


def test_a_copy_of_a_live_run_is_not_that_run(unbroken):
    def copy_and_stop(run):
        shutil.copytree(run.run_dir, "copy")
        assert stop(RunFolder(Path("copy"))) == "copy is not running."
        assert in_child(lambda: runner.fit("copy/config.yaml")) == 0

    config = scored(checkpoint={"every_steps": 2, "keep": 2, "background": False})
    assert runner.fit(config, callbacks=[runner.on("before_step", copy_and_stop, once=8)]).status == "finished"
    assert_same_run("copy", unbroken)
    assert_same_run("runs/run", unbroken)


def test_a_copy_that_shares_its_checkpoints_is_refused():
    Path("scratch").mkdir(), Path("first").mkdir(), Path("first/checkpoints").symlink_to(Path("scratch").absolute())
    runner.fit(scored(run_dir="first"), callbacks=[interrupt_at(7)])
    shutil.copytree("first", "copy", symlinks=True)
    with pytest.raises(runner.InputError, match=r"a link that the two share.*cp -rL"):
        runner.fit("copy/config.yaml")
    assert saved_steps("first") == [4, 6, 7]


def test_a_project_that_moves_with_its_runs_finds_its_code(monkeypatch):
    Path("project").mkdir()
    Path("project/moving_task.py").write_text("from tests.support.toys import Language\n")
    config = toys.language(task={"_target_": "moving_task.Language"}, work_dir="project")
    in_child(lambda: runner.fit(config, callbacks=[interrupt_at(2)]))
    Path("project").rename("renamed")
    assert runner.fit("renamed/runs/run/config.yaml").step == 12


@pytest.mark.parametrize("also_lost", [(), ("history.jsonl", "summary.json"), ("lockstep.json", "summary.json")])
def test_a_run_that_has_lost_its_checkpoints_does_not_start_over(unbroken, also_lost):
    assert in_child(lambda: runner.fit(scored(checkpoint={"background": False}), callbacks=[kill_at(7)])) == -9
    Path("runs/run/checkpoints").rename("backup")
    for name in also_lost:
        Path("runs/run", name).unlink()
    before = contents("runs/run") | {Path("runs/run/.lock"): (b"", True)}
    with pytest.raises(runner.InputError, match=r"checkpoints are gone.*To start over"):
        runner.fit(scored())
    assert contents("runs/run") == before
    assert status("runs/run")["step"] == 0
    assert_same_run(runner.fit(scored(), overrides=["train.resume=backup/step-00000004"]).run_dir, unbroken)


def test_a_run_that_was_killed_before_its_first_save_starts_again(unbroken):
    assert in_child(lambda: runner.fit(scored(), callbacks=[kill_at(1)])) == -9
    assert_same_run(runner.fit(scored()).run_dir, unbroken)


def test_status_goes_by_the_checkpoints():
    slow = runner.on("before_step", lambda run: time.sleep(1.1), once=6)  # so that summary.json is refreshed
    late = runner.on("before_step", lambda run: time.sleep(0.3), once=7)
    config = toys.noisy(checkpoint={"background": False})
    in_child(lambda: runner.fit(config, callbacks=[slow, late, kill_at(7)]))
    assert summary("runs/run")["step"] == 6
    assert (status("runs/run")["state"], status("runs/run")["step"]) == ("died", 4)
    runner.fit(config)
    shutil.rmtree("runs/run/checkpoints/step-00000012")
    assert (status("runs/run")["state"], status("runs/run")["step"]) == ("damaged", 8)


def cut(text):
    return text[: len(text) // 2]


def without_a_line(text):
    rows = text.splitlines(keepends=True)
    return b"".join(rows[:1] + rows[2:])


def with_a_hole(text):
    return text[:20] + bytes(10) + text[30:]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(("metrics.jsonl", each) for each in (cut, without_a_line, with_a_hole, lambda text: b"")),
        *((name, cut) for name in ("history.jsonl", "summary.json", "lockstep.json")),
    ],
)
def test_a_torn_file_is_reported_and_doubles_no_step(unbroken, capsys, name, damage):
    runner.fit(scored(), callbacks=[interrupt_at(7)])
    path = Path("runs/run", name)
    path.write_bytes(damage(path.read_bytes()))
    shutil.copytree("runs/run", "killed")
    assert_close(weights(runner.fit(scored()).run_dir), weights(unbroken), 0)
    assert f"warning: {path.absolute()}" in capsys.readouterr().err
    assert summary("runs/run")["restarts"] == 1
    in_child(lambda: runner.fit("killed/config.yaml", callbacks=[kill_at(7, "before_step")]))
    for run_dir in ("runs/run", runner.fit("killed/config.yaml").run_dir):
        assert lines(run_dir) == [line for line in lines(unbroken) if line in lines(run_dir) or line["step"] >= 7]
        assert json_lines(Path(run_dir, "history.jsonl"))[-1]["status"] == "finished"


def test_a_config_that_was_cut_short_is_not_taken_for_another():
    runner.fit(toys.noisy(), callbacks=[interrupt_at(2)])
    path = Path("runs/run/config.yaml")
    path.write_text(path.read_text().partition("\neval:")[0])
    for command in (lambda: runner.fit(path), lambda: runner.load_task("runs/run")):
        with pytest.raises(runner.InputError, match=r"config.yaml has been cut short"):
            command()


def test_the_trials_of_a_wandb_agent_get_folders_of_their_own(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for trial in ("t1", "t2"):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        config = load_config(toys.noisy())
        assert config.run_dir == load_config(config).run_dir == str(Path("runs/run", trial).absolute())
