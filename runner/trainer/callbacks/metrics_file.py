"""metrics.jsonl, in which each step stands once however often the run is resumed."""

import os

from runner.runtime import console
from runner.runtime.run_folder import RunFolder, to_json
from runner.trainer.events import Callback
from runner.trainer.run import Run


class MetricsFile(Callback):
    """A checkpoint holds the file's length, under this class's name. A resume cuts off what was written after it."""

    main_only = True

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.metrics
        self._descriptor: int | None = None
        self.length = 0  # of the file, in bytes
        self._unwritten = b""

    def before_run(self, run: Run) -> None:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        if os.fstat(self._descriptor).st_size < self.length:  # lines were lost, or the checkpoint is another run's
            self.length = self._path.read_bytes().rfind(b"\n") + 1
        os.ftruncate(self._descriptor, self.length)

    def on_log(self, run: Run) -> None:
        assert self._descriptor is not None
        behind = bool(self._unwritten)
        self._unwritten += f"{to_json(dict(run.line))}\n".encode()
        try:
            written = os.pwrite(self._descriptor, self._unwritten, self.length)
            self.length, self._unwritten = self.length + written, self._unwritten[written:]
        except OSError as error:
            if not behind:
                console.warn(f"{self._path} cannot be written: {error.strerror}. Its lines are held until it can.")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def state_dict(self) -> dict[str, int]:
        return {"length": self.length + len(self._unwritten)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.length = state["length"]
