"""Digests of what a cache is made from: the files, the tokenizer, and the code that reads them."""

import functools
import hashlib
import json
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.runtime.hub import library
from runner.runtime.process import usable_cores
from runner.runtime.run_folder import read_object, write_atomically

_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that a file system has


def digest_of(value: object) -> str:
    """Return a digest of a value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def content_digest(files: Sequence[Path], note: Path) -> str:
    """Return a digest of all of the files' bytes.

    The file `note` keeps it, so the files are read again only once one has been touched. A copy can keep a file's size
    and its time of modification, but not the time at which its status changed.
    """
    statuses = [path.stat() for path in files]
    stamp = digest_of([(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses])
    noted = read_object(note)
    if noted.get("stamp") == stamp:
        return str(noted["digest"])
    # A file that has only just changed could change again within the same tick, and keep its stamp.
    may_change_unseen = any(abs(time.time_ns() - status.st_ctime_ns) < _CLOCK_TICK_NS for status in statuses)
    with ThreadPoolExecutor(usable_cores()) as threads:
        digest = digest_of(list(threads.map(_file_digest, files)))
    if not may_change_unseen:
        with suppress(OSError):  # a cache that can only be read is still of use
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, json.dumps({"stamp": stamp, "digest": digest}), durable=False, sources=files)
    return digest


@functools.cache
def code_digest(*sources: Path) -> str:
    """Return a digest of these Python files, and of those in these folders."""
    files: list[Path] = []
    for source in sources:
        if source.is_dir():
            files += sorted(source.rglob("*.py"))
        else:
            files.append(source)
    return digest_of([_file_digest(path) for path in files])


def tokenizer_digest(tokenizer: Any) -> str:
    """Return a digest of how a loaded tokenizer makes tokens, whichever files it came from."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"truncation": None, "padding": None}  # which each call sets anew
    else:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            rules = [_file_digest(path) for path in sorted(Path(folder).rglob("*")) if path.is_file()]
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return digest_of([rules, settings, library("transformers").__version__])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
