"""Links between a config's keys, and overrides of anchored values."""

import random
from pathlib import Path

import pytest
import yaml

from runner import InputError
from runner.cli.launcher.sweep import expand
from runner.config.load import load_config, write_config
from runner.config.references import scalars

FOLDS = """\
vars: {fold: 0, sizes: [3, 4]}
name: cv-${vars.fold}
data:
  train:
    _target_: folds.Folds
    fold: ${vars.fold}
    path: ${ROOT}/fold-${vars.fold}.csv
    seed: ${seed}
  val:
    _target_: folds.Folds
    fold: ${data.train.fold}
    path: ${data.train.path}
    sizes: ${vars.sizes}
    first: ${data.val.sizes[0]}
    cache: cache/${name}
    text: '${vars.fold}'
train: {steps: 5}
"""


def load(text, *overrides):
    Path("a.yaml").write_text(text)
    return load_config("a.yaml", overrides)


@pytest.fixture(autouse=True)
def root(monkeypatch):
    monkeypatch.setenv("ROOT", "/data")


def test_a_link_is_the_keys_value_after_overrides():
    config = load(FOLDS, "vars.fold=2")
    assert config.name == "cv-2"
    assert config.data.train == {"_target_": "folds.Folds", "fold": 2, "path": "/data/fold-2.csv", "seed": 0}
    val = {"fold": 2, "path": "/data/fold-2.csv", "sizes": [3, 4], "first": 3, "cache": "cache/cv-2"}
    assert config.data.val == {"_target_": "folds.Folds", **val, "text": "${vars.fold}"}
    assert config.recorded()["data"]["val"]["path"] == "${ROOT}/fold-2.csv"


def test_a_written_config_keeps_the_links_that_still_hold():
    config = load(FOLDS).replacing({"data.val.first": 9})
    write_config(config, Path("written.yaml"))
    assert load_config("written.yaml") == config
    for source in ("written.yaml", config):
        val = load_config(source, ["vars.fold=1", "vars.sizes=[5]"]).data.val
        assert (val["fold"], val["path"], val["sizes"], val["first"]) == (1, "/data/fold-1.csv", [5], 9)


def test_each_member_of_a_sweep_has_its_own_values():
    load(FOLDS)
    members = expand("a.yaml", ["name=cv"], ["vars.fold=0,1", "seed=7"])
    assert [(each.data.val["fold"], each.data.train["seed"]) for each in members] == [(0, 7), (1, 7)]
    assert [each.data.val["cache"] for each in members] == [f"cache/{each.name}" for each in members]
    assert members[1].run_dir.endswith("runs/cv/vars.fold=1,seed=7")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${vars.flod}", r"a.yaml:4: task.x links to vars.flod, which is not set. Did you mean vars.fold\?$"),
        ("${task.x}", "a.yaml:4: task.x has links that go in a cycle"),
        ("${task}", "a.yaml:4: task.x has links that go in a cycle"),
        ("a${optimizer}", "a.yaml:4: .* no number, text or flag"),
        ("${vars.token}", "a.yaml:4: .* a secret"),
        ("${vars.credentials.key}", "a.yaml:4: .* a secret"),
        ('{token: "${vars.plain}"}', "a.yaml:4: task.x.token is a secret"),
        ("${vars.${vars.fold}}", "a.yaml:4: .* within another"),
        ("${.fold}", r"a.yaml:4: task.x has \${.fold}, and only"),
        ("${now:%H}", r"a.yaml:4: task.x has \${now:%H}, and only"),
        ("${hydra:runtime.cwd}", "a.yaml:4: .* and only"),
    ],
)
def test_a_bad_link_is_refused_by_line(value, message):
    variables = "fold: 0, token: hunter2, credentials: {key: hunter2}, plain: hunter2"
    with pytest.raises(InputError, match=message) as caught:
        load(f"vars: {{{variables}}}\ntask:\n  _target_: a.B\n  x: {value}\n")
    assert "hunter2" not in str(caught.value)


def test_a_mistyped_variable_is_refused():
    with pytest.raises(InputError, match=r"vars.flod is not in the config.* Did you mean vars.fold"):
        load(FOLDS, "vars.flod=1")


@pytest.mark.parametrize("form", ['["@", "@", "@"]', '"@@@"'])
def test_links_that_multiply_are_refused_quickly(form):
    lines = [f"  v{number}: " + form.replace("@", f"${{vars.v{number - 1}}}") for number in range(1, 30)]
    with pytest.raises(InputError, match="links that repeat one another"):
        load("\n".join(["vars:", "  v0: x", *lines]))


ANCHORED = """\
vars:
  a: &a {x: &x 1, y: 2, inner: {z: 3}, items: [1, 2]}
  b: &b {<<: *a, y: 2}
  c: *b
  d: {<<: [{x: 1}, *a]}
  e: [*x]
"""


def test_an_override_of_an_anchored_value_is_as_an_edit_of_the_file():
    edits = {
        "vars.a.x=5": ("&x 1", "&x 5"),
        "vars.a.y=6": ("y: 2, inner", "y: 6, inner"),
        "vars.a.inner.z=7": ("z: 3", "z: 7"),
        "vars.a.items.1=8": ("[1, 2]", "[1, 8]"),
        "vars.a.new=9": ("&a {", "&a {new: 9, "),
        "vars.b.x=10": ("<<: *a,", "<<: *a, x: 10,"),
        "vars.d.y=11": ("*a]}", "*a], y: 11}"),
    }
    generator = random.Random(0)
    for _ in range(60):
        chosen = generator.sample(sorted(edits), generator.randint(1, 4))
        edited = ANCHORED
        for override in chosen:
            edited = edited.replace(*edits[override])
        expected = dict(scalars(yaml.safe_load(edited)["vars"]))
        assert dict(scalars(load(ANCHORED, *chosen).vars)) == expected, chosen


def test_a_file_that_extends_another_reaches_its_aliases_too():
    Path("base.yaml").write_text("data:\n  train: &set {_target_: a.B, fold: 0}\n  val: {<<: *set, held_out: true}\n")
    config = load("extends: base.yaml\ndata: {train: {fold: 3}}")
    assert config.data.val == {"_target_": "a.B", "fold": 3, "held_out": True}
    other = load("extends: base.yaml\ndata: {val: {_target_: c.D}}", "data.train.fold=1", "data.train.more=1")
    assert other.data.val == {"_target_": "c.D"}
