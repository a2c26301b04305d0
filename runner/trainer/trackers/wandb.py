"""Weights & Biases, through a process of its own.

There it cannot stall a step, crash the run, or draw from the generators that the run has seeded.
"""

import base64
import json
import os
import queue
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from runner.config.compare import shareable
from runner.config.schema import WANDB_TEXT_KEYS, WandbSection
from runner.config.targets import build
from runner.runtime import bundled, console
from runner.runtime.run_folder import RunFolder, write_atomically
from runner.trainer.run import Run
from runner.trainer.trackers.tracker import Tracker

_FINISH_SECONDS, _UPLOAD_SECONDS = 30, 600
_MOST_QUEUED = 100_000


class Wandb(Tracker):
    """Passes what is logged on to that process, without ever waiting for it.

    Args:
        settings: The config's `log.wandb`.
        logged_bytes: Gives the length of metrics.jsonl, whose lines W&B may have missed in an earlier launch.
        summary: Gives the run's summary.
    """

    def __init__(
        self, settings: WandbSection, logged_bytes: Callable[[], int], summary: Callable[[Run], dict[str, Any]]
    ) -> None:
        self._settings, self._logged_bytes, self._summary = settings, logged_bytes, summary

    def start(self, run: Run) -> None:
        settings, folder = self._settings, RunFolder(run.run_dir)
        self._log_file = folder.path / "wandb" / "lockstep.log"
        self._log_file.parent.mkdir(exist_ok=True)
        id_file = self._log_file.with_name("run-id")
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(6))
        config = shareable(run.config)
        project = os.environ.get("WANDB_PROJECT", "lockstep")
        arguments: dict[str, Any] = {"id": id_file.read_text(), "name": run.config.name, "project": project}
        for key, value in settings.arguments.items():
            if key == "tags":
                arguments[key] = [*map(str, value if isinstance(value, list) else [value])]
            else:
                arguments[key] = str(value) if key in WANDB_TEXT_KEYS else build(value)
        arguments["config"] = config | arguments.get("config", {})
        logged = self._logged_bytes()
        self._opening = {"run_dir": str(folder.path), "mode": settings.mode, "init": arguments, "logged_bytes": logged}
        self._queue: queue.Queue[dict[str, Any] | None] = queue.Queue(_MOST_QUEUED)
        self._process: subprocess.Popen[bytes] | None = None

    def log(self, line: Mapping[str, float]) -> None:
        self._send({"line": dict(line)})

    def log_text(self, name: str, text: str, step: int) -> None:
        self._send({"name": name, "step": step, "text": text})

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._send(
            {"name": name, "step": step, "image": base64.b64encode(image.tobytes()).decode(), "shape": image.shape}
        )

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        self._send({"name": name, "step": step, "histogram": [counts, edges]})

    def finish(self, run: Run) -> None:
        if self._process is None and run.status == "failed":
            return
        upload = self._settings.upload_model and run.status == "finished"
        self._send({"finish": self._summary(run), "upload": upload})
        self._queue.put_nowait(None)
        assert self._process is not None
        try:
            failed = self._process.wait(_UPLOAD_SECONDS if upload else _FINISH_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            failed = self._process.wait()
        if failed:
            console.warn(f"W&B did not finish; see {self._log_file}. Every line is in metrics.jsonl.")

    def _send(self, message: dict[str, Any]) -> None:
        if self._process is None:  # only now, so that its imports do not compete with the first step
            with self._log_file.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "runner.trainer.trackers.wandb_process"],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    env=os.environ | {"PYTHONPATH": _python_path()},
                )
            self._queue.put(self._opening)
            threading.Thread(
                target=self._pass_on, args=(self._process.stdin,), name="lockstep-wandb", daemon=True
            ).start()
        elif self._process.poll():
            raise RuntimeError(f"its process ended; see {self._log_file}")
        self._queue.put_nowait(message)

    def _pass_on(self, pipe: Any) -> None:
        with suppress(OSError), pipe:
            while (message := self._queue.get()) is not None:
                pipe.write(f"{json.dumps(message)}\n".encode())
                pipe.flush()


def _python_path() -> str:
    """So that the process finds this package also when it is run from a checkout."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(bundled.PACKAGE.parent)]))
