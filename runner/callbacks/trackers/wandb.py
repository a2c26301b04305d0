"""The tracker for Weights & Biases. It only sends messages to `wandb_process`, which runs in a process of its own.

There wandb cannot stall a step, crash the run, or draw from the generators that the run has seeded.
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
from typing import Any

from runner.callbacks.trackers.tracker import Tracker
from runner.config.compare import shareable
from runner.config.origin import HANDOVER_VARIABLE
from runner.config.schema import WANDB_TEXT_KEYS, Config, WandbSection
from runner.config.targets import build
from runner.runtime import bundled, console
from runner.runtime.privacy import keep_as_private
from runner.runtime.redaction import redact
from runner.runtime.run_folder import write_atomically
from runner.trainer.run import Run

_FINISH_SECONDS = 30
_UPLOAD_SECONDS = 600
_MAX_QUEUED_MESSAGES = 100_000

# What `wandb agent` tells a trial of its sweep.
_TRIAL_VARIABLES = {
    "sweep": "WANDB_SWEEP_ID",
    "id": "WANDB_RUN_ID",
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
}
_WITHHELD_VARIABLES = (
    "WANDB_SWEEP_ID",  # with it, wandb ignores the id that it is given
    "WANDB_SERVICE",  # another program's wandb, which may end first
    HANDOVER_VARIABLE,  # may hold secrets
    "LOCKSTEP_COMMAND",  # may hold secrets
)


class Wandb(Tracker):
    """Passes what is logged on to the W&B process. Only `finish` waits for that process.

    Args:
        settings: The config's `log.wandb`.
        logged_bytes: Returns the length of metrics.jsonl, whose lines W&B may have missed in an earlier launch.
        summary: Returns the run's summary.
    """

    def __init__(
        self, settings: WandbSection, logged_bytes: Callable[[], int], summary: Callable[[Run], dict[str, Any]]
    ) -> None:
        self._settings = settings
        self._logged_bytes = logged_bytes
        self._summary = summary

    def start(self, run: Run) -> None:
        wandb_dir = run.run_dir / "wandb"
        wandb_dir.mkdir(exist_ok=True)
        keep_as_private(wandb_dir, run.config.origin.files)

        self._log_file = wandb_dir / "lockstep.log"
        self._opening_message = {
            "run_dir": str(run.run_dir),
            "mode": self._settings.mode,
            "init": _init_arguments(self._settings, run.config, wandb_dir),
            "step": run.step,
            "logged_bytes": self._logged_bytes(),
        }
        self._process: _WandbProcess | None = None

    def log(self, line: Mapping[str, float]) -> None:
        self._send({"line": dict(line)})

    def log_text(self, name: str, text: str, step: int) -> None:
        self._send({"name": name, "step": step, "text": text})

    def log_image(self, name: str, image: Any, step: int) -> None:
        pixels = base64.b64encode(image.tobytes()).decode()
        self._send({"name": name, "step": step, "image": pixels, "shape": image.shape})

    def log_histogram(self, name: str, counts: list[float], edges: list[float], step: int) -> None:
        self._send({"name": name, "step": step, "histogram": [counts, edges]})

    def finish(self, run: Run) -> None:
        if self._process is None and run.status == "failed":
            return
        upload = self._settings.upload_model and run.status == "finished"
        self._send({"finish": self._summary(run), "upload": upload})
        assert self._process is not None
        exit_code = self._process.close(_UPLOAD_SECONDS if upload else _FINISH_SECONDS)
        if exit_code:
            console.warn(f"W&B did not finish; see {self._log_file}. Every line is in metrics.jsonl.")

    def _send(self, message: dict[str, Any]) -> None:
        if self._process is None:
            # It starts with the first message, so that its imports do not compete with the first step.
            self._process = _WandbProcess(self._log_file)
            self._process.send(self._opening_message)
        elif self._process.has_failed():
            raise RuntimeError(f"its process ended; see {self._log_file}")
        self._process.send(message)


class _WandbProcess:
    """A running `wandb_process`. One thread writes the messages to it, and another prints its warnings."""

    def __init__(self, log_file: Path) -> None:
        self._messages: queue.Queue[dict[str, Any] | None] = queue.Queue(_MAX_QUEUED_MESSAGES)  # None ends them
        with log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runner.callbacks.trackers.wandb_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                env=_process_environment(),
            )
        threading.Thread(target=self._write_messages, name="lockstep-wandb", daemon=True).start()
        self._warnings_thread = threading.Thread(
            target=self._print_warnings, name="lockstep-wandb-warnings", daemon=True
        )
        self._warnings_thread.start()

    def send(self, message: dict[str, Any]) -> None:
        """Queue a message without waiting. That raises if the process has fallen too far behind."""
        self._messages.put_nowait(message)

    def has_failed(self) -> bool:
        return bool(self._process.poll())

    def close(self, timeout: float) -> int:
        """End the messages, and return the process's exit code. It is killed after `timeout` seconds."""
        self._messages.put_nowait(None)
        try:
            exit_code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            exit_code = self._process.wait()
        self._warnings_thread.join()
        return exit_code

    def _write_messages(self) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        with suppress(OSError), pipe:
            while True:
                message = self._messages.get()
                if message is None:
                    return
                pipe.write(f"{json.dumps(message)}\n".encode())
                pipe.flush()

    def _print_warnings(self) -> None:
        pipe = self._process.stdout
        assert pipe is not None
        with suppress(OSError), pipe:
            for line in pipe:
                console.warn(line.decode().strip())


