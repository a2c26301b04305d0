"""The public surface: all of it is described, and what a release had is still there."""

import inspect
import json
import re

import pytest

from tests.support.commands import ROOT
from tests.support.surface import arguments_of, public_objects, surface

RELEASES = sorted((ROOT / "tests/fixtures/released").glob("surface-*.json"))
REMOVED = ("runner.datasets.JsonLines",)  # on purpose, with their members

CHANGED_DEFAULTS = {"EvalSection.mode": "auto", "GuardSection.hang_seconds": "auto"}  # each is in CHANGELOG.md


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_calls_that_a_release_took_are_still_taken(released):
    now = surface()["names"]
    assert len(released["names"]) > 90
    for name, arguments in released["names"].items():
        if any(f"{name}.".startswith(f"{removed}.") for removed in REMOVED):
            continue
        assert name in now
        by_position = [each for each in arguments if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(by_position)] == by_position, name
        assert all(each in now[name] for each in arguments), name
        added = [each for each in now[name] if each not in arguments]
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


@pytest.mark.parametrize("name", REMOVED)
def test_a_removed_name_is_gone_and_the_changelog_says_so(name):
    assert name not in surface()["names"]
    assert f"`{name}`" in (ROOT / "CHANGELOG.md").read_text()


def test_config_keys_keep_their_defaults_and_choices(released):
    now = surface()["keys"]
    for key, field in released["keys"].items():
        assert now[key]["default"] == CHANGED_DEFAULTS.get(key, field["default"]), key
        assert set(now[key]["choices"]) >= set(field["choices"]), key


def test_commands_keep_their_flags_and_arguments(released):
    now = surface()["commands"]
    for name, parameters in released["commands"].items():
        assert now[name].count("argument") == parameters.count("argument"), name
        assert set(flags(now[name])) >= set(flags(parameters)), name


def flags(parameters):
    return [flag for each in parameters if each != "argument" for flag in each]


def test_everything_public_has_a_docstring_that_names_its_arguments():
    for name, value in public_objects():
        if inspect.isclass(value) or inspect.isfunction(value) or isinstance(value, property):
            assert value.__doc__, name
            for argument, _, _ in arguments_of(name, value):
                assert re.search(rf"`{argument}\b|\b{argument}: |\({argument}\)", value.__doc__), (name, argument)
