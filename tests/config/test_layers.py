"""`extends` and overrides."""

import json
from pathlib import Path

import pytest

from runner.runtime.errors import InputError
from runner.setup.check import check_code
from tests.support.configs import CLEAN, load


def test_overrides_in_every_form_reach_into_lists():
    words = ["--seed", "3", "--train.steps=5", "optimizer.betas=[0.8, 0.9]", "optimizer.betas.1=0.5", "name=a: b # c"]
    config = load(CLEAN, *words, "callbacks[0]._target_=a.b", "--optimizer.maximize", "no", "--data.workers", "0")
    assert (config.seed, config.train.steps, config.name, config.callbacks) == (3, 5, "a: b # c", [{"_target_": "a.b"}])
    assert config.optimizer.arguments["betas"] == [0.8, 0.5]


def test_extends_merges_and_a_new_target_starts_afresh():
    Path("base").mkdir()
    Path("base/base.yaml").write_text(CLEAN + "schedule: {pct_start: 0.1}\n")
    config = load(
        "extends: base/base.yaml\ntask: {_target_: torch.nn.Tanh}\ndata: {train: {count: 9}}\ntrain:\n",
        *("schedule.warmup=3", "schedule.name=cosine"),
    )
    assert config.task == {"_target_": "torch.nn.Tanh"}
    assert config.data.train == {"_target_": "tests.support.toys.points", "count": 9}
    assert (config.train.steps, config.schedule.arguments) == (10000, {"warmup": 3})
    assert (config.name, config.run_dir) == ("my", str(Path("runs/my").absolute()))


def test_named_sets_and_a_single_one_replace_each_other():
    Path("single.yaml").write_text(CLEAN)
    one, named = (
        {"_target_": "tests.support.toys.points", "count": 3},
        "a: {_target_: tests.support.toys.points, count: 3}",
    )
    with pytest.raises(InputError, match=r"points takes no argument a\..*add data.val._target_: null"):
        load(f"extends: single.yaml\ndata:\n  val:\n    {named}", check=check_code)
    several = f"extends: single.yaml\ndata:\n  val:\n    _target_: null\n    {named}"
    assert load(several, check=check_code).data.val == {"a": one}
    assert load(CLEAN, f"data.val={{{named}}}", "data.val._target_=null").data.val == {"a": one}
    assert load(several, "data.val.count=3", f"data.val._target_={one['_target_']}").data.val == one


@pytest.mark.parametrize("waiting", [{"train": False}, {"transform": {"_target_": "my.Crop"}}])
def test_arguments_that_wait_for_a_target_are_kept(waiting):
    Path("base.yaml").write_text(CLEAN)
    Path("waiting.yaml").write_text(json.dumps({"extends": "base.yaml", "data": {"test": waiting}}))
    config = load("extends: waiting.yaml\ndata: {test: {_target_: my.Digits}}")
    assert config.data.test == waiting | {"_target_": "my.Digits"}


def test_several_optimizers_replace_an_inherited_one():
    config = load("extends: gpt\noptimizers: {all: {params: model}}")
    assert (list(config.optimizers), config.optimizer.arguments) == (["all"], {})
