"""Types of value that several config keys share. Each accepts the ways in which people type it."""

import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from runner.config.literals import FLAG_WORDS, Thousands, unquoted

# Python counts these as not printable, yet they are part of Persian words and of emoji.
_WITHOUT_JOINERS = str.maketrans("", "", "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}")


def _text_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _steps_as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _flag_or_word(value: Any) -> Any:
    """Turn yes, no, on and off into a flag, and any other text into lower case."""
    if not isinstance(value, str):
        return value
    word = value.lower()
    return FLAG_WORDS.get(word, word)


def _refuse_flag(value: Any) -> Any:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _refuse_ambiguous_count(value: Any) -> Any:
    """Refuse a flag, and a number such as 2.000, also when that comes as text."""
    number = unquoted(value.strip()) if isinstance(value, str) else value
    if isinstance(number, Thousands):
        raise ValueError(number.advice)
    return _refuse_flag(value)


def _count_or_fraction(value: Any) -> int | float:
    if isinstance(value, str):
        value = unquoted(value)
    _refuse_ambiguous_count(value)
    if isinstance(value, float) and 0 < value <= 1:
        return value
    if isinstance(value, int | float) and value >= 1 and value % 1 == 0:
        return int(value)
    raise ValueError("give a count from 1 up, or a fraction above 0 and up to 1.0")


def _one_line(text: str) -> str:
    if not text or not text.translate(_WITHOUT_JOINERS).isprintable():
        raise ValueError("give one line of text, with no tab or invisible character")
    return text


def slurm_seconds(text: str) -> int:
    """Return the seconds in a time limit that has one of SLURM's forms."""
    match = re.fullmatch(r"(?:(?P<days>[0-9]+)-)?(?P<time>[0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        raise ValueError("give minutes, hours:minutes:seconds or days-hours:minutes:seconds")
    numbers = [int(number) for number in match["time"].split(":")]
    # After days, or in a time of three numbers, the first number is hours. Otherwise it is minutes.
    starts_with_hours = match["days"] is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)

    seconds = int(match["days"] or 0) * 24 * 3600
    for number, unit in zip(numbers, units, strict=False):
        seconds += number * unit
    return seconds


def _slurm_time(text: str) -> str:
    slurm_seconds(text)  # which raises for any other form
    return text


def _is_rising_from_one(first: str, last: str) -> bool:
    """Return whether two texts are the ends of a range of whole numbers from 1 up."""
    return first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)


def _node_count_or_range(value: int | str) -> int | str:
    fewest, dash, most = str(value).partition("-")
    if not dash:
        most = fewest
    if not _is_rising_from_one(fewest, most):
        raise ValueError("give a count such as 4, or a range such as 2-8")
    return value if dash else int(fewest)


def step_range(value: int | str) -> range:
    """Return the steps that `120` or `300-310` stands for."""
    first, dash, last = str(value).partition("-")
    first = first.strip()
    last = last.strip() if dash else first
    if not _is_rising_from_one(first, last):
        raise ValueError("give a step from 1 up, such as 120, or a range such as 300-310")
    return range(int(first), int(last) + 1)


def joined_steps(values: list[int | str], last: int = sys.maxsize) -> list[int | str]:
    """Return the steps and ranges in `values`, cut off after the step `last`.

    They are sorted and joined, so that the same steps give the same list however they were written.
    """
    ranges = [step_range(value) for value in values]
    joined: list[range] = []
    for steps in sorted(ranges, key=lambda steps: steps.start):
        if steps.start > last:
            break
        stop = min(steps.stop, last + 1)
        if joined and steps.start <= joined[-1].stop:
            previous = joined[-1]
            joined[-1] = range(previous.start, max(previous.stop, stop))
        else:
            joined.append(range(steps.start, stop))
    return [_spelled(steps) for steps in joined]


def _spelled(steps: range) -> int | str:
    """Return a range of steps as a config has it: `120` for one step, and `300-310` for several."""
    if steps[0] == steps[-1]:
        return steps[0]
    return f"{steps[0]}-{steps[-1]}"


def _step_or_range(value: Any) -> int | str:
    return _spelled(step_range(value))


def without_null_target(node: dict[str, Any]) -> dict[str, Any]:
    """Remove `_target_: null`. It only serves to put aside an earlier layer's target when the layers are merged."""
    return {key: value for key, value in node.items() if key != "_target_" or value is not None}


def spelled_as(names: str) -> AfterValidator:
    """Return a validator that gives a name its usual letter case, if it is one of these space-separated `names`."""
    by_lower_case = {name.lower(): name for name in names.split()}
    return AfterValidator(lambda name: by_lower_case.get(name.lower(), name))


any_case = BeforeValidator(_lower_case)
flag_or_word = BeforeValidator(_flag_or_word)

Whole = Annotated[int, Field(ge=0), BeforeValidator(_refuse_ambiguous_count)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_ambiguous_count)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_refuse_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_flag)]
Limit = Annotated[
    int | float, PlainValidator(_count_or_fraction), WithJsonSchema({"type": "number", "exclusiveMinimum": 0})
]

Line = Annotated[str, AfterValidator(_one_line)]
Texts = Annotated[list[str], BeforeValidator(_text_as_list)]
Lines = Annotated[list[Line], BeforeValidator(_text_as_list)]

Nodes = Annotated[int | str, AfterValidator(_node_count_or_range)]
SlurmTime = Annotated[str, AfterValidator(_slurm_time), WithJsonSchema({"type": ["string", "integer"]})]

_StepOrRange = Annotated[int | str, PlainValidator(_step_or_range), WithJsonSchema({"type": ["integer", "string"]})]
Steps = Annotated[list[_StepOrRange], BeforeValidator(_steps_as_list)]


def as_list(given: str | Iterable[Any]) -> list[Any]:
    """Return an argument that takes one name or several as a list."""
    return [given] if isinstance(given, str) else list(given)


def matches(name: str, pattern: str) -> bool:
    """Return whether a glob matches a parameter's whole name, or some consecutive parts of it between dots."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
