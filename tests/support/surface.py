"""What users can write against: names and their arguments, config keys, commands and flags.

At a release, `python -m tests.support.surface` prints it for tests/fixtures/released.
"""

import dataclasses
import enum
import inspect
import json

import typer

import runner
from runner.cli.main import app
from runner.recipes import gpt

MADE_BY_LOCKSTEP = ("Run", "Step")  # so their constructors are not public
_RECIPES = ("GPT", "LanguageModel", "corpus")  # which the bundled configs name


def public_objects():
    """Each public class and function, and each member that Lockstep's own code gives those classes."""
    for module in (runner, runner.tasks, runner.datasets, runner.hf):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            owners = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("runner.")]
            for member in sorted({member for owner in owners for member in vars(owner)}):
                if not member.startswith(("_", "model_")) and hasattr(value, member):
                    yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def arguments_of(name, value):
    is_ours = inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, enum.Enum))
    if not is_ours or name.removeprefix("runner.") in (*MADE_BY_LOCKSTEP, "Config"):
        return []
    function = value.__init__ if inspect.isclass(value) else value
    if not getattr(function, "__module__", "").startswith("runner.") and not dataclasses.is_dataclass(value):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def config_keys():
    schema = runner.Config.model_json_schema()
    for section, definition in {"Config": schema, **schema["$defs"]}.items():
        for key, field in definition["properties"].items():
            choices = [choice for each in (field, *field.get("anyOf", ())) for choice in each.get("enum", ())]
            yield f"{section}.{key}", {"default": field.get("default"), "choices": choices}


def surface():
    objects = [*public_objects(), *((f"{gpt.__name__}.{name}", getattr(gpt, name)) for name in _RECIPES)]
    return {
        "names": {name: arguments_of(name, value) for name, value in objects},
        "keys": dict(config_keys()),
        "commands": {
            name: [[flag for flag in each.opts if flag[0] == "-"] or "argument" for each in command.params]
            for name, command in typer.main.get_command(app).commands.items()
        },
    }


if __name__ == "__main__":
    parts = [
        f'"{part}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in rows.items()) + "\n}"
        for part, rows in surface().items()
    ]
    print("{" + ",\n".join(parts) + "}")
