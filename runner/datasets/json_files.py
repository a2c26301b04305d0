"""Reading JSON Lines and JSON arrays, a record at a time and within the same limits."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from runner.datasets import lines
from runner.runtime.errors import InputError

MOST_DEPTH = 100  # of a record's lists and objects. Pickling and collating recurse, and Python allows 1,000 calls
LINES_SUFFIXES = (".jsonl", ".ndjson")
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_READ_AHEAD = 2**16  # characters
_MARGIN = 16  # characters. This near the end of what has been read, a number or a word may be cut short


def too_deep(place: str) -> InputError:
    """Return the error for a record that is past the limit of nesting."""
    return InputError(f"{place}: this record is nested more than {MOST_DEPTH} deep. Flatten it, or remove it.")


def is_too_deep(value: Any) -> bool:
    """Return whether a value's lists and objects are past the limit of nesting."""
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def is_array(path: Path) -> bool:
    """Return whether a file is one JSON array. JSON Lines begin with a bracket too if each record is a list."""
    head = lines.head(path, lines.PIECE_BYTES)
    if not head.startswith(b"["):
        return False
    first_line, _, rest = head.partition(b"\n")
    is_named_lines = lines.suffix_of(path) in LINES_SUFFIXES
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        # The array goes on in the next line, or else this is a bad line of JSON Lines.
        return not is_named_lines or first_line.strip() == b"["
    # An array on one line is also JSON Lines with one record, so the suffix decides.
    return not rest.strip() and not is_named_lines


def is_indented_object(path: Path) -> bool:
    """Return whether a file is named as JSON, and begins as an object does that spans several lines."""
    return lines.suffix_of(path) == ".json" and lines.head(path, 64).partition(b"\n")[0].strip() == b"{"


def read_object(file: BinaryIO) -> Any:
    """Return the one record of a file."""
    reader = _ArrayReader(file)
    value = reader.read_value()
    if reader.peek():
        raise InputError(f"{file.name}:1: this object spans several lines. Give one record a line, or an array.")
    return value


def read_json_lines(file: BinaryIO) -> Iterator[tuple[int, Any, tuple[int, int]]]:
    """Yield each record's line, its value, and its offset and size in bytes."""
    offset = 0
    for number, size, line in lines.read_lines(file):
        if line and not line.isspace():
            try:
                value = json.loads(line)
            except RecursionError:
                raise too_deep(f"{file.name}:{number}") from None
            except ValueError as error:
                raise InputError(f"{file.name}:{number}: {_fault_of_line(line, error)}") from None
            if _has_many_brackets(line, 0, len(line)) and is_too_deep(value):
                raise too_deep(f"{file.name}:{number}")
            yield number, value, (offset, size)
        offset += size


def _fault_of_line(line: str, error: ValueError) -> str:
    """Return why a line is not JSON, and what to do about it."""
    if line.strip() == "{":
        return "this object spans several lines. Give one record a line, or an array."
    if "\r" in line.strip():
        return "this is not JSON (its lines end in a carriage return alone). Save the file with LF or CRLF."
    return f"this is not JSON ({error}). Correct or remove the line."


def _has_many_brackets(text: str, start: int, end: int) -> bool:
    """Return whether a record could be too deep. Counting is much faster than `is_too_deep`."""
    return text.count("[", start, end) + text.count("{", start, end) > MOST_DEPTH


def read_array(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Yield each record's position in the array, from 1, and its value."""
    array = _ArrayReader(file)
    array.take("[")
    while array.peek() != "]":
        if array.number > 1:
            array.take(",")
        yield array.number, array.read_value()
        array.number += 1
    array.take("]")
    if array.peek():
        raise array.fault("there is more after its end")


class _ArrayReader:
    """Reads a JSON array through a window on its text, which grows to hold one record.

    A streaming parser would do without the window, but it takes quadratic time or memory for a record past the limits.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._name = file.name
        self._pieces = lines.read_text(file)
        self._text = ""
        self._position = 0
        self.number = 1  # of the record that comes next

    def peek(self) -> str:
        """Move to the next character that is no space, and return it. It is empty at the file's end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._position)
            if found:
                self._position = found.start()
                return found.group()
            self._position = len(self._text)
            if not self._read_more():
                return ""

    def take(self, character: str) -> None:
        """Move past the next character that is no space, which must be this one."""
        if self.peek() != character:
            raise self.fault(f"Expecting {character!r}")
        self._position += 1

    def read_value(self) -> Any:
        """Return the next record, and move past it."""
        self.peek()
        value, end = self._decode()
        lines.check_size(end - self._position, self._place())
        if _has_many_brackets(self._text, self._position, end) and is_too_deep(value):
            raise too_deep(self._place())
        self._position = end
        return value

    def fault(self, cause: str) -> InputError:
        """Return the error for a fault at the current record."""
        return InputError(f"{self._place()}: this is not an array of JSON ({cause}). Correct the file there.")

    def _place(self) -> str:
        return f"{self._name}, record {self.number}"

    def _decode(self) -> tuple[Any, int]:
        """Return the next value and where in the window it ends, after reading as much more as it needs."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise too_deep(self._place()) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    raise self.fault(error.msg.removesuffix(" at")) from None
            except ValueError as error:  # an integer of thousands of digits
                raise self.fault(str(error)) from None
            else:
                if end + _MARGIN <= len(self._text) or not self._read_more():
                    return value, end

    def _read_more(self) -> bool:
        """Double the window, so that a long record is parsed only a few times. Return False at the file's end."""
        held = len(self._text) - self._position
        lines.check_size(held - _MARGIN, self._place())
        wanted = max(_READ_AHEAD, min(held, lines.MOST_BYTES - held))
        pieces = []
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if not pieces:
            return False
        self._text = "".join([self._text[self._position :], *pieces])
        self._position = 0
        return True
