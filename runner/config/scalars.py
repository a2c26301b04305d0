"""Scalars are read as people mean them, which is not as YAML 1.1 has it.

There `1e-3` is text, `no` is false, `12:00:00` is 43200, and `010` is 8.
"""

import re
from typing import Any

UNTAGGED = "!untagged"
TEXT_TAG = "tag:yaml.org,2002:str"
INTEGER = re.compile(r"[-+]?[0-9]{1,100}(_[0-9]{1,100}){0,20}")
DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.([0-9]+(_[0-9]+)*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
TRUTH = {"yes": True, "on": True, "no": False, "off": False}
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_CONSTANTS_REAL = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}


class Word(str):
    """An unquoted yes, no, on or off: a truth value or text, whichever its key calls for."""

    __slots__ = ()


def unquoted(text: str) -> Any:
    """What `text` means when it stands without quotes."""
    lower = text.lower()
    if lower in _CONSTANTS:
        return _CONSTANTS[lower]
    if lower in TRUTH:
        return Word(text)
    if INTEGER.fullmatch(text):
        return int(text)
    if _REAL.fullmatch(text) or lower in _CONSTANTS_REAL:
        return float(_CONSTANTS_REAL.get(lower, text))
    return text
