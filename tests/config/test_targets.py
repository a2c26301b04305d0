"""Finding and calling what a config names."""

from pathlib import Path

import pytest

from runner.config.targets import build, build_arguments
from runner.config.writing import dump
from runner.runtime.errors import InputError
from runner.setup.check import check_code
from tests.support.configs import CLEAN, load


def takes(language: str, augment, bias=True, width: int = 0):
    return language, augment, bias, width


def test_a_targets_signature_decides_what_no_and_1e4_mean():
    config = load(CLEAN, f"task={{_target_: {__name__}.takes, language: no, augment: off, bias: no, width: 1e4}}")
    for each in (config, load(dump(config.plain()))):
        assert repr(build(each.task)) == repr(("no", False, False, 10000))
    assert build(config.task | {"language": "7", "width": "7"})[::3] == ("7", 7)


def flags(plain=False, typed: bool = False, either: bool | str = False, act: str | None = "relu", count: int = 0):
    return plain, typed, either, act, count


@pytest.mark.parametrize(
    ("typed", "meant"), [("None", None), ('"false"', False), ("'False'", False), ('"true"', True), ("${FLAG}", False)]
)
def test_a_flag_is_never_given_as_text(typed, meant, monkeypatch):
    monkeypatch.setenv("FLAG", "false")
    words = [f"task.{key}={typed}" for key in ("_args_.0", "typed", "either")]
    config = load(CLEAN, f"task._target_={__name__}.flags", *words, "task.act=None", check=check_code)
    for written in (config, load(dump(config.recorded()))):
        assert build(written.task) == (meant, meant, meant, None, 0)


@pytest.mark.parametrize(
    ("word", "message"),
    [("task.typed=nope", "task.typed, write true or false"), ("task.count=2.000", "task.count, write 2000 or 2")],
)
def test_an_argument_that_would_be_misread_is_refused(word, message):
    config = load(CLEAN, f"task._target_={__name__}.flags", word)
    with pytest.raises(InputError, match=rf"my.yaml:\d+: for {message}"):
        load(dump(config.recorded()), check=check_code)


def test_numbers_that_json_holds_as_text_are_numbers():
    def rates(limit: float, betas=(0.9, 0.99), scale: float = 1):
        return limit, betas, scale

    given = load(CLEAN, 'task={limit: Infinity, betas: ["0.8", "0.9"], scale: 2.000}').task
    arguments = build_arguments(rates, {key: given[key] for key in ("limit", "betas", "scale")})
    assert repr(rates(**arguments)) == "(inf, [0.8, 0.9], 2.0)"


def test_an_error_in_the_users_module_is_not_taken_for_a_config_error():
    Path("broken_module.py").write_text("import a_package_that_is_missing\n")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        load(CLEAN, "task._target_=broken_module.Net", check=check_code)
