"""Values from the environment, and secrets: how they are read, recorded, and read again."""

import json
import stat
from pathlib import Path

import pytest
import yaml

import runner
from runner.cli.commands.status import describe
from runner.cli.report.runs import report
from runner.config.load import load_config, load_run_config, write_config
from runner.config.targets import build
from runner.config.writing import dump
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.setup.check import check_code
from runner.tools.export import export
from tests.support import secrets, toys
from tests.support.commands import lockstep
from tests.support.configs import CLEAN, load

RUN = Path("runs/job")
PASSWORD = "data.train.password=made-up-password"


@pytest.fixture
def job(monkeypatch):
    """A config file whose data needs a variable, and a password that it does not hold."""
    monkeypatch.setenv("HUB_TOKEN", "made-up-token")
    monkeypatch.setenv("BATCH", "8")
    data = {"train": {"_target_": "tests.support.secrets.guarded", "token": "${HUB_TOKEN}"}, "batch_size": "${BATCH}"}
    config = toys.noisy(data=data, train={"steps": 2, "device": "cpu"}, schedule={"name": "constant"})
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return "job.yaml"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("${VALUE}", "a$b"),
        ("$VALUE/x", "a$b/x"),
        ("Bearer ${oc.env:VALUE}", "Bearer a$b"),
        ("${oc.env:NOT_SET_ANYWHERE,other}", "other"),
        ('"a: ${VALUE} #\\n"', "a: a$b #\n"),
        ("'${VALUE}'", "${VALUE}"),
        ("\\${a.b} ${VALUE}", "${a.b} a$b"),
        ("${x^2}$", "${x^2}$"),
    ],
)
def test_a_variable_is_read_again_from_every_record(typed, value, monkeypatch):
    monkeypatch.setenv("VALUE", "a$b")
    config = load(f"{CLEAN}callbacks:\n- text: {typed}\n").replacing({"seed": 1})
    assert config.callbacks == [{"text": value}]
    assert "a$b" not in dump(config.recorded()) + repr(config)
    monkeypatch.setenv("VALUE", "new")
    for again in (load(dump(config.recorded())), load_config(json.loads(json.dumps(config.recorded())))):
        assert again.callbacks == [{"text": value.replace("a$b", "new")}]


@pytest.mark.parametrize(
    "typed", ["${data.train.kind}", "a-${task.nothing}", "${now:%H}", "???", "x${NOT_SET_ANYWHERE}"]
)
def test_what_cannot_be_filled_in_is_refused_by_line_unless_it_is_overridden(typed):
    content = f"{CLEAN}callbacks:\n- kind: {typed}\n"
    with pytest.raises(InputError, match=r"^my.yaml:12: callbacks.0.kind [^\n]*$"):
        load(content)
    with pytest.raises(InputError, match=r"callbacks\.0\.kind"):
        load_config(toys.noisy(callbacks=[{"kind": typed}]))
    assert load(content, "callbacks.0.kind=relu").callbacks == [{"kind": "relu"}]


def test_such_a_rate_is_reported_with_the_other_mistakes():
    with pytest.raises(InputError, match=r"(?s)optimizer\.lr links to vars\.lr.*unknown key sed"):
        load(CLEAN, "sed=1", "optimizer.lr=${vars.lr}", check=check_code)


@pytest.mark.parametrize(
    "word",
    ["seed=${VALUE}", "train.precision=${VALUE}", "seed={token: made-up}", "task={token:made-up}", "token:made-up"],
)
def test_a_refusal_shows_no_secret_and_no_variables_value(word, monkeypatch):
    monkeypatch.setenv("VALUE", "made-up")
    with pytest.raises(InputError) as caught:
        load(CLEAN, word)
    assert "made-up" not in str(caught.value)


def test_a_run_records_no_secret_and_goes_on_with_new_ones(job, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_COMMAND", f"lockstep run {job} {PASSWORD}")
    runner.fit(job, overrides=[PASSWORD, "checkpoint.mirror=mirror", "log.tensorboard=true"])
    assert secrets.leaks(RUN, Path("mirror")) == []
    assert "token: ${HUB_TOKEN}" in (RUN / "config.yaml").read_text()

    monkeypatch.setenv("HUB_TOKEN", "made-up-token-2")
    with pytest.raises(InputError, match=r"config.yaml:\d+: data.train.password has a secret.*Give it again"):
        runner.fit(RUN / "config.yaml")
    assert runner.fit(RUN / "config.yaml", overrides=[f"{PASSWORD}-2", "train.steps=3"]).step == 3

    monkeypatch.delenv("HUB_TOKEN")
    monkeypatch.delenv("BATCH")
    assert isinstance(runner.load_task(RUN), runner.tasks.Supervised)
    assert (export(RUN, "last", None) / "model.safetensors").exists()
    with pytest.raises(InputError, match=r"uses \$HUB_TOKEN, which is not set"):
        build(load_run_config(RUN / "config.yaml").data.train)


def test_a_task_is_built_without_an_optional_secret(capsys):
    write_config(load(CLEAN, "task={_target_: builtins.dict, token: made-up, size: 1}"), Path("config.yaml"))
    assert build(load_run_config(Path("config.yaml")).task) == {"size": 1}
    assert "task.token has a secret" in capsys.readouterr().err


def test_a_report_does_not_pass_on_what_an_earlier_release_recorded(job):
    runner.fit(job, overrides=[PASSWORD])
    runner.fit(job, overrides=[f"{PASSWORD}-2", "name=other", "seed=1"])
    folders = [RunFolder(RUN), RunFolder(Path("runs/other"))]
    folders[0].config.write_text(dump(load_config(job, [PASSWORD]).plain()))
    page = report(folders, describe(folders))
    assert "seed" in page and "made-up" not in page


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0), (0o644, stat.S_IROTH)])
def test_records_are_as_private_as_the_file_that_a_config_extends(open_folder, job, mode, expected):
    Path(job).chmod(mode)
    Path("top.yaml").write_text(f"extends: {job}\nname: job\nlog: {{tensorboard: true}}\n")
    runner.fit("top.yaml", overrides=[PASSWORD])
    for name in ("config.yaml", "history.jsonl", "tensorboard"):
        assert (RUN / name).stat().st_mode & stat.S_IROTH == expected, name


def test_a_sweep_hands_its_processes_the_secrets_and_the_sources(open_folder, job):
    lockstep("run", job, PASSWORD, "--sweep", "seed=1")
    assert secrets.leaks(RUN) == []
    assert (RUN / "seed=1/config.yaml").stat().st_mode & stat.S_IROTH
