"""A run has one history: after a rewind, an undone rewind or a branch, everything speaks of the same attempt."""

import re
import shutil
from pathlib import Path

import pytest

import runner
from runner.cli.commands.rewind import rewind
from runner.cli.commands.status import describe
from runner.config.load import load_config
from runner.runtime.errors import Exit
from runner.runtime.run_folder import RunFolder
from runner.tools.export import export
from runner.tools.replay.replay import replay
from runner.tools.samples import list_samples
from tests.support import toys
from tests.support.commands import ROOT
from tests.support.runs import assert_close, assert_same_run, lines, saved_steps, weights
from tests.support.toys import interrupt_at

RUN = Path("runs/run")
OTHER_RATE = "optimizer.lr=3", "train.allow_changes=[optimizer.lr]"


def fit(*overrides, stop=99):
    config = toys.scored(schedule={"name": "constant"}, checkpoint={"every_steps": 2, "keep": 9})
    return runner.fit(config, overrides=overrides, callbacks=[interrupt_at(stop)])


def status(run_dir):
    return describe([RunFolder(Path(run_dir))])[0]


@pytest.mark.parametrize("name", ["run", "branch"])
def test_an_attempt_that_is_taken_up_again_has_its_own_curve_best_and_steps(name):
    unbroken = fit("name=unbroken").run_dir
    fit(stop=10)
    rewind(RUN, "2")
    fit(*OTHER_RATE, stop=6)
    result = fit(f"name={name}", f"train.resume={RUN}/checkpoints/set-aside-step-00000010")
    assert_same_run(result.run_dir, unbroken)
    assert_close(runner.load_task(result.run_dir, "best").state_dict(), runner.load_task(unbroken, "4").state_dict(), 0)
    assert replay(result.run_dir, 7, []) == Exit.DONE
    if name == "run":  # and the attempt in between is still there to go back to
        assert saved_steps(RUN) == [2, 4, 6, 8, 10, 12]
        again = fit(*OTHER_RATE, f"train.resume={RUN}/checkpoints/set-aside-2-step-00000006", stop=7)
        assert lines(again.run_dir)[:3] == lines(unbroken)[:3] and saved_steps(RUN) == [2, 4, 6, 7]
        assert [line["train/lr"] for line in lines(RUN) if "train/lr" in line] == [0.02] * 2 + [3] * 5


def test_a_rewind_takes_the_curve_and_the_config_back_at_once():
    fit(stop=5)
    curve = [line for line in lines(RUN) if line["step"] <= 4]
    fit("task.model.dropout=0.1", "train.allow_changes=[task]", stop=8)
    rewind(RUN, "4")
    assert lines(RUN) == curve
    assert load_config(RUN / "config.yaml").task["model"]["dropout"] == 0.3
    assert runner.fit(RUN / "config.yaml").step == 12


def test_a_rewind_takes_room_for_one_curve():
    def size():
        return sum(path.stat().st_size for path in RUN.rglob("*") if path.is_file())

    fit("checkpoint.keep_every_steps=1")
    before, curve = size(), (RUN / "metrics.jsonl").stat().st_size
    rewind(RUN, "1")
    assert len(list(RUN.glob("checkpoints/set-aside-step-*"))) == 11 and size() < before + curve


def test_a_branch_with_other_settings_exports_its_own_model():
    fit(stop=6)
    branch = fit(*OTHER_RATE, "name=branch", f"train.resume={RUN}/checkpoints/step-00000006")
    assert branch.best["step"] == 8 and status(branch.run_dir)["best"] == 2
    exported = weights(export(branch.run_dir, "best", None))
    assert_close(exported, runner.load_task(branch.run_dir, "8").model.state_dict(), 0)


def test_a_refused_branch_names_its_parent_and_gives_advice_that_works():
    runner.fit(toys.scored(), callbacks=[interrupt_at(6)])
    branch = toys.scored(name="branch", train={"steps": 8, "clip_grad_norm": 0.5, "device": "cpu"})
    with pytest.raises(runner.InputError, match=r"runs/run was started with train\.epochs=3") as caught:
        runner.fit(branch, overrides=[f"train.resume={RUN}/checkpoints/step-00000004"])
    advice = re.search(r"train\.init_from=\S+step-00000004", str(caught.value))[0]
    assert runner.fit(branch, overrides=[advice]).step == 8


def test_status_gives_the_best_that_export_would_take():
    fit()
    assert status(RUN)["best"] == 1
    shutil.rmtree(RUN / "checkpoints/step-00000004")
    assert status(RUN)["best"] == 2


def test_a_step_is_replayed_with_its_own_config_or_not_at_all():
    fit(stop=4)
    samples = list_samples(RUN, 3, [])
    fit("data.batch_size=8", "train.allow_changes=[data.batch_size]", stop=8)
    fit("data.batch_size=8", stop=10)
    later = list_samples(RUN, 5, [])
    assert list_samples(RUN, 3, []) == samples and replay(RUN, 5, []) == Exit.DONE
    shutil.rmtree(RUN / "checkpoints/step-00000004")
    assert list_samples(RUN, 3, []) == samples != later
    with pytest.raises(runner.InputError, match=r"changed data\.batch_size after step 4"):
        list_samples(RUN, 5, [])
    shutil.rmtree(RUN / "checkpoints/step-00000002")
    with pytest.raises(runner.InputError, match=r"changed data\.batch_size after step 4"):
        list_samples(RUN, 3, [])


def test_a_checkpoint_that_a_release_set_aside_with_its_curve_is_taken_up():
    for name in ("old", "unbroken"):
        shutil.copytree(ROOT / "tests/fixtures/format-2", name)
    aside = Path("old/checkpoints/step-00000005").rename("old/checkpoints/set-aside-set-aside-step-00000005")
    Path("old/metrics.jsonl").rename(aside / "metrics.jsonl")
    Path("old/lockstep.json").write_text('{"run_id": "0", "rewinds": [0]}')
    runner.fit("old/config.yaml", overrides=["work_dir=.", f"train.resume={aside}"])
    assert_same_run("old", runner.fit("unbroken/config.yaml", overrides=["work_dir=."]).run_dir)


def test_an_attempts_best_is_not_pruned_for_a_better_one_of_the_next_attempt():
    def fit(*overrides, stop, callbacks=()):
        overrides = "checkpoint.mirror=far", *overrides
        return runner.fit(toys.scored(), overrides=overrides, callbacks=[interrupt_at(stop), *callbacks])

    fit(stop=9)
    rewind(RUN, "8")
    assert fit(stop=11, callbacks=[runner.on("after_eval", lambda run: run.log({"score": 0}))]).best["step"] == 10
    assert fit(f"train.resume={RUN}/checkpoints/set-aside-step-00000009", stop=99).best["step"] == 4
    assert 4 in saved_steps(RUN) and 4 in saved_steps("far")
