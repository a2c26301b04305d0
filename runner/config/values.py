"""Kinds of value that several keys share, each accepting the ways in which people type it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from runner.config.document import TRUTH, Thousands, unquoted

_JOINERS = dict.fromkeys([0x200C, 0x200D])  # not printable, yet part of Persian words and of emoji


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _flag_or_word(value: Any) -> Any:
    return TRUTH.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _count(value: Any) -> Any:
    number = unquoted(value.strip()) if isinstance(value, str) else value
    if isinstance(number, Thousands):
        raise ValueError(number.advice)
    return _not_a_flag(value)


def _limit(value: Any) -> int | float:
    value = _count(unquoted(value) if isinstance(value, str) else value)
    if isinstance(value, float) and 0 < value <= 1:
        return value
    if isinstance(value, int | float) and value >= 1 and value % 1 == 0:
        return int(value)
    raise ValueError("give a count from 1 up, or a fraction above 0 and up to 1.0")


def _one_line(text: str) -> str:
    if not text or not text.translate(_JOINERS).isprintable():
        raise ValueError("give one line of text, with no tab or invisible character")
    return text


def slurm_seconds(text: str) -> int:
    """A time limit in one of SLURM's forms, in seconds."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        raise ValueError("give minutes, hours:minutes:seconds or days-hours:minutes:seconds")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _slurm_time(text: str) -> str:
    slurm_seconds(text)
    return text


def _nodes(value: int | str) -> int | str:
    low, dash, high = str(value).partition("-")
    if not (low.isdecimal() and int(low) >= 1 and (not dash or (high.isdecimal() and int(high) >= int(low)))):
        raise ValueError("give a count such as 4, or a range such as 2-8")
    return value if dash else int(low)


def step_range(value: int | str) -> range:
    """The steps that `120` or `300-310` stands for."""
    first, dash, last = (part.strip() for part in str(value).partition("-"))
    if not (first.isdecimal() and int(first) >= 1 and (not dash or (last.isdecimal() and int(last) >= int(first)))):
        raise ValueError("give a step from 1 up, such as 120, or a range such as 300-310")
    return range(int(first), int(last or first) + 1)


def steps_up_to(values: list[int | str], last: int) -> list[str]:
    """Those of these steps and ranges that are not after `last`, in one spelling."""
    spans: list[list[int]] = []
    for steps in sorted(map(step_range, values), key=lambda steps: steps.start):
        if spans and steps.start <= spans[-1][1] + 1:
            spans[-1][1] = max(spans[-1][1], min(steps[-1], last))
        elif steps.start <= last:
            spans.append([steps.start, min(steps[-1], last)])
    return [str(first) if first == end else f"{first}-{end}" for first, end in spans]


def _steps(value: Any) -> int | str:
    steps = step_range(value)
    return steps.start if steps.start == steps[-1] else f"{steps.start}-{steps[-1]}"


def without_null_target(node: dict[str, Any]) -> dict[str, Any]:
    """`_target_: null` has done its work once the layers are merged: it put aside the target of an earlier one."""
    return {key: value for key, value in node.items() if key != "_target_" or value is not None}


def spelled_as(names: str) -> AfterValidator:
    """Give a name its usual letter case, if it is one of these."""
    usual = {name.lower(): name for name in names.split()}
    return AfterValidator(lambda name: usual.get(name.lower(), name))


any_case = BeforeValidator(_lower)
flag_or_word = BeforeValidator(_flag_or_word)
Whole = Annotated[int, Field(ge=0), BeforeValidator(_count)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Limit = Annotated[int | float, PlainValidator(_limit), WithJsonSchema({"type": "number", "exclusiveMinimum": 0})]
Line = Annotated[str, AfterValidator(_one_line)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Lines = Annotated[list[Line], BeforeValidator(_listed)]
Nodes = Annotated[int | str, AfterValidator(_nodes)]
SlurmTime = Annotated[str, AfterValidator(_slurm_time), WithJsonSchema({"type": ["string", "integer"]})]
Steps = Annotated[
    list[Annotated[int | str, PlainValidator(_steps), WithJsonSchema({"type": ["integer", "string"]})]],
    BeforeValidator(lambda value: [value] if isinstance(value, int | str) else value),
]


def as_list(given: str | Iterable[Any]) -> list[Any]:
    """An argument that takes one name or several."""
    return [given] if isinstance(given, str) else list(given)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a parameter's whole name, or some of its dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