def _init_arguments(settings: WandbSection, config: Config, wandb_dir: Path) -> dict[str, Any]:
    """Return the arguments of `wandb.init`. The config's beat the defaults, and those of `wandb agent` beat both."""
    trial = _agent_trial(wandb_dir / "trial.json")
    arguments: dict[str, Any] = {"project": os.environ.get("WANDB_PROJECT", "lockstep")}
    if not trial:  # W&B names a sweep's trials, whose configs all have one name
        arguments["id"] = _run_id(wandb_dir / "run-id")
        arguments["name"] = config.name

    for key, value in settings.arguments.items():
        if key == "tags":
            tags = value if isinstance(value, list) else [value]
            arguments[key] = [str(tag) for tag in tags]
        elif key in WANDB_TEXT_KEYS:
            arguments[key] = str(value)
        else:
            arguments[key] = build(value)
    for key in ("name", "notes", "tags"):
        if key in arguments:
            arguments[key] = redact(arguments[key])

    extra_config = config.recorded()["log"]["wandb"].get("config") or {}
    arguments["config"] = shareable(config) | redact(build(extra_config))

    if trial:
        sweep_id = trial.pop("sweep")
        arguments["settings"] = arguments.get("settings", {}) | {"sweep_id": sweep_id}
        arguments.update(trial)
    return arguments


def _run_id(path: Path) -> str:
    """Return the id of the W&B run, which the first launch draws and keeps in `path`."""
    if not path.exists():
        write_atomically(path, secrets.token_hex(6))
    return path.read_text()


def _agent_trial(path: Path) -> dict[str, str]:
    """Return the W&B run that `wandb agent` made for this run, if it did. `path` keeps it for launches without one."""
    trial = {key: os.environ[name] for key, name in _TRIAL_VARIABLES.items() if os.environ.get(name)}
    if "sweep" in trial and "id" in trial:
        write_atomically(path, json.dumps(trial))
    if not path.exists():
        return {}
    return dict(json.loads(path.read_text()))


def _process_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES}
    import_path = str(bundled.PACKAGE.parent)  # this package may be run from a checkout
    if environment.get("PYTHONPATH"):
        import_path = environment["PYTHONPATH"] + os.pathsep + import_path
    environment["PYTHONPATH"] = import_path
    return environment
