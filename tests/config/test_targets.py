"""Finding and calling what a config names."""

from pathlib import Path

import pytest

from runner.config.document import dump
from runner.config.targets import build
from runner.trainer.setup.check import check_code
from tests.support.configs import CLEAN, load


def takes(language: str, augment, bias=True, width: int = 0):
    return language, augment, bias, width


def test_a_targets_signature_decides_what_no_and_1e4_mean():
    config = load(CLEAN, f"task={{_target_: {__name__}.takes, language: no, augment: off, bias: no, width: 1e4}}")
    for each in (config, load(dump(config.plain()))):
        assert repr(build(each.task)) == repr(("no", False, False, 10000))
    assert build(config.task | {"language": "7", "width": "7"})[::3] == ("7", 7)


def test_an_error_in_the_users_module_is_not_taken_for_a_config_error():
    Path("broken_module.py").write_text("import a_package_that_is_missing\n")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        load(CLEAN, "task._target_=broken_module.Net", check=check_code)
