"""From a label as a file has it to the number that a model is trained on."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from runner.runtime.errors import InputError, suggest
from runner.tasks.task import IGNORED

_TRUTH_VALUES = {"true": 1, "false": 0}


def label_of(value: Any, classes: Sequence[Any], outputs: int | None) -> Any:
    """Return the index of a label's class or, for a regression, its number.

    Args:
        value: The label. Spaces around it do not count, and 1, 1.0 and true are the same.
        classes: The classes' names in order, if they have any.
        outputs: The number of the model's classes if that is known, and 1 for a regression.
    """
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or (isinstance(value, str) and not value.strip()):
        raise InputError("the label is empty. Give it a value, or remove the record.")
    if not isinstance(value, str | int | float):  # several labels at once
        return value
    number = _number_of(value, tuple(classes))
    if outputs == 1:
        return float(number)
    count = outputs or len(classes)
    if not count:
        return number
    is_class = number == IGNORED or (number == int(number) and 0 <= number < count)
    if not is_class:
        raise InputError(
            f"the label {value!r} is no class: they are numbered from 0 to {count - 1}. Correct it, list the labels in "
            "the collator's classes, or set task.num_labels, which is 1 for a regression."
        )
    return int(number)


def _number_of(value: str | float, classes: tuple[Any, ...]) -> float:
    """Return the index of the class that a label names, or else the number that it spells."""
    if value in classes:
        return classes.index(value)
    meaning = _meaning(value)
    meanings = _meanings(classes)
    if meaning in meanings:
        return meanings.index(meaning)

    # Where numbers name the classes, another number is a mistake, and no index.
    classes_have_numbers = not all(isinstance(name, str) for name in meanings)
    if classes and meaning != IGNORED and (classes_have_numbers or isinstance(meaning, str)):
        advice = suggest(str(value), map(str, classes))
        raise InputError(f"the label {value!r} is not one of the collator's classes. {advice}")
    if isinstance(meaning, str):
        raise InputError(
            f"the label {value!r} is not a number. Correct it, or list the names in the collator's classes."
        )
    if isinstance(value, bool):  # a task of the user's own may count on a mask
        return value
    return meaning


@functools.lru_cache(maxsize=8)
def _meanings(classes: tuple[Any, ...]) -> list[str | float]:
    return [_meaning(name) for name in classes]


def _meaning(value: Any) -> str | float:
    """Return the finite number that a value spells, or else its text. A table has only text."""
    text = str(value).strip()
    if text.lower() in _TRUTH_VALUES:
        return _TRUTH_VALUES[text.lower()]
    if "_" in text:  # Python alone reads 1_2 as a number
        return text
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    return text
