"""Kinds of value that several keys share, each accepting the ways in which people type it."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

TRUTH = {"yes": True, "on": True, "no": False, "off": False}


class Word(str):
    """An unquoted yes, no, on or off: a truth value or text, whichever its key calls for."""

    __slots__ = ()


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _flag_or_word(value: Any) -> Any:
    return TRUTH.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _limit(value: Any) -> int | float:
    if isinstance(value, float) and 0 < value <= 1:
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 1 and value % 1 == 0:
        return int(value)
    raise ValueError("give a count from 1 up, or a fraction above 0 and up to 1.0")


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("give one line of text")
    return text


def slurm_seconds(text: str) -> int:
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        raise ValueError("give minutes, hours:minutes:seconds or days-hours:minutes:seconds")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _slurm_time(text: str) -> str:
    slurm_seconds(text)
    return text


def spelled_as(names: str) -> AfterValidator:
    """Give a name its usual letter case, if it is one of these."""
    usual = {name.lower(): name for name in names.split()}
    return AfterValidator(lambda name: usual.get(name.lower(), name))


any_case = BeforeValidator(_lower)
flag_or_word = BeforeValidator(_flag_or_word)
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Limit = Annotated[int | float, PlainValidator(_limit), WithJsonSchema({"type": "number", "exclusiveMinimum": 0})]
Line = Annotated[str, AfterValidator(_one_line)]
SlurmTime = Annotated[str, AfterValidator(_slurm_time), WithJsonSchema({"type": ["string", "integer"]})]
