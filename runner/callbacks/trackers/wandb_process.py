"""The process that talks to W&B. It reads messages from rank zero, one JSON object a line, until they end.

Each line that it prints is a warning for the user's console. All that wandb prints goes to stderr.

A resumed run logs some steps again, a killed one may have lost some on the way, and `wandb sync` appends whatever it is
given. So each row carries the place that the run has reached, a launch sends only what lies beyond W&B's place, and
metrics.jsonl fills any gap.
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
from runner.runtime.run_folder import KINDS, RunFolder, kind_of, write_atomically
from runner.runtime.stopping import STOP_SIGNALS

# A place is a step, followed by one bit for each kind of line that the step has sent. They come in any order.
_PLACE, _BITS, _NOWHERE = "lockstep/sent", len(KINDS), -1
_RELEASED_PLACE = "lockstep/place"  # in older runs: a step, followed by the number of its last kind


def _place_of(row: Any) -> int:
    """The place that a row, or the summary of all rows, has reached."""
    step, kind = divmod(row.get(_RELEASED_PLACE, _NOWHERE), len(KINDS))
    return int(max(row.get(_PLACE, _NOWHERE), step << _BITS | (2 << kind) - 1))


class Curve:
    """Sends each line to a W&B run once, over all launches.

    Online, the server says which place it has reached, and the offline parts are replaced by what this launch sends.
    Offline, the place is that of the parts before this one, or the one that the last launch noted.
    """

    def __init__(self, run: Any, wandb_dir: Path) -> None:
        self._run, self._dir, self._note_file = run, wandb_dir, wandb_dir / "place"
        self._online = not (run.offline or run.disabled)
        self._began_at = self._place = _place_of(run.summary) if self._online else self._place_on_disk()
        run.define_metric("step")
        run.define_metric(_PLACE, hidden=True)
        run.define_metric("*", step_metric="step")

    def catch_up(self, lines: Iterator[dict[str, Any]], step: int) -> None:
        """Send what W&B lacks of the `lines` up to `step`, at which this launch began."""
        if self._online:
            self._replace_offline_parts(step)
            self._note(self._place)
        for line in lines:
            self._send(line)

    def log(self, line: dict[str, Any]) -> None:
        self._send(line)
        if self._online:  # an offline part speaks for itself
            self._note(self._place)

    def log_media(self, step: int, media: dict[str, Any]) -> None:
        if step >= self._began_at >> _BITS:
            self._run.log({"step": step, **media})

    def finish(self, exit_code: int) -> None:
        if self._online:  # if the server has gone, this process is killed while it waits: better twice than never
            self._note(self._began_at)
        self._run.finish(exit_code=exit_code)
        self._note(self._place)

    def _send(self, line: dict[str, Any]) -> None:
        name = next((key for key in line if key not in ("step", "epoch")), "")
        step, bit, began = line["step"], 1 << KINDS.index(kind_of(name)), self._began_at
        if name and (step > began >> _BITS or (step == began >> _BITS and not began & bit)):
            self._place = max(self._place, step << _BITS) | bit
            self._run.log(line | {_PLACE: self._place})

    def _replace_offline_parts(self, step: int) -> None:
        """Send their media, and move them to where `wandb sync` does not look. Their lines are in metrics.jsonl."""
        for part in wandb_internals.parts(self._dir):
            unsent = (row for row in wandb_internals.rows(part) if self._began_at >> _BITS < row["step"] <= step)
            for row in unsent:
                with suppress(OSError):  # a medium's file may be gone
                    if media := wandb_internals.media(part, row):
                        self.log_media(row["step"], media)
            part.with_name("replaced").mkdir(exist_ok=True)
            part.rename(part.with_name("replaced") / part.name)

    def _place_on_disk(self) -> int:
        try:
            noted, parts = int(self._note_file.read_text()), wandb_internals.parts(self._dir)
        except (OSError, ValueError):
            noted, parts = _NOWHERE, wandb_internals.parts(self._dir, online_too=True)
        return max([noted, *(_place_of(row) for part in parts for row in wandb_internals.rows(part))])

    def _note(self, place: int) -> None:
        if not self._run.disabled:
            with suppress(OSError):
                write_atomically(self._note_file, str(place), durable=False)


def main() -> None:
    """The first message says which run this is."""
    for number in STOP_SIGNALS:  # SLURM signals every process, and this one should end with rank zero's last words
        signal.signal(number, signal.SIG_IGN)
    warnings = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    opening = json.loads(sys.stdin.readline())
    folder = RunFolder(Path(opening["run_dir"]))
    with (folder.path / "wandb" / ".lock").open("w") as lock:
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)  # a killed launch's process may still be writing
        _track(folder, opening, warnings)


def _track(folder: RunFolder, opening: dict[str, Any], warnings: TextIO) -> None:
    import wandb

    run = _open(wandb, folder, opening, warnings)
    curve = Curve(run, folder.path / "wandb")
    curve.catch_up(_whole_lines(folder.metrics, opening["logged_bytes"]), opening["step"])
    status = "failed"
    for text in sys.stdin:
        if not text.endswith("\n"):
            break
        message = json.loads(text)
        if "line" in message:
            curve.log(message["line"])
        elif "finish" in message:
            _sum_up(wandb, run, folder, message)
            status = message["finish"]["status"]
            break
        else:
            curve.log_media(message["step"], {message["name"]: _media(wandb, message)})
    if status == "interrupted":
        run.mark_preempting()  # which W&B heeds only if the exit code is not 0
    curve.finish(exit_code=int(status != "finished"))


def _whole_lines(metrics: Path, length: int) -> Iterator[dict[str, Any]]:
    with metrics.open("rb") as file:
        for row in file.read(length).splitlines():
            try:
                line = json.loads(row)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                line.pop("fingerprint", None)  # which only the file has
                yield line


def _open(wandb: Any, folder: RunFolder, opening: dict[str, Any], warnings: TextIO) -> Any:
    os.environ.setdefault("WANDB_INIT_TIMEOUT", "15")  # so that a short launch still has time to write an offline part
    arguments = {"dir": str(folder.path), "allow_val_change": True, **opening["init"]}
    # Unless quiet, wandb first asks who is logged in, several times, and outside that limit.
    # With the code, it would upload git's diff, which may hold a config's secrets.
    arguments["settings"] = {"console": "off", "quiet": True, "save_code": False, **arguments.get("settings", {})}
    if not {"fork_from", "resume_from"} & arguments.keys():
        arguments.setdefault("resume", "allow")  # offline too: without it, `wandb sync` writes over the earlier parts
    try:
        mode = _auto_mode(wandb, arguments["settings"]) if opening["mode"] == "auto" else opening["mode"]
        return wandb.init(**arguments, mode=mode)
    except (wandb.Error, TimeoutError) as error:
        wandb.teardown()
        run = wandb.init(**arguments, mode="offline")  # this fails as well if the arguments are at fault
        folder.record("wandb_offline", error=str(error))
        with suppress(OSError):  # rank zero may have been killed
            print(_offline_warning(error, folder), file=warnings, flush=True)
        return run


def _auto_mode(wandb: Any, settings: dict[str, Any]) -> str:
    """What WANDB_MODE or `wandb offline` chose. If neither did, online for a user who is logged in."""
    ambient = wandb.setup().settings
    if ambient.mode != "online" or os.environ.get("WANDB_MODE") or "api_key" in settings:
        return str(ambient.mode)
    return "online" if wandb_internals.logged_in(settings.get("base_url", ambient.base_url)) else "offline"


def _offline_warning(error: Exception, folder: RunFolder) -> str:
    cause = " ".join(str(error).split()).rstrip(".") or "no answer in time"
    return (
        f"W&B is offline for this launch: {cause}. Check `wandb login --verify`, log.wandb.entity and the network; "
        "for a slow server, raise log.wandb.settings.init_timeout. The next launch that gets online sends these steps, "
        f"and so does `wandb sync {folder.path / 'wandb'}`."
    )


def _media(wandb: Any, message: dict[str, Any]) -> Any:
    if "text" in message:
        return wandb.Html(f"<pre>{html.escape(message['text'])}</pre>")
    if "histogram" in message:
        return wandb.Histogram(np_histogram=message["histogram"])
    from PIL import Image

    height, width, channels = message["shape"]
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    return wandb.Image(Image.frombytes(mode, (width, height), base64.b64decode(message["image"])))


def _sum_up(wandb: Any, run: Any, folder: RunFolder, message: dict[str, Any]) -> None:
    summary = message["finish"]
    best = {f"best/{key}": value for key, value in (summary.get("best") or {}).items()}
    run.summary.update(best | {key: summary.get(key) for key in ("status", "restarts", "goodput")})
    if message["upload"]:
        artifact = wandb.Artifact(f"model-{run.id}", type="model")
        for path in folder.path.glob("model*.safetensors*"):
            artifact.add_file(str(path))
        run.log_artifact(artifact)


if __name__ == "__main__":
    main()
