"""Configs as people type them, and as config.yaml keeps them."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.load import load_config
from runner.config.schema import Config
from runner.config.writing import dump
from runner.runtime.errors import InputError
from tests.support.configs import CLEAN, load

WITH_ANCHORS = CLEAN.replace("train: {", "train: &train {").replace(
    "val: {_target_: tests.support.toys.points, count: 8,", "val: {<<: *train,"
)


@pytest.mark.parametrize(
    "variant",
    [
        *(CLEAN.replace("0.001", spelling) for spelling in ("1e-3", "1E-3", ".001", "+1.0e-03")),
        *(CLEAN.replace("10000", spelling) for spelling in ("10_000", "1e4", "010000", "'10000'")),
        *(CLEAN.replace("false", spelling) for spelling in ("no", "off", "False", "NO")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # 学习率, скорость, 🙂\n"),
        CLEAN.replace("bf16", "BF16"),
        CLEAN + "  name: adamw\n",
        WITH_ANCHORS,
        f"---\n{CLEAN}...\n",
        f"{CLEAN}eval:\ncallbacks:\nlog:\n  wandb:\nslurm:\n  # nodes: 2\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        *(json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
    ],
)
def test_other_spellings_give_the_same_config(variant):
    assert dump(load(variant).plain()) == dump(load(CLEAN).plain())


@pytest.mark.parametrize("typed", ["no", "off", "007", "1e3", "12:00:00", "true"])
def test_text_stays_text(typed):
    assert load(f"{CLEAN}name: {typed}\n").name == load(CLEAN, f"name={typed}").name == typed


@pytest.mark.parametrize("typed", ["12:00:00", "'12:00:00'", "720", "0-12"])
def test_a_slurm_time_is_never_read_in_base_sixty(typed):
    assert load(f"{CLEAN}slurm:\n  time: {typed}\n").slurm.time == typed.strip("'")


def test_paths_expand_home_and_variables(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/a $b")
    config = load(
        f"{CLEAN}run_dir: $SCRATCH/run\n", "task.a=~/x", "task.path=x/${SCRATCH}", "task.b='$SCRATCH/'", "task.c=5$"
    )
    assert config.run_dir == "/scratch/a $b/run"
    assert [config.task[key] for key in ("a", "path", "b", "c")] == [
        f"{Path.home()}/x",
        "x//scratch/a $b",
        "$SCRATCH/",
        "5$",
    ]
    assert load(dump(config.plain())) == config


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "content", [BOMB, "a: &a [*a]", "a: " + "[" * 50_000, "- " * 50_000, "#" * 300_000], ids=range(5)
)
def test_limits_are_refused(content):
    with pytest.raises(InputError, match=r"100,000 values|deeper than 40|256 KiB"):
        load(content)


yamlish = st.lists(
    st.sampled_from(
        [*"{}[]:,-&*!|>'\"#?%@\n\t =.$~\\", "<<", "  ", "a", "1", "e", "extends", "train", "steps", "name", "task"]
    )
    | st.text(max_size=2),
    max_size=25,
).map("".join)
keys = st.sampled_from(
    ["name", "run_dir", "seed", "extends", "data.limit_val", "slurm.nodes", "slurm.time", "optimizers.a", "data.val"]
)


@settings(max_examples=600)
@given(yamlish, keys, yamlish)
def test_no_text_raises_anything_but_our_error(content, key, value):
    for arguments in [(content,), (f"{CLEAN}{key}: {value}",), (CLEAN, content), (CLEAN, f"{key}={value}")]:
        with contextlib.suppress(InputError):
            load(*arguments)


texts = (
    st.text()
    | yamlish
    | st.sampled_from(
        [
            "${a}",
            "\\${a.b}\n",
            "???",
            "\\???",
            "None",
            "2.000",
            "no",
            "1e3",
            "~/x",
            "$HOME/\n",
            "null",
            "0,5",
            "<<",
            "0x1f",
            "2026-01-01",
        ]
    )
)
arguments = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=120)
@given(arguments, st.integers(1, 10**12), st.floats(1e-30, 1), st.lists(texts, max_size=2))
def test_any_config_survives_config_yaml(argument, steps, limit, setup):
    given = {"task": {"_target_": "a.b", "path": argument}, "train": {"steps": steps}, "data": {"limit_val": limit}}
    config = load_config(Config.model_validate(given | {"slurm": {"setup": setup}}))
    dumped = dump(config.plain())
    assert repr(load(dumped).plain()) == repr(config.plain())
    assert yaml.safe_load(dumped) == config.plain()
    for recorded in (load(dump(config.recorded())), load_config(json.loads(json.dumps(config.recorded())))):
        assert json.dumps(recorded.plain()) == json.dumps(config.plain())


def test_json_may_escape_an_emoji():
    assert load(json.dumps(yaml.safe_load(CLEAN) | {"name": "run 🙂"})).name == "run 🙂"


@pytest.mark.parametrize(
    "words",
    ["train.steps=2.000", "train.steps='2.000'", "data.limit_train=1.000", "schedule.warmup=2.000", "seed=${COUNT}"],
)
def test_a_count_with_a_point_between_thousands_is_refused(words, monkeypatch):
    monkeypatch.setenv("COUNT", "2.000")
    with pytest.raises(InputError, match=r"(?i)write \d000 or \d, since"):
        load(CLEAN, words)


def test_pythons_none_unsets_a_key():
    config = load(CLEAN, "checkpoint.mirror=None", "optimizer.lr=None", "train.offload=None", "name='None'")
    assert (config.checkpoint.mirror, config.optimizer.arguments) == (None, {})
    assert (config.train.offload, config.name) == ("none", "None")


def test_the_limits_hold_however_a_config_is_given():
    wide = [[[0] * 100] * 100] * 100
    for argument, limit in [(wide, "100,000 values"), ("x" * 300_000, "256 KiB")]:
        with pytest.raises(InputError, match=limit):
            load_config({"task": {"a": argument}, "train": {"steps": 1}})
    with pytest.raises(InputError, match="40 levels"):
        load(CLEAN, f"task{'.a' * 30}={'[' * 30}{']' * 30}")
    with pytest.raises(InputError, match="256 KiB"):
        load(f"a: &a {'x' * 1000}\nb: [{'*a, ' * 1000}]")
