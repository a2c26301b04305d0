"""Checking the code that a config names, in a command that has not needed torch so far."""

from collections.abc import Sequence

from runner import garbage
from runner.config.document import Problems
from runner.config.load import load_config
from runner.config.schema import Config


def check_code(config: Config) -> Problems:
    with garbage.importing():
        from runner.assembly import check

        return check.check_code(config)


def checked(source: str, overrides: Sequence[str]) -> Config:
    return load_config(source, overrides, check_code)
