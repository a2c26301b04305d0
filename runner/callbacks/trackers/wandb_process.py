"""The process that talks to W&B. It reads messages from rank zero, one JSON object a line, until they end.

The first message says which run this is. Each later one holds a line of metrics, a text, an image or a histogram, and
the last one the run's summary.

Each line that this process prints is a warning for the user's console. All that wandb prints goes to stderr.
"""

import base64
import fcntl
import html
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from runner.callbacks.trackers import wandb_internals
from runner.callbacks.trackers.wandb_history import WandbHistory
from runner.runtime.run_folder import RunFolder, parse_line
from runner.runtime.stopping import STOP_SIGNALS

_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels


def main() -> None:
    """Send one launch to W&B."""
    # SLURM signals every process, and this one should go on until it has rank zero's last message.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Keep the real stdout for the warnings, and point everybody else's at stderr.
    warnings = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    opening = json.loads(sys.stdin.readline())
    folder = RunFolder(Path(opening["run_dir"]))
    with (folder.path / "wandb" / ".lock").open("w") as lock:
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)  # a killed launch's process may still be writing
        _track(folder, opening, warnings)


def _track(folder: RunFolder, opening: dict[str, Any], warnings: TextIO) -> None:
    run = _open_run(folder, opening, warnings)
    history = WandbHistory(run, folder.path / "wandb")
    history.catch_up(_logged_lines(folder.metrics, opening["logged_bytes"]), opening["step"])

    status = "failed"  # unless rank zero lives to say otherwise
    for text in sys.stdin:
        if not text.endswith("\n"):  # rank zero was killed while it wrote this
            break
        message = json.loads(text)
        if "line" in message:
            history.log(message["line"])
        elif "finish" in message:
            _send_summary(run, message["finish"])
            if message["upload"]:
                _upload_model(run, folder)
            status = message["finish"]["status"]
            break
        else:
            history.log_media(message["step"], {message["name"]: _media_of(message)})

    if status == "interrupted":
        run.mark_preempting()  # which W&B heeds only if the exit code is not 0
    history.finish(exit_code=0 if status == "finished" else 1)


def _logged_lines(metrics: Path, length: int) -> Iterator[dict[str, Any]]:
    """Yield the undamaged lines in the first `length` bytes of metrics.jsonl."""
    with metrics.open("rb") as file:
        content = file.read(length)
    for text in content.splitlines():
        line = parse_line(text)
        if line and isinstance(line.get("step"), int):
            line.pop("fingerprint", None)  # which trackers do not get
            yield line


def _open_run(folder: RunFolder, opening: dict[str, Any], warnings: TextIO) -> Any:
    """Call `wandb.init`, and return its run. If W&B refuses or does not answer, warn and go offline."""
    import wandb

    os.environ.setdefault("WANDB_INIT_TIMEOUT", "15")  # so that a short launch still has time to write an offline part
    arguments = {"dir": str(folder.path), "allow_val_change": True, **opening["init"]}
    arguments["settings"] = {
        "console": "off",
        "quiet": True,  # or wandb first asks who is logged in, several times, and outside that time limit
        "save_code": False,  # or it uploads git's diff, which may hold a config's secrets
        **arguments.get("settings", {}),
    }
    if "fork_from" not in arguments and "resume_from" not in arguments:
        arguments.setdefault("resume", "allow")  # offline too: without it, `wandb sync` writes over the earlier parts

    try:
        mode = opening["mode"]
        if mode == "auto":
            mode = _choose_mode(arguments["settings"])
        return wandb.init(**arguments, mode=mode)
    except (wandb.Error, TimeoutError) as error:
        wandb.teardown()
        run = wandb.init(**arguments, mode="offline")  # this fails as well if the arguments are at fault
        folder.record("wandb_offline", error=str(error))
        with suppress(OSError):  # rank zero may have been killed
            print(_offline_warning(error, folder), file=warnings, flush=True)
        return run


def _choose_mode(settings: dict[str, Any]) -> str:
    """Return the mode that WANDB_MODE or `wandb offline` chose. If neither did, a user with a login is online."""
    import wandb

    user_settings = wandb.setup().settings
    if user_settings.mode != "online" or os.environ.get("WANDB_MODE") or "api_key" in settings:
        return str(user_settings.mode)
    server = settings.get("base_url", user_settings.base_url)
    return "online" if wandb_internals.logged_in(server) else "offline"


def _offline_warning(error: Exception, folder: RunFolder) -> str:
    cause = " ".join(str(error).split()).rstrip(".") or "no answer in time"
    return (
        f"W&B is offline for this launch: {cause}. Check `wandb login --verify`, log.wandb.entity and the network; "
        "for a slow server, raise log.wandb.settings.init_timeout. The next launch that gets online sends these steps, "
        f"and so does `wandb sync {folder.path / 'wandb'}`."
    )


def _media_of(message: dict[str, Any]) -> Any:
    """Return wandb's object for the text, the histogram or the image in a message."""
    import wandb

    if "text" in message:
        return wandb.Html(f"<pre>{html.escape(message['text'])}</pre>")
    if "histogram" in message:
        return wandb.Histogram(np_histogram=message["histogram"])

    from PIL import Image

    height, width, channels = message["shape"]
    pixels = base64.b64decode(message["image"])
    return wandb.Image(Image.frombytes(_IMAGE_MODES[channels], (width, height), pixels))


def _send_summary(run: Any, summary: dict[str, Any]) -> None:
    best = summary.get("best") or {}
    values = {f"best/{key}": value for key, value in best.items()}
    for key in ("status", "restarts", "goodput"):
        values[key] = summary.get(key)
    run.summary.update(values)


def _upload_model(run: Any, folder: RunFolder) -> None:
    import wandb

    artifact = wandb.Artifact(f"model-{run.id}", type="model")
    for path in folder.path.glob("model*.safetensors*"):
        artifact.add_file(str(path))
    run.log_artifact(artifact)


if __name__ == "__main__":
    main()
