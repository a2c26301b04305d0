"""Writing rows as JSON Lines, CSV or Parquet, so that the writing can go on after a kill."""

import csv
import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError
from runner.runtime.own_files import sampled_digest
from runner.runtime.privacy import keep_as_private
from runner.runtime.run_folder import read_object, sync, write_atomically

Row = dict[str, Any]
_PARQUET_BYTES = 2**24  # of JSON, in one row group
# Where a formula could begin. A spreadsheet that separates by semicolons or tabs ignores the quotes of all cells but a
# row's first, so for it a cell also begins after each of those, and after a line break.
_BEFORE_FORMULA = re.compile(r'^(?= *[=+\-@\t\r])|(?<=[;\t\r\n])(?=[ "]*[=+\-@])')


def check_output(path: Path) -> None:
    """Raise unless rows can be written there, or a writer that was killed at its very end has done so."""
    if path.suffix.lower() not in (".jsonl", ".csv", ".parquet"):
        raise InputError(f"{path} does not end in .jsonl, .csv or .parquet. Give it one of those suffixes.")
    published = read_object(_work_folder(path) / "note.json").get("published")
    if os.path.lexists(path) and not (published and path.is_file() and sampled_digest(path) == published):
        raise _is_there(path)


def _is_there(path: Path) -> InputError:
    return InputError(f"{path} is there already. Delete it, or give another file.")


def _work_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.lockstep-partial")


class RowWriter:
    """The rows go to a hidden folder as JSON Lines, and `path` appears only when it is whole.

    Args:
        path: Its suffix gives the format.
        inputs: Returns what the rows so far depend on, as JSON values.
        accepts: Whether the rows that an earlier writer left, with these inputs, can be kept.
        sources: The files that the rows are to be as private as.
    """

    def __init__(
        self, path: Path, inputs: Callable[[], Any], accepts: Callable[[Any], bool], sources: Sequence[Path] = ()
    ) -> None:
        check_output(path)
        self._path = path
        self._inputs = inputs
        self._sources = sources
        self._folder = _work_folder(path)
        self._spool = self._folder / "rows.jsonl"
        self._note = self._folder / "note.json"
        self._converted = self._folder / "converted"
        self._folder.mkdir(parents=True, exist_ok=True)
        keep_as_private(self._folder, sources)
        self._file = self._spool.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"Another process is writing {path}. Wait for it, or give another file.") from None
        except OSError:  # a file system without locks
            pass
        noted = read_object(self._note)
        self.is_published = path.exists()
        is_whole = self.is_published or noted.get("bytes", 0) <= self._spool.stat().st_size
        if not (noted and is_whole and accepts(noted["inputs"])):
            if self.is_published:
                self._file.close()
                raise _is_there(path)
            self._note.unlink(missing_ok=True)  # or it would count the new rows as its own after a kill
            noted = {}
        self.rows: int = noted.get("rows", 0)
        self.place: int = noted.get("place", 0)  # in the data, after those rows
        if not self.is_published:
            self._file.truncate(noted.get("bytes", 0))

    def close(self) -> None:
        self._file.close()

    def add(self, rows: Iterable[Row], place: int) -> None:
        for row in rows:
            self._file.write(json.dumps(_finite(row), ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self.rows += 1
        self.place = place

    def commit(self, published: str | None = None) -> None:
        """Make the rows so far outlast a kill. `published` is the digest of the file that is about to appear."""
        self._file.flush()
        sync(self._spool)
        facts = {
            "inputs": self._inputs(),
            "rows": self.rows,
            "place": self.place,
            "bytes": os.fstat(self._file.fileno()).st_size,
            "published": published,
        }
        write_atomically(self._note, json.dumps(facts))

    def finish(self) -> None:
        if not self.is_published:
            self._publish()
        self.close()  # NFS cannot remove the folder of an open file
        shutil.rmtree(self._folder, ignore_errors=True)

    def _publish(self) -> None:
        self.commit()
        whole = self._converted
        if self._path.suffix.lower() == ".csv":
            self._write_csv()
        elif self._path.suffix.lower() == ".parquet":
            self._write_parquet()
        else:
            whole = self._spool
        keep_as_private(whole, self._sources)
        sync(whole)
        self.commit(sampled_digest(whole))
        if os.path.lexists(self._path):
            raise InputError(
                f"{self._path} has appeared meanwhile. Move it away and run this again: the rows are kept."
            )
        whole.rename(self._path)
        sync(self._path.parent)

    def _groups(self) -> Iterator[list[Row]]:
        with self._spool.open("rb") as file:
            while lines := file.readlines(_PARQUET_BYTES):
                yield [json.loads(line) for line in lines]

    def _write_csv(self) -> None:
        names = list(dict.fromkeys(name for group in self._groups() for row in group for name in row))
        with self._converted.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            rows = ([row.get(name) for name in names] for group in self._groups() for row in group)
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_cell, names))
            writer.writerows(map(_cell, row) for row in rows)

    def _write_parquet(self) -> None:
        """A column's type is known only after all rows, since its first values may be whole numbers or missing."""
        import pyarrow.parquet

        try:
            schemas = {pyarrow.schema(pyarrow.array(group).type) for group in self._groups()}
            schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
            with pyarrow.parquet.ParquetWriter(self._converted, schema) as writer:
                for group in self._groups():
                    writer.write_table(pyarrow.Table.from_pylist(group, schema))
        except pyarrow.ArrowException as error:
            raise InputError(
                f"The rows do not fit a Parquet table: {error}. They are kept in {self._spool}, as JSON Lines."
            ) from None


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> Any:
    """Return a value for a CSV, with a `'` before any text that a spreadsheet would run as a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return _BEFORE_FORMULA.sub("'", value)
    return value
