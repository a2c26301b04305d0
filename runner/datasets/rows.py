"""Writing rows as JSON Lines, CSV or Parquet, so that the writing can go on after a kill."""

import csv
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError
from runner.runtime.own_files import sampled_digest
from runner.runtime.privacy import keep_as_private
from runner.runtime.run_folder import finite_or_none, read_object, sync, write_atomically
from runner.runtime.spreadsheets import csv_cell

Row = dict[str, Any]
_NOTE = "note.json"  # in the hidden folder: how many rows are on disk, and what they depend on
_PARQUET_BYTES = 2**24  # of JSON, in one row group


def check_output(path: Path) -> None:
    """Raise unless rows can be written to `path`, or a writer that was killed at its very end has done so."""
    if path.suffix.lower() not in (".jsonl", ".csv", ".parquet"):
        raise InputError(f"{path} does not end in .jsonl, .csv or .parquet. Give it one of those suffixes.")
    if not os.path.lexists(path):
        return
    published = read_object(_work_folder(path) / _NOTE).get("published")
    if not (published and path.is_file() and sampled_digest(path) == published):
        raise _is_there(path)


def _is_there(path: Path) -> InputError:
    return InputError(f"{path} is there already. Delete it, or give another file.")


def _work_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.lockstep-partial")


class RowWriter:
    """Writes rows to a file that appears only when it is whole. Until then they are in a hidden folder, as JSON Lines.

    Args:
        path: The file. Its suffix gives the format.
        inputs: Returns what the rows so far depend on, as JSON values.
        accepts: Is given the inputs of an earlier writer, and returns whether the rows that it left can be kept.
        sources: The files that the rows are to be as private as.

    Attributes:
        rows: How many rows there are so far, with those that were kept.
        place: The place in the data after those rows.
        is_published: Whether an earlier writer got as far as making the file.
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
        self._note = self._folder / _NOTE
        self._converted = self._folder / "converted"
        self._folder.mkdir(parents=True, exist_ok=True)
        keep_as_private(self._folder, sources)
        self._file = self._spool.open("ab")
        self._lock()

        self.is_published = path.exists()
        kept = self._earlier_note(accepts)
        self.rows: int = kept.get("rows", 0)
        self.place: int = kept.get("place", 0)
        if not self.is_published:
            self._file.truncate(kept.get("bytes", 0))

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"Another process is writing {self._path}. Wait for it, or give another file.") from None
        except OSError:  # a file system without locks
            pass

    def _earlier_note(self, accepts: Callable[[Any], bool]) -> dict[str, Any]:
        """Return an earlier writer's note if its rows can be kept, and else an empty one."""
        note = read_object(self._note)
        has_all_rows = self.is_published or note.get("bytes", 0) <= self._spool.stat().st_size
        if note and has_all_rows and accepts(note["inputs"]):
            return note
        if self.is_published:
            self._file.close()
            raise _is_there(self._path)
        self._note.unlink(missing_ok=True)  # or it would count the new rows as its own after a kill
        return {}

    def close(self) -> None:
        self._file.close()

    def add(self, rows: Iterable[Row], place: int) -> None:
        """Append rows, after which the data has been read up to `place`."""
        for row in rows:
            line = json.dumps(finite_or_none(row), ensure_ascii=False) + "\n"
            self._file.write(line.encode(errors="backslashreplace"))
            self.rows += 1
        self.place = place

    def commit(self, published: str | None = None) -> None:
        """Make the rows so far outlast a kill. `published` is the digest of the file that is about to appear."""
        self._file.flush()
        sync(self._spool)
        note = {
            "inputs": self._inputs(),
            "rows": self.rows,
            "place": self.place,
            "bytes": os.fstat(self._file.fileno()).st_size,
            "published": published,
        }
        write_atomically(self._note, json.dumps(note))

    def finish(self) -> None:
        """Make the file appear, and remove the hidden folder."""
        if not self.is_published:
            self._publish()
        self.close()  # NFS cannot remove the folder of an open file
        shutil.rmtree(self._folder, ignore_errors=True)

    def _publish(self) -> None:
        self.commit()
        finished = self._convert()
        keep_as_private(finished, self._sources)
        sync(finished)
        self.commit(sampled_digest(finished))
        if os.path.lexists(self._path):
            raise InputError(
                f"{self._path} has appeared meanwhile. Move it away and run this again: the rows are kept."
            )
        finished.rename(self._path)
        sync(self._path.parent)

    def _convert(self) -> Path:
        """Return a hidden file with all rows in the format that is wanted."""
        suffix = self._path.suffix.lower()
        if suffix == ".jsonl":
            return self._spool
        if suffix == ".csv":
            self._write_csv()
        else:
            self._write_parquet()
        return self._converted

    def _read_groups(self) -> Iterator[list[Row]]:
        """Yield all rows, in lists of the size of a Parquet row group."""
        with self._spool.open("rb") as file:
            while lines := file.readlines(_PARQUET_BYTES):
                yield [json.loads(line) for line in lines]

    def _read_rows(self) -> Iterator[Row]:
        for group in self._read_groups():
            yield from group

    def _write_csv(self) -> None:
        names = list(dict.fromkeys(name for row in self._read_rows() for name in row))
        # Excel reads a CSV as UTF-8 only if it has a byte-order mark.
        with self._converted.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow([csv_cell(name) for name in names])
            for row in self._read_rows():
                writer.writerow([csv_cell(row.get(name)) for name in names])

    def _write_parquet(self) -> None:
        import pyarrow.parquet

        try:
            # A column's type is known only after all rows, since its first values may be whole numbers or missing.
            schemas = {pyarrow.schema(pyarrow.array(group).type) for group in self._read_groups()}
            schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
            with pyarrow.parquet.ParquetWriter(self._converted, schema) as writer:
                for group in self._read_groups():
                    writer.write_table(pyarrow.Table.from_pylist(group, schema))
        except pyarrow.ArrowException as error:
            raise InputError(
                f"The rows do not fit a Parquet table: {error}. They are kept in {self._spool}, as JSON Lines."
            ) from None
