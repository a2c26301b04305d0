"""Every use of what wandb does not document. pyproject.toml bounds its version for this file.

Most of it reads the `.wandb` file in which wandb stores a launch, since wandb has no function for that. A note of what
was logged cannot stand in for that file. wandb buffers its writes, so after a kill the file lacks rows that were
logged, and `wandb sync` sends just what the file has. It is also the only copy of an offline launch's histograms.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A `.wandb` file is a header, followed by a log in LevelDB's format. There a record is cut into chunks, so that none
# crosses the end of a block.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_ONLY_CHUNK = 1
_LAST_CHUNK = 4


def logged_in(host: str) -> bool:
    """Return whether wandb has credentials for a server. `wandb.login` would also wait for that server's answer."""
    from wandb.sdk.lib import wbauth

    return bool(wbauth.authenticate_session(host=host, source="lockstep", prompt=False, update_session=False))


def records(path: Path) -> Iterator[Any]:
    """Yield the protocol buffers in one `.wandb` file, up to where a crash or a full disk damaged it."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data = path.read_bytes()
    position = _FILE_HEADER_BYTES
    record = b""
    while position + _CHUNK_HEADER.size <= len(data):
        left_in_block = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left_in_block < _CHUNK_HEADER.size:  # the rest of the block is padding
            position += left_in_block
            continue

        checksum, length, kind = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size
        chunk = data[position : position + length]
        position += length
        if zlib.crc32(bytes([kind]) + chunk) != checksum:
            return

        record += chunk
        if kind in (_ONLY_CHUNK, _LAST_CHUNK):
            yield Record.FromString(record)
            record = b""


def parts(wandb_dir: Path, online_too: bool = False) -> list[Path]:
    """Return the folders of a run's offline launches, oldest first. Each is a part of the W&B run."""
    pattern = "*run-*" if online_too else "offline-run-*"
    return sorted(path for path in wandb_dir.glob(pattern) if path.is_dir())


def rows(part: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows that one launch logged. A text, an image or a histogram is a dict that describes it."""
    for path in part.glob("*.wandb"):
        for record in records(path):
            if record.HasField("history"):
                yield _row_of(record.history)


def _row_of(history: Any) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for item in history.item:
        keys = item.nested_key or [item.key]
        value = json.loads(item.value_json)
        if len(keys) == 1:
            row[keys[0]] = value
        else:
            row.setdefault(keys[0], {})[keys[-1]] = value
    return row


def media(part: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Return the texts, images and histograms in one of the `rows` of a part, as objects that can be logged again."""
    import wandb

    objects: dict[str, Any] = {}
    for name, value in row.items():
        match value:
            case {"_type": "histogram", "values": counts, "bins": edges}:
                objects[name] = wandb.Histogram(np_histogram=(counts, edges))
            case {"_type": "html-file", "path": path}:
                objects[name] = wandb.Html((part / "files" / path).read_text(encoding="utf-8"), inject=False)
            case {"_type": "image-file", "path": path}:
                objects[name] = wandb.Image(str(part / "files" / path))
    return objects
