"""Reading CSV and TSV files, a row at a time."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from runner.datasets import lines
from runner.runtime.errors import InputError

_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


def is_table(path: Path) -> bool:
    """Return whether a file is named as a CSV or TSV file is."""
    return lines.suffix_of(path) in (".csv", ".tsv")


def columns_of(path: Path) -> list[str]:
    """Return the names in a table's header."""
    with path.open("rb") as file:
        return _Table(file).names


def read_table(file: BinaryIO) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line, and its cells by the names of their columns."""
    table = _Table(file)
    quoting, misfit_line = _detect_quoting(Path(file.name), table)
    advice = ""
    if misfit_line:
        advice = f" Or, if the file's quotes are part of its text, give line {misfit_line} as many cells as the header."
    for row in table.rows(quoting, advice):
        if not table.fits(row):
            raise InputError(
                f"{table.place}: this row has {len(row)} cells, and the header has {table.width}. "
                f"Remove any title above the header, and put quotes around a cell that holds {table.delimiter!r}."
            )
        if table.repeats_header(row):
            raise InputError(f"{table.place}: this row repeats the header. Remove it.")
        yield table.number, {name: cell for name, cell in zip(table.names, row, strict=False) if name}


class _Table:
    """An open table, of which the header has been read.

    Attributes:
        delimiter: The character between two cells.
        names: The header's cells. Those of columns without a name are empty.
        width: The number of columns up to the last that has a name.
        has_quoted_header: Whether the header begins with a quote.
        number: The line on which the current row begins.
    """

    def __init__(self, file: BinaryIO) -> None:
        csv.field_size_limit(max(lines.MOST_BYTES, csv.field_size_limit()))
        self._file = file
        self.number = 1
        self._lines_read = 0
        self._row_size = 0
        self._lines = self._read_lines()

        self.delimiter, header = self._find_header()
        self.number = max(1, self._lines_read)
        self.has_quoted_header = header.startswith('"')
        # As in "text, label": where the header has a space after each separator, so have the rows.
        later_names = header.split(self.delimiter)[1:]
        self._skips_spaces = bool(later_names) and all(name.startswith(" ") for name in later_names)
        self.names = self._parse_header(header)
        self.width = max((count for count, name in enumerate(self.names, 1) if name), default=0)

    def _find_header(self) -> tuple[str, str]:
        """Read up to the header's first line, and return the table's delimiter and that line."""
        first = next((line for line in self._lines if line.strip(",;\t\r\n ")), "")
        if first.lower().startswith("sep=") and len(first.rstrip("\r\n")) == 5:  # as Excel writes and reads it
            return first[4], next(self._lines, "")
        if lines.suffix_of(Path(self._file.name)) == ".tsv":
            return "\t", first

        def count_cells(delimiter: str) -> int:
            return len(next(csv.reader([first], delimiter=delimiter), ()))

        return max(",;\t", key=count_cells), first  # a spreadsheet's "comma" follows its country

    def _parse_header(self, first_line: str) -> list[str]:
        reader = self._reader(itertools.chain([first_line], self._lines), quoting=True)
        try:
            names = [name.strip() for name in next(reader, [])]
        except csv.Error as error:
            raise self._bad_quote(error) from None
        for name, count in Counter(names).items():
            if name and count > 1:
                raise InputError(f"{self.place}: two columns are called {name}. Rename one.")
        return names

    @property
    def place(self) -> str:
        """The file and the line of the current row, for a message."""
        return f"{self._file.name}:{self.number}"

    def fits(self, row: list[str]) -> bool:
        """Return whether a row has a cell for each named column, and only blank ones after those."""
        return len(row) >= self.width and not any(cell.strip() for cell in row[self.width :])

    def repeats_header(self, row: list[str]) -> bool:
        """Return whether a row is the header of a second file that was joined on, with that file's byte-order mark."""
        return self.width > 1 and [cell.lstrip("\ufeff").strip() for cell in row] == self.names

    def rows(self, quoting: bool, advice: str = "") -> Iterator[list[str]]:
        """Yield the rows that are not blank. Without `quoting`, a quote is a character like any other."""
        self._begin_row()
        try:
            for row in self._reader(self._lines, quoting):
                if any(cell.strip() for cell in row):
                    yield row
                self._begin_row()
        except csv.Error as error:
            raise self._bad_quote(error, advice) from None

    def _reader(self, texts: Iterator[str], quoting: bool) -> Iterator[list[str]]:
        return csv.reader(
            texts,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            skipinitialspace=self._skips_spaces,
            strict=True,
        )

    def _begin_row(self) -> None:
        self.number = self._lines_read + 1
        self._row_size = 0

    def _read_lines(self) -> Iterator[str]:
        for _, size, text in lines.read_lines(self._file):
            self._row_size += size
            if self._row_size > lines.MOST_BYTES:
                lines.check_size(self._row_size, self.place, "row, or a quote that it leaves open,")
            for line in io.StringIO(text, newline=None):  # a carriage return alone ends a line too
                self._lines_read += 1
                yield line

    def _bad_quote(self, error: csv.Error, advice: str = "") -> InputError:
        return InputError(
            f"{self.place}: a quote in this row is not closed as it must be ({error}). "
            f"Put quotes around the whole cell, and double those within it.{advice}"
        )


def _detect_quoting(path: Path, opened: _Table) -> tuple[bool, int | None]:
    """Return whether quotes enclose a table's cells and, if that is only because one line does not fit, that line.

    Spreadsheets and pandas quote a TSV as they do a CSV, and most other programs never quote it. So its quotes are
    text if each line is a whole row, and some cell has a quote that does not enclose it.
    """
    if opened.delimiter != "\t" or opened.has_quoted_header:
        return True, None
    has_loose_quote = False
    with path.open("rb") as file:
        table = _Table(file)
        for row in table.rows(quoting=False):
            if not table.fits(row):
                return True, table.number
            leaves_quote_open = row[0].startswith('"') and row[0].count('"') % 2 == 1
            if table.width == 1 and leaves_quote_open:
                raise InputError(
                    f"{table.place}: this quote may be text, or begin a cell of several lines. Put quotes around the "
                    "header, to say that they enclose cells, and double any that are text within such a cell."
                )
            if any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in row):
                has_loose_quote = True
    return not has_loose_quote, None
