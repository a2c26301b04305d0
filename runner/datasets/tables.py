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
    """Whether a file is named as a CSV or TSV file is."""
    return lines.suffix_of(path) in (".csv", ".tsv")


def columns_of(path: Path) -> list[str]:
    """The names in a table's header."""
    with path.open("rb") as file:
        return _Table(file).names


def read_table(file: BinaryIO) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line, and its cells by the names of their columns."""
    table = _Table(file)
    quoting, misfit = _quoting(Path(file.name), table)
    advice = ""
    if misfit:
        advice = f" Or, if the file's quotes are part of its text, give line {misfit} as many cells as the header."
    for row in table.rows(quoting, advice):
        if not table.fits(row):
            raise InputError(
                f"{table.place}: this row has {len(row)} cells, and the header has {table.width}. "
                f"Remove any title above the header, and put quotes around a cell that holds {table.delimiter!r}."
            )
        if table.width > 1 and [cell.lstrip("\ufeff").strip() for cell in row] == table.names:
            raise InputError(f"{table.place}: this row repeats the header. Remove it.")
        yield table.number, {name: cell for name, cell in zip(table.names, row, strict=False) if name}


class _Table:
    """An open table, of which the header has been read."""

    def __init__(self, file: BinaryIO) -> None:
        csv.field_size_limit(max(lines.MOST_BYTES, csv.field_size_limit()))
        self._file = file
        self.number = 1  # the line on which the current row begins
        self._lines_read = 0
        self._row_size = 0
        self._lines = self._read_lines()
        first = next((line for line in self._lines if line.strip(",;\t\r\n ")), "")
        if first.lower().startswith("sep=") and len(first.rstrip("\r\n")) == 5:  # as Excel writes and reads it
            self.delimiter = first[4]
            first = next(self._lines, "")
        elif lines.suffix_of(Path(file.name)) == ".tsv":
            self.delimiter = "\t"
        else:  # a spreadsheet's "comma" follows its country
            self.delimiter = max(",;\t", key=lambda choice: len(next(csv.reader([first], delimiter=choice), ())))
        self.number = max(1, self._lines_read)
        self.has_quoted_header = first.startswith('"')
        later_names = first.split(self.delimiter)[1:]
        # As in "text, label": where the header has a space after each separator, so have the rows.
        self._skips_spaces = bool(later_names) and all(name.startswith(" ") for name in later_names)
        header = self._reader(itertools.chain([first], self._lines), quoting=True)
        try:
            self.names = [name.strip() for name in next(header, [])]
        except csv.Error as error:
            raise self._bad_quote(error) from None
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise InputError(f"{self.place}: two columns are called {twice[0]}. Rename one.")
        self.width = max((count for count, name in enumerate(self.names, 1) if name), default=0)

    @property
    def place(self) -> str:
        return f"{self._file.name}:{self.number}"

    def fits(self, row: list[str]) -> bool:
        return len(row) >= self.width and not any(cell.strip() for cell in row[self.width :])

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
            for line in io.StringIO(text, newline=None):
                self._lines_read += 1
                yield line

    def _bad_quote(self, error: csv.Error, advice: str = "") -> InputError:
        return InputError(
            f"{self.place}: a quote in this row is not closed as it must be ({error}). "
            f"Put quotes around the whole cell, and double those within it.{advice}"
        )


def _quoting(path: Path, header: _Table) -> tuple[bool, int | None]:
    """Return whether quotes enclose the table's cells and, if one line alone says so, that line.

    Spreadsheets and pandas quote a TSV as they do a CSV, and most other programs never quote it. So its quotes are
    text if each line is a whole row, and some cell has a quote that does not enclose it.
    """
    if header.delimiter != "\t" or header.has_quoted_header:
        return True, None
    has_loose_quote = False
    with path.open("rb") as file:
        table = _Table(file)
        for row in table.rows(quoting=False):
            if not table.fits(row):
                return True, table.number
            if table.width == 1 and row[0].startswith('"') and row[0].count('"') % 2:
                raise InputError(
                    f"{table.place}: this quote may be text, or begin a cell of several lines. Put quotes around the "
                    "header, to say that they enclose cells, and double any that are text within such a cell."
                )
            if any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in row):
                has_loose_quote = True
    return not has_loose_quote, None
