"""Every use of what wandb does not document. pyproject.toml bounds its version for this file.

It offers no function that reads its offline files, which are a 7-byte header and then LevelDB log records.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK, _HEADER = 32768, 7
_FULL, _LAST = 1, 4


def logged_in(host: str) -> bool:
    """Whether wandb has credentials for a server. `wandb.login` would also wait for that server's answer."""
    from wandb.sdk.lib import wbauth

    return bool(wbauth.authenticate_session(host=host, source="lockstep", prompt=False, update_session=False))


def records(path: Path) -> Iterator[Any]:
    """The protocol buffers in one `.wandb` file, up to where a crash or a full disk damaged it."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data, position, whole = path.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(data):
        if (left := _BLOCK - position % _BLOCK) < _HEADER:
            position += left
            continue
        checksum, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        payload = data[position - length : position]
        if zlib.crc32(bytes([kind]) + payload) != checksum:
            return
        whole += payload
        if kind in (_FULL, _LAST):
            yield Record.FromString(whole)
            whole = b""


def parts(wandb_dir: Path, online_too: bool = False) -> list[Path]:
    """The folders of a run's offline launches, oldest first."""
    return sorted(path for path in wandb_dir.glob("*run-*" if online_too else "offline-run-*") if path.is_dir())


def rows(part: Path) -> Iterator[dict[str, Any]]:
    """What was logged in one launch. A medium is a dict that describes it."""
    for path in part.glob("*.wandb"):
        for record in records(path):
            if record.HasField("history"):
                row: dict[str, Any] = {}
                for item in record.history.item:
                    *outer, key = item.nested_key or [item.key]
                    (row.setdefault(outer[0], {}) if outer else row)[key] = json.loads(item.value_json)
                yield row


def media(part: Path, row: dict[str, Any]) -> dict[str, Any]:
    """The texts, images and histograms in one of the `rows` of a part, as objects that can be logged again."""
    import wandb

    found: dict[str, Any] = {}
    for name, value in row.items():
        match value:
            case {"_type": "histogram", "values": counts, "bins": edges}:
                found[name] = wandb.Histogram(np_histogram=(counts, edges))
            case {"_type": "html-file", "path": path}:
                found[name] = wandb.Html((part / "files" / path).read_text(encoding="utf-8"), inject=False)
            case {"_type": "image-file", "path": path}:
                found[name] = wandb.Image(str(part / "files" / path))
    return found
