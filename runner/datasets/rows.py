"""Writing rows as JSON Lines, CSV or Parquet, so that the writing can go on after a kill."""

import csv
import fcntl
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.runtime.errors import InputError
from runner.runtime.run_folder import read_object, sync, write_atomically

Row = dict[str, Any]
_PARQUET_BYTES = 2**24  # of JSON, in one row group
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_output(path: Path) -> None:
    """Raise unless rows can be written there."""
    if path.suffix.lower() not in (".jsonl", ".csv", ".parquet"):
        raise InputError(f"{path} does not end in .jsonl, .csv or .parquet. Give it one of those suffixes.")
    if path.exists():
        raise InputError(f"{path} is there already. Delete it, or give another file.")


class RowWriter:
    """The rows go to a hidden file of JSON Lines, and `path` appears only when it is whole.

    Args:
        path: Its suffix gives the format.
        key: What the rows depend on. Those that an earlier writer with another key left are dropped.
    """

    def __init__(self, path: Path, key: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._key = path, key
        self._spool, self._note, self._converted = (
            path.with_name(f".{path.name}.{each}") for each in ("rows", "note", "new")
        )
        self._file = self._spool.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"Another process is writing {path}. Wait for it, or give another file.") from None
        except OSError:  # a file system without locks
            pass
        noted = read_object(self._note)
        noted = noted if noted.get("key") == key and noted["bytes"] <= self._spool.stat().st_size else {}
        self.rows: int = noted.get("rows", 0)
        self.place: int = noted.get("place", 0)  # in the data, after those rows
        self._file.truncate(noted.get("bytes", 0))

    def close(self) -> None:
        self._file.close()

    def add(self, rows: Iterable[Row], place: int) -> None:
        for row in rows:
            self._file.write(json.dumps(_finite(row), ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self.rows += 1
        self.place = place

    def commit(self) -> None:
        """The rows so far will outlast a kill."""
        self._file.flush()
        sync(self._spool)
        facts = {
            "key": self._key,
            "rows": self.rows,
            "place": self.place,
            "bytes": os.fstat(self._file.fileno()).st_size,
        }
        write_atomically(self._note, json.dumps(facts))

    def finish(self) -> None:
        self.commit()
        if (suffix := self._path.suffix.lower()) == ".jsonl":
            self._spool.rename(self._path)
        else:
            (self._write_csv if suffix == ".csv" else self._write_parquet)()
            sync(self._converted)
            self._converted.rename(self._path)
            self._spool.unlink()
        self._note.unlink()

    def _groups(self) -> Iterator[list[Row]]:
        with self._spool.open("rb") as file:
            while lines := file.readlines(_PARQUET_BYTES):
                yield [json.loads(line) for line in lines]

    def _write_csv(self) -> None:
        names = list(dict.fromkeys(name for group in self._groups() for row in group for name in row))
        with self._converted.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            rows = ([row.get(name) for name in names] for group in self._groups() for row in group)
            writer = csv.writer(file)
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
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
