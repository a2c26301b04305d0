"""Checking the code that a config names, in a command that has not needed torch so far."""

from collections.abc import Sequence

from runner import garbage
from runner.config.document import Problems
from runner.config.load import load_config
from runner.config.schema import Config


def import_and_check(config: Config) -> Problems:
    with garbage.importing():
        from runner.assembly.check import check_code

    return check_code(config)


def checked(source: str, overrides: Sequence[str]) -> Config:
    """A mistake in the file's syntax is reported before torch is imported."""
    return load_config(source, overrides, import_and_check)
