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
from pathlib import Path
from typing import IO, Any

from runner.callbacks.trackers.tracker import Tracker
from runner.config.compare import shareable
from runner.config.origin import HANDOVER_VARIABLE
from runner.config.schema import WANDB_TEXT_KEYS, WandbSection
from runner.config.targets import build
from runner.runtime import bundled, console
from runner.runtime.privacy import keep_as_private
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder, write_atomically
from runner.trainer.run import Run

_FINISH_SECONDS, _UPLOAD_SECONDS = 30, 600
_MOST_QUEUED = 100_000
_TRIAL_VARIABLES = {
    "sweep": "WANDB_SWEEP_ID",
    "id": "WANDB_RUN_ID",
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
}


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
        keep_as_private(self._log_file.parent, run.config.origin.files)
        config = shareable(run.config)
        trial = _trial(self._log_file.with_name("trial.json"))
        arguments: dict[str, Any] = {"project": os.environ.get("WANDB_PROJECT", "lockstep")}
        if not trial:  # W&B names a sweep's trials, whose configs all have one name
            arguments |= {"id": _run_id(self._log_file.with_name("run-id")), "name": run.config.name}
        for key, value in settings.arguments.items():
            if key == "tags":
                arguments[key] = [*map(str, value if isinstance(value, list) else [value])]
            else:
                arguments[key] = str(value) if key in WANDB_TEXT_KEYS else build(value)
        for key in arguments.keys() & {"name", "notes", "tags"}:
            arguments[key] = redact(arguments[key])
        arguments["config"] = config | redact(build(run.config.recorded()["log"]["wandb"].get("config") or {}))
        if trial:
            arguments["settings"] = arguments.get("settings", {}) | {"sweep_id": trial.pop("sweep")}
        self._opening = {
            "run_dir": str(folder.path),
            "mode": settings.mode,
            "init": arguments | trial,
            "step": run.step,
            "logged_bytes": self._logged_bytes(),
        }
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
        self._warner.join()
        if failed:
            console.warn(f"W&B did not finish; see {self._log_file}. Every line is in metrics.jsonl.")

    def _send(self, message: dict[str, Any]) -> None:
        if self._process is None:  # only now, so that its imports do not compete with the first step
            with self._log_file.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "runner.callbacks.trackers.wandb_process"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                    env=_environment(),
                )
            self._queue.put(self._opening)
            threading.Thread(
                target=self._pass_on, args=(self._process.stdin,), name="lockstep-wandb", daemon=True
            ).start()
            self._warner = threading.Thread(
                target=_warn_of, args=(self._process.stdout,), name="lockstep-wandb-warnings", daemon=True
            )
            self._warner.start()
        elif self._process.poll():
            raise RuntimeError(f"its process ended; see {self._log_file}")
        self._queue.put_nowait(message)

    def _pass_on(self, pipe: Any) -> None:
        with suppress(OSError), pipe:
            while (message := self._queue.get()) is not None:
                pipe.write(f"{json.dumps(message)}\n".encode())
                pipe.flush()


def _warn_of(pipe: IO[bytes]) -> None:
    with suppress(OSError), pipe:
        for line in pipe:
            console.warn(line.decode().strip())


def _run_id(path: Path) -> str:
    if not path.exists():
        write_atomically(path, secrets.token_hex(6))
    return path.read_text()


def _trial(path: Path) -> dict[str, str]:
    """The W&B run that `wandb agent` made for this run, if it did. It is kept, for launches without the agent."""
    given = {key: os.environ[name] for key, name in _TRIAL_VARIABLES.items() if os.environ.get(name)}
    if given.keys() >= {"sweep", "id"}:
        write_atomically(path, json.dumps(given))
    return dict(json.loads(path.read_text())) if path.exists() else {}


def _environment() -> dict[str, str]:
    # With the first, wandb ignores the id that it is given. The second is another program's wandb, which may end first.
    # The last two may hold secrets.
    withheld = ("WANDB_SWEEP_ID", "WANDB_SERVICE", HANDOVER_VARIABLE, "LOCKSTEP_COMMAND")
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    paths = [os.environ.get("PYTHONPATH"), str(bundled.PACKAGE.parent)]  # this package may be run from a checkout
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
