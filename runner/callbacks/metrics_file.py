"""metrics.jsonl, in which each step stands once however often the run is resumed."""

import os

from runner import console
from runner.events import Callback
from runner.folder.files import RunFolder, to_json
from runner.run import Run


class MetricsFile(Callback):
    """A checkpoint holds the file's length, and a resume cuts off what was written after it."""

    main_only = True

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.metrics
        self._descriptor: int | None = None
        self._length = 0
        self._unwritten = b""

    def before_run(self, run: Run) -> None:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        if os.fstat(self._descriptor).st_size < self._length:  # lines were lost, or the checkpoint is another run's
            self._length = self._path.read_bytes().rfind(b"\n") + 1
        os.ftruncate(self._descriptor, self._length)

    def on_log(self, run: Run) -> None:
        assert self._descriptor is not None
        behind = bool(self._unwritten)
        self._unwritten += f"{to_json(dict(run.line))}\n".encode()
        try:
            written = os.pwrite(self._descriptor, self._unwritten, self._length)
            self._length, self._unwritten = self._length + written, self._unwritten[written:]
        except OSError as error:
            if not behind:
                console.warn(f"{self._path} cannot be written: {error.strerror}. Its lines are held until it can.")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def state_dict(self) -> dict[str, int]:
        return {"length": self._length + len(self._unwritten)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._length = state["length"]
