"""Every use of what wandb does not document. pyproject.toml bounds its version for this file.

It offers no function that reads its offline files, which are a 7-byte header and then LevelDB log records.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK, _HEADER = 32768, 7
_FULL, _LAST = 1, 4


def records(path: Path) -> Iterator[Any]:
    """The protocol buffers in one `.wandb` file."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data, position, parts = path.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(data):
        if (left := _BLOCK - position % _BLOCK) < _HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        if position > len(data):  # cut off by a crash
            return
        parts += data[position - length : position]
        if kind in (_FULL, _LAST):
            yield Record.FromString(parts)
            parts = b""


def history(wandb_dir: Path) -> Iterator[dict[str, Any]]:
    """The rows of all offline parts of a run, oldest first."""
    for path in sorted(wandb_dir.glob("offline-run-*/*.wandb")):
        for record in records(path):
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
