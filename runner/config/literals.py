"""What an unquoted value in a config means.

Values are read as people mean them, and not by the rules of YAML 1.1. By those, `1e-3` is text, `no` is false,
`12:00:00` is 43200 and `010` is 8. Where the meaning depends on the key, the value gets a subclass of `str` or
`float`, and whoever knows the key's type decides.
"""

import re
from typing import Any

INTEGER = re.compile(r"[-+]?[0-9]{1,100}(_[0-9]{1,100}){0,20}")
DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.([0-9]+(_[0-9]+)*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.000")

FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NOT_FINITE = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}  # YAML's spelling, and Python's


class Word(str):
    """An unquoted yes, no, on, off or None. It is a flag, a null or a text, whichever its key calls for."""

    __slots__ = ()

    @property
    def meaning(self) -> bool | None:
        """The value of the word, where it is not taken as text."""
        return (FLAG_WORDS | _CONSTANTS).get(self.lower())


class Reference(str):
    """A text that has yet to be filled in, such as `${DATA}/train`."""

    __slots__ = ()


class Thousands(float):
    """A number such as 2.000, which is two to some people and two thousand to others. It is refused as a count."""

    __slots__ = ()

    @property
    def advice(self) -> str:
        """The part of a message that says what to write instead."""
        return f"write {self:.0f}000 or {self:.0f}, since {self:.3f} could mean either"


def unquoted(text: str) -> Any:
    """Return what `text` means when it stands without quotes. If it is only text, this very object is returned."""
    lower = text.lower()
    if lower in _CONSTANTS:
        return _CONSTANTS[lower]
    if lower in FLAG_WORDS or text == "None":
        return Word(text)
    if INTEGER.fullmatch(text):
        return int(text)
    if _THOUSANDS.fullmatch(text):
        return Thousands(text)
    if _REAL.fullmatch(text):
        return float(text)
    if lower in _NOT_FINITE:
        return float(_NOT_FINITE[lower])
    return text
