"""What a config can be given as."""

from pathlib import Path

import pytest

from runner.config.load import load_config
from runner.config.schema import Config
from runner.setup.check import load_checked


@pytest.mark.parametrize("name", ["gpt", "gpt-zero2", "gpt-124m"])
def test_the_bundled_configs_are_sound(name):
    assert load_checked(name).name == name


def test_a_config_object_is_taken_too():
    assert load_config(Config(train={"steps": 3}, run_dir="x")).run_dir == str(Path("x").absolute())
