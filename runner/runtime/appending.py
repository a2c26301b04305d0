"""Appending to a file on a disk that may be full for a while."""

from io import FileIO
from pathlib import Path


class Appender:
    """Holds what the disk does not take, and writes it with whatever comes next. No byte is lost or written twice."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwritten = bytearray()  # add to it, and then call `write`
        self.written = 0  # bytes, by this object
        self._file: FileIO | None = None

    def write(self) -> None:
        """Append what is unwritten. After an OSError, the next call goes on where this one stopped."""
        try:
            if self._file is None:
                self._file = FileIO(self.path, "a")
            while self.unwritten:
                count = self._file.write(self.unwritten)
                del self.unwritten[:count]
                self.written += count
        except OSError as error:
            error.filename = str(self.path)
            raise

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
