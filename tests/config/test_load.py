"""Configs as people type them."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.assembly.check import check_code, load_checked
from runner.config.load import load_config
from runner.config.reference import json_schema, reference
from runner.config.schema import Config
from runner.config.targets import build
from runner.config.writing import dump
from runner.errors import InputError
from tests.support.commands import ROOT

CLEAN = """\
task: {_target_: torch.nn.LayerNorm, normalized_shape: 4, eps: 0.001}
data:
  train: {_target_: tests.support.toys.points, count: 8}
  val: {_target_: tests.support.toys.points, count: 8, seed: 1}
  shuffle: false
train:
  steps: 10000
  precision: bf16
optimizer:
  lr: 0.001
"""
WITH_ANCHORS = CLEAN.replace("train: {", "train: &train {").replace(
    "val: {_target_: tests.support.toys.points, count: 8,", "val: {<<: *train,"
)


def load(content, *overrides, check=None):
    Path("my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("my.yaml", overrides, check)


@pytest.mark.parametrize(
    "variant",
    [
        *(CLEAN.replace("0.001", spelling) for spelling in ("1e-3", "1E-3", ".001", "+1.0e-03")),
        *(CLEAN.replace("10000", spelling) for spelling in ("10_000", "1e4", "010000", "'10000'")),
        *(CLEAN.replace("false", spelling) for spelling in ("no", "off", "False", "NO")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # 学习率, скорость, 🙂\n"),
        CLEAN.replace("bf16", "BF16"),
        CLEAN + "  name: adamw\n",
        WITH_ANCHORS,
        f"---\n{CLEAN}...\n",
        f"{CLEAN}eval:\ncallbacks:\nlog:\n  wandb:\nslurm:\n  # nodes: 2\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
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


def takes(language: str, augment, bias=True, width: int = 0):
    return language, augment, bias, width


def test_a_targets_signature_decides_what_no_and_1e4_mean():
    config = load(CLEAN, f"task={{_target_: {__name__}.takes, language: no, augment: off, bias: no, width: 1e4}}")
    for each in (config, load(dump(config.plain()))):
        assert repr(build(each.task)) == repr(("no", False, False, 10000))
    assert build(config.task | {"language": "7", "width": "7"})[::3] == ("7", 7)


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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("optimizer", "optimiser"), "my.yaml:9: unknown key optimiser. Did you mean optimizer?"),
        (CLEAN.replace("bf16", "bf61"), "my.yaml:8: train.precision cannot be 'bf61'. Did you mean bf16?"),
        (CLEAN + "  name: AdamV\n", "my.yaml:11: there is no optimizer AdamV. Did you mean Adam"),
        (CLEAN + "schedule: {name: cosin}\n", "my.yaml:11: there is no schedule cosin. Did you mean cosine?"),
        (CLEAN + "schedule: {max_lr: 1}\n", "my.yaml:11: the schedule one_cycle takes no max_lr. The peak is"),
        (CLEAN + "  lr: 2\n", "my.yaml:11: optimizer.lr is given twice, first at my.yaml:10"),
        (CLEAN.replace("train:\n", "train:\xa0\n"), "my.yaml:6: a no-break space"),
        (CLEAN.replace("  lr", "\tlr"), "my.yaml:10: a tab"),
        (CLEAN.replace("lr: 0.001", "lr: 0,001"), "my.yaml:10: optimizer.lr is 0,001. For a number, write 0.001"),
        (CLEAN.replace("lr: 0.001", "lr: -1"), "my.yaml:10: optimizer.lr cannot be -1"),
        (CLEAN + "  betas: [0,9, 0,99]\n", "my.yaml:11: optimizer.betas cannot be [0, 9, 0, 99]"),
        (CLEAN.replace("10000", "0"), "my.yaml:7: train.steps cannot be 0. It should be greater than or equal to 1"),
        (CLEAN.replace("10000", "true"), "my.yaml:7: train.steps cannot be True"),
        (CLEAN.replace("  steps: 10000\n", ""), "my.yaml:6: the run has no length"),
        (CLEAN + "extends: my.yaml\n", "my.yaml:11: extends goes in a cycle: my.yaml -> my.yaml"),
        (CLEAN + "extends: gtp\n", "my.yaml:11: gtp is neither a file nor a bundled config. Did you mean gpt?"),
        (CLEAN.replace(" eps", " epsi"), "my.yaml:1: LayerNorm takes no argument epsi. Did you mean eps?"),
        (CLEAN.replace(" normalized_shape: 4,", ""), "my.yaml:1: LayerNorm needs the argument normalized_shape"),
        (CLEAN.replace("LayerNorm", "LayerNrom"), "torch.nn has no LayerNrom. Did you mean LayerNorm?"),
        (
            CLEAN.replace("torch.nn", "nowhere"),
            "my.yaml:1: cannot import nowhere.LayerNorm: there is no module nowhere",
        ),
        (CLEAN + "run_dir: $NOT_SET_ANYWHERE/x\n", "my.yaml:11: run_dir uses $NOT_SET_ANYWHERE, which is not set"),
        (CLEAN + "gradient_accumulation_steps: 4\n", "data.micro_batch_size; accumulation follows"),
        (CLEAN + "max_epochs: 4\n", "Here it is train.epochs"),
        (CLEAN + "epochs: 4\n", "Did you mean train.epochs?"),
        (CLEAN + "  learning_rate: 4\n", "my.yaml:11: AdamW takes no argument learning_rate. Here it is optimizer.lr"),
        (CLEAN + "per_device_train_batch_size: 4\n", "Here it is data.micro_batch_size"),
        (CLEAN + "slurm: {nodes: 2-8}\n", "my.yaml:11: on a range of nodes the model is the same only with data.micro"),
        (CLEAN + 'slurm: {account: "a\\n#SBATCH --x"}\n', "Give one line of text"),
        (CLEAN + "log: {wandb: {projet: x}}\n", "takes no argument projet. Did you mean project?"),
        (CLEAN + "seed: !!python/object:os.system x\n", "is not supported"),
        (CLEAN.encode() + "# é\n".encode("latin-1"), "my.yaml:11: this is neither UTF-8 nor UTF-16"),
    ],
)
def test_a_mistake_is_named_with_its_place(content, message):
    with pytest.raises(InputError) as caught:
        load(content, check=check_code)
    assert message in str(caught.value)


def test_several_mistakes_are_reported_together():
    content = CLEAN.replace("bf16", "int4").replace("shuffle", "shufle").replace(" eps", " epsi") + "seed: 1\nseed: 2\n"
    with pytest.raises(InputError) as caught:
        load(content, "log.every_step=1", check=check_code)
    places = sorted(line.partition(": ")[0] for line in str(caught.value).splitlines())
    assert places == ["command line", "my.yaml:1", "my.yaml:12", "my.yaml:5", "my.yaml:8"]


def test_an_error_in_the_users_module_is_not_taken_for_a_config_error():
    Path("broken_module.py").write_text("import a_package_that_is_missing\n")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        load(CLEAN, "task._target_=broken_module.Net", check=check_code)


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
    st.text() | yamlish | st.sampled_from(["no", "1e3", "~/x", "$HOME/\n", "null", "0,5", "<<", "0x1f", "2026-01-01"])
)
arguments = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(arguments, st.integers(1, 10**12), st.floats(1e-30, 1), st.lists(texts, max_size=2))
def test_any_config_survives_config_yaml(argument, steps, limit, setup):
    given = {"task": {"_target_": "a.b", "path": argument}, "train": {"steps": steps}, "data": {"limit_val": limit}}
    config = load_config(given | {"slurm": {"setup": setup}})
    dumped = dump(config.plain())
    assert repr(load(dumped).plain()) == repr(config.plain())
    assert yaml.safe_load(dumped) == config.plain()


@pytest.mark.parametrize("name", ["gpt", "gpt-zero2", "gpt-124m"])
def test_the_bundled_configs_are_sound(name):
    assert load_checked(name).name == name


def test_a_config_object_is_taken_too():
    assert load_config(Config(train={"steps": 3}, run_dir="x")).run_dir == str(Path("x").absolute())


def test_the_schema_and_the_reference_are_not_stale():
    assert (ROOT / "docs/config.schema.json").read_text() == json_schema(), "run make docs"
    assert (ROOT / "docs/config-reference.md").read_text() == reference(), "run make docs"
