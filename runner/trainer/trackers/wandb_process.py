"""The process that talks to W&B. It reads messages from rank zero, one JSON object a line, until they end.

A resumed run logs some steps again, and a killed one may have lost some on the way. So each row carries its place
in the run, W&B's own record says which place it has reached, and metrics.jsonl fills any gap.
"""

import base64
import fcntl
import html
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.runtime.run_folder import KINDS, RunFolder, kind_of
from runner.runtime.stopping import STOP_SIGNALS
from runner.trainer.trackers import wandb_internals

_PLACE = "lockstep/place"


def main() -> None:
    """The first message says which run this is."""
    for number in STOP_SIGNALS:  # SLURM signals every process, and this one should end with rank zero's last words
        signal.signal(number, signal.SIG_IGN)
    opening = json.loads(sys.stdin.readline())
    folder = RunFolder(Path(opening["run_dir"]))
    with (folder.path / "wandb" / ".lock").open("w") as lock:
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)  # a killed launch's process may still be writing
        _track(folder, opening)


def _track(folder: RunFolder, opening: dict[str, Any]) -> None:
    import wandb

    rows = wandb_internals.history(folder.path / "wandb")
    reached = max((row.get(_PLACE, -1) for row in rows), default=-1)
    run = _open(wandb, folder, opening)
    if run.resumed:
        reached = max(reached, run.summary.get(_PLACE, -1))
    run.define_metric("step")
    run.define_metric(_PLACE, hidden=True)
    run.define_metric("*", step_metric="step")

    def log(line: dict[str, Any]) -> None:
        name = next(key for key in line if key not in ("step", "epoch"))
        place = line["step"] * len(KINDS) + KINDS.index(kind_of(name))
        if place > reached:
            run.log(line | {_PLACE: place})

    with folder.metrics.open("rb") as file:
        for row in file.read(opening["logged_bytes"]).splitlines():
            log(json.loads(row))
    failed = True
    for text in sys.stdin:
        if not text.endswith("\n"):
            break
        message = json.loads(text)
        if "line" in message:
            log(message["line"])
        elif "finish" in message:
            failed = _sum_up(wandb, run, folder, message)
            break
        elif message["step"] >= reached // len(KINDS):
            run.log({"step": message["step"], message["name"]: _media(wandb, message)})
    run.finish(exit_code=int(failed))


def _open(wandb: Any, folder: RunFolder, opening: dict[str, Any]) -> Any:
    mode = opening["mode"]
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or ("online" if _logged_in() else "offline")
    arguments = {"dir": str(folder.path), "allow_val_change": True, **opening["init"]}
    arguments["settings"] = {"console": "off", "init_timeout": 15, **arguments.get("settings", {})}
    if mode == "online":
        try:
            return wandb.init(**{"resume": "allow", **arguments}, mode=mode)
        except wandb.Error as error:
            print(f"W&B cannot be reached, so this part of the run is kept offline: {error}", flush=True)
            folder.record("wandb_offline", error=str(error))
            wandb.teardown()
            mode = "offline"
    while any((folder.path / "wandb").glob(time.strftime("offline-run-%Y%m%d_%H%M%S-*"))):
        time.sleep(0.2)  # a part's folder is named after the second in which it began
    return wandb.init(**arguments, mode=mode)


def _logged_in() -> bool:
    from urllib.parse import urlparse

    netrc = Path(os.environ.get("NETRC", Path.home() / ".netrc"))
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    credentials = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    return bool(credentials) or (netrc.is_file() and host in netrc.read_text())


def _media(wandb: Any, message: dict[str, Any]) -> Any:
    if "text" in message:
        return wandb.Html(f"<pre>{html.escape(message['text'])}</pre>")
    if "histogram" in message:
        return wandb.Histogram(np_histogram=message["histogram"])
    from PIL import Image

    height, width, channels = message["shape"]
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    return wandb.Image(Image.frombytes(mode, (width, height), base64.b64decode(message["image"])))


def _sum_up(wandb: Any, run: Any, folder: RunFolder, message: dict[str, Any]) -> bool:
    summary = message["finish"]
    best = {f"best/{key}": value for key, value in (summary.get("best") or {}).items()}
    run.summary.update(best | {key: summary.get(key) for key in ("status", "restarts", "goodput")})
    if message["upload"]:
        artifact = wandb.Artifact(f"model-{run.id}", type="model")
        for path in folder.path.glob("model*.safetensors*"):
            artifact.add_file(str(path))
        run.log_artifact(artifact)
    return bool(summary.get("status") == "failed")


if __name__ == "__main__":
    main()
